"""One file in the file system, which only rank 0 needs to see."""

import errno
import os
import stat
from dataclasses import replace
from pathlib import Path

from polars.io.partition import SinkedPath

from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.sinks import staging
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.relay import write_on_root
from polars_spmd.streaming.sinks.targets import FileTarget
from polars_spmd.streaming.sinks.transaction import check_writable, os_error

_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
# Without an extension, it passes Polars' check of the extension; the real name already has.
_STAGED_NAME = "staged"


class FileSink(Sink):
    def __init__(self, source: Operator, target: FileTarget, path: str, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self._target = target
        self._path = os.path.expanduser(path)
        self._staging: Path | None = None
        self._written: list[SinkedPath] = []

    def describe(self) -> str:
        return f"sink {self._target.format} to {self._target.path} on rank 0"

    def declare(self, exchanges: Exchanges) -> None:
        self._announcement = staging.Announcement(exchanges)
        self._rows = exchanges.add(Kind.GATHER, "batches, as rank 0 asks for them")
        self._votes = exchanges.add(Kind.ALL_GATHER, "that every rank has succeeded")

    def begin(self, runtime: Runtime) -> None:
        if runtime.is_root and not is_stream(self._path):
            self._file = Path(os.path.realpath(self._path))
            self._check()
            self._staging = staging.stage_in(
                self.transaction, self._file.parent, or_elsewhere=self._file.exists()
            )
        self._announcement.make(runtime, self.transaction, self._staging)

    def _check(self) -> None:
        if self._path.endswith(os.sep):
            raise os_error(errno.EISDIR, self._path)
        check_writable(Path(self._path))
        # Polars makes the directories of a file:// URL unasked.
        may_mkdir = self._target.mkdir or self._target.path.startswith("file:")
        if not may_mkdir and not self._file.parent.exists():
            raise os_error(errno.ENOENT, self._path)

    def write(self, runtime: Runtime, share: Share) -> None:
        if runtime.is_root and self._staging is None:
            self.transaction.will_write_for_good()
        path = self._path if self._staging is None else str(self._staging / _STAGED_NAME)
        redirect = self._target.redirect
        write_on_root(
            runtime, self._rows, share, lambda rows: redirect(rows, path, self._written.extend)
        )

    def vote(self, runtime: Runtime) -> None:
        runtime.allgather(self._votes, None)

    def commit(self, runtime: Runtime) -> None:
        if self._staging is not None:
            self.transaction.place(self._staging / _STAGED_NAME, self._file, self._staging)

    def report(self, runtime: Runtime) -> None:
        if runtime.is_root and self._target.report is not None:
            self._target.report([replace(each, path=self._target.path) for each in self._written])


def is_stream(path: str) -> bool:
    """Whether it is a device, a pipe or an open descriptor, which nothing can be renamed to."""
    if os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        return True
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)
