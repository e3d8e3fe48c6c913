"""Runs the operators that call a UDF in such a way that their work is saved piece by piece."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import bucket
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.exchange.range_shuffle import SortedByPosition
from polars_spmd.streaming.exchange.runs import Runs
from polars_spmd.streaming.executor.checkpoints.saved_runs import (
    InputSaver,
    SavedFilter,
    SavedGroups,
    SavedProjection,
    SavedRuns,
    StepCheckpoints,
)
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import (
    MaterializedTable,
    MemoryTable,
    RowBatches,
    source_of,
    with_only,
)
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.grouped import WholeGroups
from polars_spmd.streaming.operators.rowwise import Filter, Project, RowWise
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.sorting import sort_locally
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, SPLIT, typed_keys
from polars_spmd.streaming.udfs.item_loader import read_once

_BUCKET, _BUCKETS = helper_name("bucket"), 1 << 16


@dataclass
class _ScannedRows:
    """A rank's part of a scan that is too large to hold. It is read anew for each pass."""

    frame: pl.LazyFrame
    height: int
    bytes: int

    def batches(self, height: int) -> Iterator[pl.DataFrame]:
        rows = 0
        for batch in self.frame.collect_batches(chunk_size=height, engine="streaming"):
            rows += batch.height
            yield batch
        if rows != self.height:  # After a panic, the batches end without an error.
            raise SPMDError(
                f"a scan gave {rows:,} of its {self.height:,} rows. Its files have changed while "
                "they were read, or Polars has panicked and printed why"
            )


def _in_runs(
    runs: Runs, tables: Iterable[MaterializedTable], span: range
) -> Iterator[pl.DataFrame]:
    """The step's output for consecutive tables, which together have the positions `span`."""
    start = span.start
    for table in tables:
        first, stop = start, start + table.height
        while start < stop:
            runs.context.check()
            end = min(stop, start + max(1, runs.length(start, max(span.stop, stop) - start)))
            yield runs.compute(start, table.slice(range(start - first, end - first)))
            start = end


def _stored(
    context: ExecutionContext, frames: Iterable[pl.DataFrame], like: pl.LazyFrame
) -> MaterializedTable:
    store = BatchStore(context.workspace)
    for frame in frames:
        store.add(0, frame)
    return store.take(like)


class ResumableRows:
    """For a row-wise operator. Pieces stand for ranges of its input, whichever ranks hold them."""

    def __init__(
        self, operator: RowWise, own: StepCheckpoints, exchanges: Exchanges, *, is_scan: bool
    ) -> None:
        """With `is_scan`, computing the input again gives the same rows at little cost."""
        self._operator, self._own, self._is_scan = operator, own, is_scan
        self._counts = exchanges.add_minor("row counts")

    def _runs(self, context: ExecutionContext) -> Runs:
        operator = self._operator
        if isinstance(operator, Project):
            return SavedProjection(context, operator, self._own)
        if isinstance(operator, Filter):
            return SavedFilter(context, operator, self._own)
        return SavedRuns(context, operator.apply, self._own, by_row=False)

    def __call__(self, context: ExecutionContext, partition: Partition) -> Partition:
        operator, runs = self._operator, self._runs(context)
        can_hold = operator.can_hold(context, partition)
        if can_hold and context.size > 1:
            balanced = operator.balancing.run(context, partition, runs)
            self._own.unsaved.flush()
            return operator.as_output(balanced)
        rows, like = self._input(context, partition), operator.apply(partition.frame)
        spans = movement.spans_of(context.allgather(self._counts, rows.height))
        runs.begin(rows, spans)

        def frames(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
            tables = map(MemoryTable, context.batches(rows) if rows.height else ())
            for frame in _in_runs(runs, tables, spans[context.rank]):
                yield with_only(frame, columns) if columns else frame
            self._own.unsaved.flush()

        if can_hold or not context.streams_sources or not rows.height:
            return operator.as_output(partition.then(_stored(context, frames(None), like)))
        source = source_of(frames, schema_of(like), context.workspace)
        return operator.as_output(partition.then(read_once(source)))

    def _input(self, context: ExecutionContext, partition: Partition) -> RowBatches:
        width = row_bytes(self._operator.inputs[0].schema)
        is_large = partition.estimated_rows * width > context.settings.gather_bytes * context.size
        if not (self._is_scan and is_large and partition.table is None):
            return context.table(partition)
        height = context.collect(partition.frame.select(pl.len())).item()
        return _ScannedRows(partition.frame, height, height * width)


class ResumableGroups:
    """For a UDF on whole groups. Ranks take ranges of the hash buckets, and work through them.

    So the rows have the same positions on any number of ranks.
    """

    def __init__(
        self, operator: Aggregate | WholeGroups, own: StepCheckpoints, exchanges: Exchanges
    ) -> None:
        self._operator, self._own = operator, own
        self._sizes, self._counts = (exchanges.add_minor("row counts") for _ in range(2))
        self._shuffle = exchanges.add(Kind.SHUFFLE, "whole groups, by ranges of hash buckets")
        self._order = SortedByPosition()
        self._order.declare(exchanges)

    def __call__(self, context: ExecutionContext, partition: Partition) -> Partition:
        operator = self._operator
        in_order = operator.maintain_order and operator.ordered
        source = movement.measure(context, self._sizes, partition)
        if not source.total:
            frame = operator.apply(source.partition.frame) if context.is_root else operator.empty
            return Partition(frame, 0, SINGLE)
        table = self._by_bucket(context, source, in_order=in_order)
        spans = movement.spans_of(context.allgather(self._counts, table.height))
        counts = context.collect(table.lazy().group_by(_BUCKET).len().sort(_BUCKET))["len"]
        ends = np.cumsum([spans[context.rank].start, *counts], dtype=np.int64)
        table = table.select([*operator.inputs[0].schema, *[POSITION] * in_order])
        runs = SavedGroups(context, lambda f: operator.on_groups(f, in_order), self._own, ends)
        runs.input_saver = InputSaver(context, self._own, source.table, source.spans)
        runs.begin(table, spans)
        like = pl.LazyFrame(schema=operator.schema | ({POSITION: pl.UInt64()} if in_order else {}))
        result = _stored(context, _in_runs(runs, [table], spans[context.rank]), like)
        self._own.unsaved.flush()
        output = Partition.of(result, operator.estimate_rows(source.total))
        output = output.replace(partitioning=SPLIT if context.size > 1 else SINGLE)
        if not in_order:
            return output
        return self._order.enforce(context, output.replace(positions=(POSITION,)))

    def _by_bucket(
        self, context: ExecutionContext, source: movement.Measured, *, in_order: bool
    ) -> MaterializedTable:
        """Collective. Within a bucket the rows keep their order."""
        schema, frame = self._operator.inputs[0].schema, source.partition.frame
        keys = typed_keys([(name, schema[name]) for name in self._operator.keys])
        frame = frame.with_columns(bucket(*keys).alias(_BUCKET))
        if in_order:
            start = pl.lit(source.spans[context.rank].start, pl.UInt64)
            frame = frame.with_row_index(POSITION).with_columns(
                pl.col(POSITION).cast(pl.UInt64) + start
            )
        rows = source.partition.then(frame)
        if context.size > 1:
            ranks = pl.col(_BUCKET).cast(pl.UInt32) * context.size // _BUCKETS
            rows = movement.route(context, self._shuffle, rows, ranks, in_order=True)
        return context.table(sort_locally(context, rows, [SortKey(_BUCKET)], stable=True))
