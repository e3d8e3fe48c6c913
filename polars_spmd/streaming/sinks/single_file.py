"""The sink to one file or object, which only rank 0 needs to see."""

import errno
import os
from contextlib import nullcontext
from dataclasses import replace

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.relay import write_on_root
from polars_spmd.streaming.sinks.staged import StagedSink
from polars_spmd.streaming.storage.local import LOCAL, os_error
from polars_spmd.streaming.storage.paths import RESERVED, is_stream, slot_of
from polars_spmd.streaming.storage.permissions import check_writable
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.store import Target

# Without an extension, it passes Polars' check of the extension; the real name already has.
_STAGED_NAME = f"{RESERVED}staged"


class FileSink(StagedSink):
    """Streams all rows to rank 0, which stages the file. A device or pipe is written in place."""

    def describe(self) -> str:
        return f"sink {self._target.format} to {self.shown_target} on rank 0"

    def declare(self, exchanges: Exchanges) -> None:
        super().declare(exchanges)
        self._rows = exchanges.add(Kind.GATHER, "batches, as rank 0 asks for them")
        self._votes = exchanges.add(Kind.ALL_GATHER, "that every rank has succeeded")

    def locate(self, context: ExecutionContext) -> tuple[Target, ListedSource] | None:
        store, path = self._target.store, self._target.store_path
        if store == LOCAL and is_stream(path):
            return None
        folder, self._file_name = os.path.split(real := store.resolve(path))
        if self._target.path.endswith("/") or not self._file_name:
            raise os_error(errno.EISDIR, self.shown_target)
        if store == LOCAL:
            self._check(path, folder)
        return Target(store, folder, slot_of(self._file_name)), ListedSource(store, real)

    def _check(self, path: str, folder: str) -> None:
        check_writable(path)
        # Polars makes the directories of a file:// URL unasked.
        may_mkdir = self._target.mkdir or self._target.path.startswith("file:")
        if not may_mkdir and not os.path.exists(folder):
            raise os_error(errno.ENOENT, path)
        if os.path.exists(path) and not os.access(folder, os.W_OK, effective_ids=True):
            raise PermissionError(
                errno.EACCES,
                "Permission denied: a file can be replaced safely only in a folder that may be "
                "written. Choose another folder, or pass an open file, which is written as it is",
                folder,
            )

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        is_staging = context.is_root and self.is_staged
        if context.is_root and not is_staging:
            self.transaction.listener.on_lasting_output()
        written: list[polars_compat.SinkedPath] = []
        with self.staging.writing(self.name) if is_staging else nullcontext() as folder:
            path = f"{folder}/{_STAGED_NAME}" if folder else self._target.store_path

            def attach(rows: pl.LazyFrame) -> pl.LazyFrame:
                return self._target.redirect(rows, path, written.extend, None)

            uploads = self.staging.uploads(self.name) if is_staging else None
            write_on_root(context, self._rows, partition, attach, uploads)
        self.written = [replace(each, path=self._target.path) for each in written]
        if is_staging:
            choice = {self._file_name: f"{self.name}/{_STAGED_NAME}"}
            self.transaction.add(self.staging.target, lambda *_: choice)

    def vote(self, context: ExecutionContext) -> None:
        context.allgather(self._votes, None)
