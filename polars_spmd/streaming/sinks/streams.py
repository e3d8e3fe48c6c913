"""Sinks that rank 0 runs as the rows come: file objects and callbacks."""

from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.relay import write_on_root
from polars_spmd.streaming.sinks.targets import Attach


class StreamSink(Sink):
    def __init__(self, source: Operator, label: str, attach: Attach, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self.shown_target = label
        self._attach = attach

    def describe(self) -> str:
        return f"sink to {self.shown_target} on rank 0"

    def declare(self, exchanges: Exchanges) -> None:
        self._rows = exchanges.add(Kind.GATHER, "batches, as rank 0 asks for them")

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        write_on_root(context, self._rows, partition, self._attach)
