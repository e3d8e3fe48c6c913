"""Paths that stop working when a write fails, since Polars may write on after it has raised."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_DESCRIPTORS = "/proc/self/fd"
# The descriptors of the latest writes that have failed.
_retired: list[int] = []
_MOST_RETIRED = 64


@contextmanager
def revocable(folder: str) -> Iterator[str]:
    """A path to `folder`. It leads nowhere once the block has raised or the folder is removed."""
    if not os.path.isdir(_DESCRIPTORS):
        yield folder
        return
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"{_DESCRIPTORS}/{descriptor}"
    except BaseException:
        _retire(descriptor)
        raise
    os.close(descriptor)


def _retire(descriptor: int) -> None:
    """If it were closed, a late write might find another folder under that number."""
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _retired.append(descriptor)
    if len(_retired) > _MOST_RETIRED:
        os.close(_retired.pop(0))
