"""What runs unchanged on rank 0."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.common.schemas import Schema, row_bytes
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory import anchors
from polars_spmd.streaming.memory.tables import table_behind
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot


class OnRoot(Operator):
    """A step on tables that are small whatever the data, or that makes rows from nothing."""

    runs_on_root_as_is = False

    def __init__(
        self,
        inputs: Sequence[Operator],
        schema: Schema,
        label: str,
        step: Callable[..., pl.LazyFrame],
        *,
        bounded: bool = False,
    ) -> None:
        super().__init__(inputs, schema)
        self.bounded = bounded
        self.label = label
        self._step = step

    def describe(self) -> str:
        return f"{self.label} on rank 0"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self._step(*frames)

    def lower(self, exchanges: Exchanges) -> Run:
        gathers = [exchanges.add(Kind.GATHER, "all rows") for _ in self.inputs]
        if not self.bounded:
            count = exchanges.add(Kind.ALL_GATHER, "row count")
            spread = exchanges.add(Kind.SEND, "the result to all ranks, if it is large")

        def run(context: ExecutionContext, *partitions: Partition) -> Partition:
            gathered = [
                movement.gather(context, gather, partition)
                for gather, partition in zip(gathers, partitions, strict=True)
            ]
            frame = self._applied(context, gathered) if context.is_root else self.empty
            result = Partition(frame, 1 if self.bounded else float("inf"), on_root=True)
            if self.bounded or context.size == 1:
                return result
            # So that one such step does not put all that follows on one rank too.
            table = movement.measure(context, count, result)
            if table.total < context.settings.spread_rows or not self.schema:
                return table.partition
            return movement.spread(context, spread, table)

        return run

    def _applied(self, context: ExecutionContext, partitions: Sequence[Partition]) -> pl.LazyFrame:
        """Nothing is known about the step, so it gets room for its inputs and as much again."""
        pairs = zip(partitions, self.inputs, strict=True)
        guess = sum(
            partition.estimated_rows * row_bytes(source.schema) for partition, source in pairs
        )
        is_lazy = all(each.rows is None and table_behind(each.frame) is None for each in partitions)
        if is_lazy and guess <= context.settings.gather_bytes:
            # Polars optimises it whole.
            return self.apply(
                *(_in_single_chunks(context, partition.frame) for partition in partitions)
            )
        tables = [context.table(partition) for partition in partitions]
        what = f"{self.label}, which runs on rank 0 alone,"
        remedy = "give it fewer rows or columns"
        inputs = [anchors.lazy(context.load(table, what, remedy)) for table in tables]
        room = context.workspace.reservation()
        context.workspace.require(room, sum(table.bytes for table in tables), what, remedy)
        return anchors.anchored(
            self.apply(*(_in_single_chunks(context, each) for each in inputs)), room
        )


def _in_single_chunks(context: ExecutionContext, frame: pl.LazyFrame) -> pl.LazyFrame:
    """Gathered rows have a chunk from each sender, and `rle` panics on a batch of several."""
    if context.on_gpu:
        return frame
    return frame.map_batches(
        pl.DataFrame.rechunk,
        streamable=True,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
        validate_output_schema=False,
    )


class Fallback(OnRoot):
    """A step that has no distributed form, on tables of any size. The user is told."""

    def __init__(
        self,
        inputs: Sequence[Operator],
        schema: Schema,
        label: str,
        step: Callable[..., pl.LazyFrame],
        reason: str,
        *,
        hides_scans: bool = False,
    ) -> None:
        super().__init__(inputs, schema, label, step)
        self.reason = reason
        self._hides_scans = hides_scans

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        return snapshot.files if self._hides_scans else ()

    def describe(self) -> str:
        return f"FALLBACK {self.label} on rank 0: {self.reason}"
