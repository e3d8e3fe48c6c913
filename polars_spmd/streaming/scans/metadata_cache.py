"""Keeps what was read from files between queries, for as long as they are unchanged."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from polars_spmd.streaming.scans.files import File, digest

T = TypeVar("T")

_CAPACITY = 64 << 20
_ENTRY_BYTES = 8 << 10
# Some file systems keep times in steps of up to two seconds, and hide a second change within one.
_SETTLED_NS = 2_000_000_000

_lock = threading.Lock()
# A key says whether the answer is about objects, and then to which question.
_entries: OrderedDict[tuple[bool, bytes], tuple[Any, int]] = OrderedDict()
_used = 0


def remembered(
    files: Sequence[File],
    question: object,
    find: Callable[[], T],
    size: Callable[[T], int] = lambda _: 0,
) -> T:
    """What `find` gives, or gave in this process for a `question` that prints the same.

    `size` gives the bytes of an answer that may be large.
    """
    settled = time.time_ns() - _SETTLED_NS
    if not all(file.etag or (file.version and file.version.changed_ns < settled) for file in files):
        return find()
    versions = [(file.path, file.size, file.version, file.etag) for file in files]
    # Two servers can hold different objects under one URL.
    server = files[0].options.endpoint if files and files[0].options else None
    key = any(file.etag for file in files), digest((versions, server, question))
    if entry := _look_up(key):
        return cast(T, entry[0])
    answer = find()
    _keep(key, answer, _ENTRY_BYTES + size(answer))
    return answer


def last_listing(question: object) -> Any:
    """What `keep_listing` was last given, or `None`. The caller must check that it is current."""
    entry = _look_up((True, digest(question)))
    return entry and entry[0]


def keep_listing(question: object, listing: object, size: int) -> None:
    _keep((True, digest(question)), listing, _ENTRY_BYTES + size, replaces=True)


def forget_objects() -> None:
    """After an object may have changed: Polars does not say which version of it it has read."""
    global _used
    with _lock:
        for key in [key for key in _entries if key[0]]:
            _used -= _entries.pop(key)[1]


def _look_up(key: tuple[bool, bytes]) -> tuple[Any, int] | None:
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
        return _entries.get(key)


def _keep(key: tuple[bool, bytes], answer: Any, size: int, *, replaces: bool = False) -> None:
    global _used
    with _lock:
        if replaces and key in _entries:
            _used -= _entries.pop(key)[1]
        if size <= _CAPACITY // 4 and key not in _entries:
            _entries[key] = answer, size
            _used += size
        while _used > _CAPACITY:
            _used -= _entries.popitem(last=False)[1][1]
