"""Adds columns that depend on all rows with the same key, while the rows stay where they are.

Only what the new columns are computed from is shuffled, and only they come back. Each rank answers
in the order in which it was asked, so neither positions nor a sort are needed.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination, evaluate
from polars_spmd.common.schemas import Schema, empty_frame, only, row_bytes, schema_of
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import (
    BatchSource,
    Cursor,
    MaterializedTable,
    MemoryTable,
    joined,
    source_of,
    with_only,
)
from polars_spmd.streaming.out_of_core.buckets import ReversibleBucketStore, piece_cost
from polars_spmd.streaming.out_of_core.dividing import PartNumbers, unsorted
from polars_spmd.streaming.out_of_core.state import is_better_reread
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

# Of one rank's answers, at least so many are read at a time.
_LEAST_ROWS = 1024
_WORTH_REREADING = 1 / 3


class RoundTrip:
    """The two exchanges of one such operator."""

    def __init__(self, exchanges: Exchanges, keys: str) -> None:
        self._out = exchanges.add(Kind.SHUFFLE, f"the columns that are read, by {keys}")
        self._back = exchanges.add(Kind.SEND, "the new columns, back to their rows")

    def run(
        self,
        context: ExecutionContext,
        partition: Partition,
        keys: TypedKeys,
        reads: Sequence[str],
        compute: Callable[[Partition], Partition],
        empty: pl.LazyFrame,
    ) -> Partition:
        """Collective. `compute` gives the new columns for some rows of `reads`, in their order.

        It is called only where there are such rows. `empty` has the schema of the result.
        """
        workspace, size = context.workspace, context.size
        height = partition.estimated_rows / size
        cost = piece_cost(height, height * row_bytes(only(schema_of(partition.frame), reads)))
        asked = ReversibleBucketStore(workspace, size, keys, cost)
        # A second scan costs less than a trip through a spill file, unless it drops most rows.
        is_near = partition.rereadable_from == "disk" and partition.kept >= _WORTH_REREADING
        rereads = is_near and is_better_reread(context, partition, reads)
        kept = BatchStore(workspace)
        rank_of_row = destination(*typed_keys(keys), size)
        # For each batch, the ranks that its rows were sent to.
        sent: list[PartNumbers] = []

        def ranks_of(batch: pl.DataFrame) -> pl.Series:
            if partition.table is None and not rereads:
                kept.add(0, batch)
            ranks = evaluate(batch, rank_of_row)
            if batch.height:
                sent.append(ranks.to_numpy().astype(np.min_scalar_type(size)))
            return ranks

        read = partition.then(partition.table.select(reads)) if partition.table else partition
        read = read.then(read.frame.select(map(column, reads))) if rereads else read
        rows = movement.route(
            context, self._out, read, ranks_of, in_order=True, into=asked, columns=reads
        )
        table = partition.table or kept.take(like=partition.frame)
        answers = _answers(context, asked, rows, compute) if asked.heights.total() else iter(())
        del rows
        first = list(itertools.islice(answers, 1))  # All are computed before the exchange begins.
        returned = BatchStore(workspace)
        with context.sending(self._back, returned) as send:
            for rank, batch in itertools.chain(first, answers):
                send(batch, [rank])
        del first
        by_rank = {rank: returned.table(empty, [rank]) for rank in returned.heights}
        if not sent:
            return partition.then(MemoryTable(empty_frame(schema_of(empty))))
        added = partial(interleaved, context, sent, by_rank, size)
        schema = schema_of(next(iter(by_rank.values())).lazy())
        if rereads:
            sides = [partition.frame, source_of(added, schema, workspace)]
            return partition.then(pl.concat(sides, how="horizontal_extend"))
        return partition.then(_combined(context, table, added, schema))


def _answers(
    context: ExecutionContext,
    asked: ReversibleBucketStore,
    rows: Partition,
    compute: Callable[[Partition], Partition],
) -> Iterator[tuple[int, pl.DataFrame]]:
    """Batches with the ranks that asked for them, each rank's in its order."""
    if rows.rows is None:
        yield from asked.as_arrived(partial(context.stream, compute(rows)))
        return
    answers = context.table(compute(rows))
    del rows
    spans = movement.spans_of([asked.heights[rank] for rank in range(context.size)])
    for rank, span in enumerate(spans):
        for batch in context.batches(answers.slice(span)) if span else ():
            yield rank, batch


def interleaved(
    context: ExecutionContext,
    sent: Sequence[PartNumbers],
    answers: Mapping[int, MaterializedTable],
    count: int,
    columns: Sequence[str] | None = None,
) -> Iterator[pl.DataFrame]:
    """The answers from `count` parts, in the order of the rows that were `sent` to them."""
    height = max(_LEAST_ROWS, max(map(len, sent), default=0) // count)
    cursors = {part: Cursor(each.batches(height)) for part, each in answers.items()}
    for numbers in sent:
        context.check()
        heights = enumerate(np.bincount(numbers).tolist())
        rows = unsorted(joined([cursors[at].read(n) for at, n in heights if n]), numbers, count)
        yield rows if columns is None else with_only(rows, columns)


def _combined(
    context: ExecutionContext, table: MaterializedTable, added: BatchSource, schema: Schema
) -> pl.LazyFrame | MaterializedTable:
    """The table with the `added` columns. If it is on disk, it is not written again."""

    def batches(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
        answers = Cursor(added(None))
        for batch in context.batches(table):
            rows = batch.hstack(answers.read(batch.height))
            yield rows if columns is None else with_only(rows, columns)

    if table.rows is None and context.streams_sources:
        return source_of(batches, schema_of(table.lazy()) | schema, context.workspace)
    result = BatchStore(context.workspace)
    for batch in batches(None):
        result.add(0, batch)
    return result.take(like=table.lazy())
