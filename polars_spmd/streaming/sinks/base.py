"""What every sink has in common."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.sinks.transaction import Transaction
from polars_spmd.streaming.sinks.write_errors import naming_target


class Sink(Result):
    """A result that is written. `committing` calls its steps on every rank, in this order.

    `begin` comes before any operator runs, and `write` is its stage. The query's one commit comes
    between `prepare` and `publish`. Nothing that could be seen and not taken back may happen
    before that, unless the sink is a stream by its nature.
    """

    # What `execute` shows of a sink.
    head = pl.DataFrame()
    total_rows = 0

    transaction: Transaction
    has_callback = False
    # For errors.
    shown_target: str

    def __init__(self, source: Operator, *, in_order: bool) -> None:
        super().__init__(source)
        self.schema = {}
        self.in_order = in_order

    def observes_order(self) -> list[bool]:
        return [self.in_order]

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        with naming_target(self.shown_target):
            self.write(context, *inputs)
        return nothing()

    def begin(self, context: ExecutionContext) -> None:
        """Fail now if the target cannot be written, rather than after the query's work."""

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        raise NotImplementedError

    def vote(self, context: ExecutionContext) -> None:
        """Wait until every rank has computed all results of the query."""

    def prepare(self, context: ExecutionContext) -> None:
        """Tell the transaction what to put in place."""

    def publish(self, context: ExecutionContext) -> None:
        """Do what cannot be undone."""

    def report(self, context: ExecutionContext) -> None:
        """Tell the user's callback what was written."""


class SinkGroup(Result):
    """The single result of `collect_all(lazy=True)`."""

    head = pl.DataFrame()
    total_rows = 0

    def __init__(self, sinks: Sequence[Operator]) -> None:
        Operator.__init__(self, sinks, {})

    def describe(self) -> str:
        return f"{len(self.inputs)} sinks together"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        return nothing()


def nothing() -> Partition:
    """What Polars returns for a sink."""
    return Partition.of(MemoryTable(pl.DataFrame()), 0, SINGLE)


def rows_of(context: ExecutionContext, partition: Partition) -> pl.LazyFrame:
    """The share as the input of a sink, computed by the rank's own engine."""
    if partition.rows is None and context.settings.local_engine == "streaming":
        return context.stoppable(partition)
    return context.hold(partition).frame


def run_sink(context: ExecutionContext, sink: pl.LazyFrame) -> None:
    if context.settings.local_engine == "streaming":
        context.collect(sink)
    else:  # Only the streaming engine writes without holding all rows.
        context.check()
        sink.collect(engine="streaming")
