"""Sinks to Delta and Iceberg tables, whose own commit makes the output appear."""

from typing import Any

from polars_spmd.streaming.exchange.distribution import OnRootRank, Strategies
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.base import Sink, run_sink
from polars_spmd.streaming.sinks.targets import Attach


class TableSink(Sink):
    """Rank 0 takes in the whole table, and writes it once every rank has succeeded."""

    def __init__(self, source: Operator, label: str, attach: Attach, result: Any) -> None:
        """`result` is the `NoPickleOption` in which Polars leaves what `sink_iceberg` returns."""
        super().__init__(source, label, in_order=True)
        self._attach = attach
        self._result = result

    def describe(self) -> str:
        return f"sink {self.shown_target} on rank 0"

    def strategies(self) -> Strategies:
        return {"gathered": [OnRootRank("all rows")]}

    def declare(self, exchanges: Exchanges) -> None:
        self._votes = exchanges.add(Kind.ALL_GATHER, "that every rank has succeeded")
        self._outcome = exchanges.add(Kind.ALL_GATHER, "the result of the commit")

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        self._whole = context.hold(partition)

    def vote(self, context: ExecutionContext) -> None:
        context.allgather(self._votes, None)

    def publish(self, context: ExecutionContext) -> None:
        if context.is_root:
            self.transaction.listener.on_lasting_output()
            run_sink(context, self._attach(self._whole.frame))
        self._result.set(context.allgather(self._outcome, self._result.get())[ROOT])
