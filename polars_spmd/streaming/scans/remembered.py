"""Caches what a check has found by reading local files, until one of them changes."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from polars_spmd.streaming.scans.files import File, digest

T = TypeVar("T")

_MOST_FINDINGS = 1024
# Some file systems keep times in steps of up to two seconds, and hide a second change within one.
_SETTLED_NS = 2_000_000_000


def remembered(files: Sequence[File], question: object, find: Callable[[], T]) -> T:
    """What `find` gives, or gave in this process for a `question` that prints the same."""
    settled = time.time_ns() - _SETTLED_NS
    if not all(file.version and file.version.changed_ns < settled for file in files):
        return find()
    slot = _slot(digest(([(file.path, file.size, file.version) for file in files], question)))
    if not slot:
        slot.append(find())
    return cast(T, slot[0])


@functools.lru_cache(_MOST_FINDINGS)
def _slot(key: bytes) -> list[Any]:
    return []
