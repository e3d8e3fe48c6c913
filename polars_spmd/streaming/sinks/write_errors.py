"""Adds the sink's target to an error about the disk, which Polars reports without a path."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from polars_spmd.common.text import escaped

# Only writing gives these, so they do not come from the query's sources.
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_FROM_RUST = re.compile(rf"\(os error ({'|'.join(map(str, _FULL))})\)")


@contextmanager
def naming_target(target: str) -> Iterator[None]:
    """The error keeps its type."""
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            if error.errno in _FULL and error.filename is None:
                error.strerror = f"cannot write {escaped(target)}: {error.strerror}"
                error.args = error.errno, error.strerror
        elif _FROM_RUST.search(text := str(error)) and not text.startswith("cannot write "):
            error.args = (f"cannot write {escaped(target)}: {text}",)
        raise
