"""Sinks that rank 0 runs as the rows come: file objects and callbacks."""

from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Share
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

    def write(self, runtime: Runtime, share: Share) -> None:
        write_on_root(runtime, self._rows, share, self._attach)
