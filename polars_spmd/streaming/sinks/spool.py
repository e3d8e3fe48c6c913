"""Rows that wait on a rank's own disk for a write that cannot be undone.

Polars completes an upload even when its input fails, so only finished rows may be given to one.
"""

from functools import partial
from typing import IO

import polars as pl

from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.memory.spill_file import unnamed_file
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.sinks.base import Sink, run_sink
from polars_spmd.streaming.sinks.relay import write_on_root
from polars_spmd.streaming.sinks.targets import Attach


class Spool:
    _file: IO[bytes] | None = None

    def sink(self, runtime: Runtime, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._file = unnamed_file(runtime.workspace.spill_dir)
        return rows.sink_ipc(self._file, compression="lz4", lazy=True, engine="streaming")

    def scan(self) -> pl.LazyFrame:
        assert self._file is not None
        self._file.seek(0)
        return pl.scan_ipc(self._file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class SpooledSink(Sink):
    """Rank 0 takes in the whole table, and writes it once every rank has succeeded."""

    def __init__(self, source: Operator, label: str, attach: Attach, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self._label = label
        self._attach = attach
        self._spool = Spool()

    def describe(self) -> str:
        return f"sink {self._label} on rank 0"

    def declare(self, exchanges: Exchanges) -> None:
        self._rows = exchanges.add(Kind.GATHER, "batches, as rank 0 asks for them")
        self._votes = exchanges.add(Kind.ALL_GATHER, "that every rank has succeeded")

    def write(self, runtime: Runtime, share: Share) -> None:
        write_on_root(runtime, self._rows, share, partial(self._spool.sink, runtime))

    def vote(self, runtime: Runtime) -> None:
        runtime.allgather(self._votes, None)

    def upload(self, runtime: Runtime) -> None:
        if runtime.is_root:
            self.transaction.will_write_for_good()
            run_sink(runtime, self._attach(self._spool.scan()))

    def close(self) -> None:
        self._spool.close()
