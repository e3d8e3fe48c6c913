"""The directory in which a sink's files wait until every rank has succeeded."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime import ROOT, Runtime
from polars_spmd.streaming.sinks.transaction import Transaction

_PREFIX = ".spmd-staging-"
_DESCRIPTORS = Path("/proc/self/fd")


def stage_in(transaction: Transaction, directory: Path, *, or_elsewhere: bool = False) -> Path:
    """Make one on the file system of `directory`, which need not exist yet."""
    home = next(each for each in [directory, *directory.parents] if os.path.lexists(each))
    with transaction.changing():
        staging = home / f"{_PREFIX}{uuid.uuid4().hex}"
        transaction.will_make(staging)
        try:
            staging.mkdir()  # Not `mkdtemp`: the umask and the directory's group must apply.
        except OSError as error:
            if not or_elsewhere:
                raise OSError(error.errno, error.strerror, str(directory)) from None
            staging = Path(tempfile.gettempdir(), staging.name)
            transaction.will_make(staging)
            staging.mkdir(mode=0o700)
        transaction.adopt(staging)
    return staging


def stage_beside(transaction: Transaction, directory: Path) -> Path:
    """Like `stage_in`, but outside `directory` if possible: Polars reads hidden files too."""
    staging = stage_in(transaction, directory)
    if staging.parent != directory or directory.parent == directory:
        return staging
    with transaction.changing(), contextlib.suppress(OSError):
        transaction.will_make(directory.parent / staging.name)
        # If it can be moved out, its files can be moved back in.
        staging = staging.rename(directory.parent / staging.name)
        transaction.adopt(staging)
    return staging


class Announcement:
    """Tells every rank of rank 0's directory, so that none raises an error while it exists."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._location = exchanges.add(Kind.ALL_GATHER, "the staging directory")
        self._receipts = exchanges.add(Kind.ALL_GATHER, "that every rank knows it")

    def make(self, runtime: Runtime, transaction: Transaction, staging: Path | None) -> Path | None:
        shared: Path | None = runtime.allgather(self._location, staging)[ROOT]
        if shared is not None and not runtime.is_root:
            transaction.adopt(shared)
        runtime.allgather(self._receipts, None)
        return shared


@contextlib.contextmanager
def pinned(directory: Path) -> Iterator[str]:
    """A path to the directory under which nothing can be created once it has been removed.

    Polars makes missing directories as it writes, and would otherwise bring back one that a
    failed query has already cleared away.
    """
    if not _DESCRIPTORS.is_dir():
        yield str(directory)
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield str(_DESCRIPTORS / str(descriptor))
    finally:
        os.close(descriptor)
