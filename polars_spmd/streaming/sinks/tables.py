"""Sinks to Delta and Iceberg tables, whose own commit makes the output appear."""

from typing import Protocol

import polars as pl

from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime import ROOT, Runtime
from polars_spmd.streaming.sinks.spool import SpooledSink
from polars_spmd.streaming.sinks.targets import Attach


class CommitResult(Protocol):
    """Where Polars leaves the value that `sink_iceberg` returns."""

    def get(self) -> pl.DataFrame | None: ...

    def set(self, value: pl.DataFrame | None) -> None: ...


class TableSink(SpooledSink):
    def __init__(self, source: Operator, label: str, attach: Attach, result: CommitResult) -> None:
        super().__init__(source, label, attach, in_order=True)
        self._result = result

    def declare(self, exchanges: Exchanges) -> None:
        super().declare(exchanges)
        self._outcome = exchanges.add(Kind.ALL_GATHER, "the result of the commit")

    def report(self, runtime: Runtime) -> None:
        self._result.set(runtime.allgather(self._outcome, self._result.get())[ROOT])
