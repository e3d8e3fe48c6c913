"""Operators that gather their inputs to rank 0, and run unchanged there."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field

import polars as pl

from polars_spmd.common.schemas import Schema, row_bytes
from polars_spmd.streaming.dsl.batch_steps import visiting
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import OnRootRank, Strategies
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot


@dataclass(eq=False, repr=False)
class OnRoot(Operator):
    """A step on tables that are small whatever the data, or that makes rows from nothing."""

    runs_on_root_as_is = False

    sources: InitVar[Sequence[Operator]]
    schema: Schema
    label: str
    step: Callable[..., pl.LazyFrame]
    bounded: bool = field(default=False, kw_only=True)

    def __post_init__(self, sources: Sequence[Operator]) -> None:
        bounded = self.bounded
        super().__init__(sources, self.schema)
        self.bounded = bounded

    def describe(self) -> str:
        return f"{self.label} on rank 0"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(*frames)

    def strategies(self) -> Strategies:
        return {"gathered": [OnRootRank("all rows") for _ in self.inputs]}

    def declare(self, exchanges: Exchanges) -> None:
        if not self.bounded:
            self._count = exchanges.add(Kind.ALL_GATHER, "row count")
            self._spread = exchanges.add(Kind.SEND, "the result to all ranks, if it is large")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        frame = self._applied(context, inputs) if context.is_root else self.empty
        result = Partition(frame, 1 if self.bounded else float("inf"), SINGLE)
        if self.bounded or context.size == 1:
            return result
        # So that one such step does not put all that follows on one rank too.
        table = movement.measure(context, self._count, result)
        if table.total < context.settings.spread_rows or not self.schema:
            return table.partition
        return movement.spread(context, self._spread, table)

    def _applied(self, context: ExecutionContext, partitions: Sequence[Partition]) -> pl.LazyFrame:
        """Nothing is known about the step, so it gets room for its inputs and as much again."""
        pairs = zip(partitions, self.inputs, strict=True)
        guess = sum(each.estimated_rows * row_bytes(source.schema) for each, source in pairs)
        if not any(each.table for each in partitions) and guess <= context.settings.gather_bytes:
            # Polars optimises it whole.
            return self.apply(*(_in_single_chunks(context, each.frame) for each in partitions))
        tables = [context.table(partition) for partition in partitions]
        what = f"{self.label}, which runs on rank 0 alone,"
        remedy = "give it fewer rows or columns"
        inputs = [context.load(table, what, remedy).lazy() for table in tables]
        room = context.workspace.require(sum(table.bytes for table in tables), what, remedy)
        return room.attach(self.apply(*(_in_single_chunks(context, each) for each in inputs)))


def _in_single_chunks(context: ExecutionContext, frame: pl.LazyFrame) -> pl.LazyFrame:
    """Gathered rows have a chunk from each sender, and `rle` panics on a batch of several."""
    return frame if context.on_gpu else visiting(frame, pl.DataFrame.rechunk)


@dataclass(eq=False, repr=False)
class Fallback(OnRoot):
    """A step that has no distributed form, on tables of any size. The user is told."""

    note = "fallback"

    reason: str
    hides_scans: bool = False

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        return snapshot.files if self.hides_scans else ()

    def describe(self) -> str:
        return f"FALLBACK {self.label} on rank 0: {self.reason}"


class RunTimeFallback:
    """The fallback of an operator that can only tell from the data that it needs one."""

    def __init__(
        self,
        exchanges: Exchanges,
        operator: Operator,
        label: str,
        step: Callable[..., pl.LazyFrame],
    ) -> None:
        first = len(exchanges.declared)
        self._on_root = OnRoot(operator.inputs, operator.schema, label, step)
        self._gathers = [OnRootRank("all rows") for _ in operator.inputs]
        for each in self._gathers:
            each.declare(exchanges)
        self._on_root.declare(exchanges)
        exchanges.demote(first, "a fallback")

    def run(self, context: ExecutionContext, reason: str, *inputs: Partition) -> Partition:
        """Collective."""
        context.report_fallback(self._on_root.label, reason)
        pairs = zip(self._gathers, inputs, strict=True)
        return self._on_root.execute(context, *(how.enforce(context, each) for how, each in pairs))
