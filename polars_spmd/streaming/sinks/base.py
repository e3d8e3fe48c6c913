"""What every sink has in common."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Share
from polars_spmd.streaming.sinks.transaction import Transaction
from polars_spmd.streaming.sinks.write_errors import naming_target


class Sink(Result):
    """A result that is written. `run_and_commit` calls its steps on every rank, in this order.

    `begin` comes before any operator runs, and `write` is its run. The query's one commit comes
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

    def lower(self, exchanges: Exchanges) -> Run:
        self.declare(exchanges)

        def run(runtime: Runtime, share: Share) -> Share:
            with naming_target(self.shown_target):
                self.write(runtime, share)
            return nothing()

        return run

    def declare(self, exchanges: Exchanges) -> None:
        """Declare the exchanges of all the steps."""
        raise NotImplementedError

    def begin(self, runtime: Runtime) -> None:
        """Fail now if the target cannot be written, rather than after the query's work."""

    def write(self, runtime: Runtime, share: Share) -> None:
        raise NotImplementedError

    def vote(self, runtime: Runtime) -> None:
        """Wait until every rank has computed all results of the query."""

    def prepare(self, runtime: Runtime) -> None:
        """Tell the transaction what to put in place."""

    def publish(self, runtime: Runtime) -> None:
        """Do what cannot be undone."""

    def report(self, runtime: Runtime) -> None:
        """Tell the user's callback what was written."""


class SinkGroup(Result):
    """The single result of `collect_all(lazy=True)`."""

    head = pl.DataFrame()
    total_rows = 0

    def __init__(self, sinks: Sequence[Operator]) -> None:
        Operator.__init__(self, sinks, {})

    def describe(self) -> str:
        return f"{len(self.inputs)} sinks together"

    def lower(self, exchanges: Exchanges) -> Run:
        return lambda *_: nothing()


def nothing() -> Share:
    """What Polars returns for a sink."""
    return Share(pl.LazyFrame(), 0, on_root=True, rows=pl.DataFrame())


def rows_of(runtime: Runtime, share: Share) -> pl.LazyFrame:
    """The share as the input of a sink, computed by the rank's own engine."""
    if share.rows is None and runtime.settings.local_engine == "streaming":
        return runtime.stoppable(share)
    return runtime.hold(share).frame


def run_sink(runtime: Runtime, sink: pl.LazyFrame) -> None:
    if runtime.settings.local_engine == "streaming":
        runtime.collect(sink)
    else:  # Only the streaming engine writes without holding all rows.
        runtime.check()
        sink.collect(engine="streaming")
