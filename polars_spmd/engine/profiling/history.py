"""Keeps one rank's profiles of its running and recent queries."""

import logging
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from polars_spmd.collectives.protocol.failure import INTERRUPTIONS
from polars_spmd.common.errors import QueryCancelledError
from polars_spmd.common.logs import logger
from polars_spmd.common.text import displayable, text_from
from polars_spmd.engine.profiling.progress import Progress, ProgressOption, summary
from polars_spmd.streaming.runtime.recorder import Recorder
from polars_spmd.streaming.runtime.records import Profile, Status

_RECENT_QUERIES = 100
# In the units of `len(recorder)`, a few hundred bytes each. Only very large plans reach it.
_MOST_ENTRIES = 50_000
# Ranks may end overlapping queries in different orders, and must still have all that rank 0 has.
_SLACK = 2


class History:
    """Records each query from its beginning to its end, and drops the oldest. Thread-safe."""

    def __init__(self, rank: int, progress: ProgressOption) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._running: dict[Recorder, None] = {}
        self._ended: deque[tuple[Recorder, int]] = deque()
        self._entries = 0
        self._progress = Progress(progress if rank == 0 else False, self.running)

    def begin(self, query: str, call: str, place: str, name: str | None) -> Recorder:
        recorder = Recorder(query, call, place, self._rank)
        recorder.name = name and displayable(name)
        with self._lock:
            self._running[recorder] = None
        if logger.isEnabledFor(logging.DEBUG):
            recorder.log.debug("%s at %s has begun", call, place)
        self._progress.watch()
        return recorder

    @contextmanager
    def ending(self, recorder: Recorder) -> Iterator[None]:
        """Records the query's end, with the block's error if it has one."""
        try:
            yield
        except BaseException as error:
            self.end(recorder, error)
            raise
        self.end(recorder, None)

    def end(self, recorder: Recorder, error: BaseException | None) -> None:
        recorder.end(*_outcome(error))
        with self._lock:
            del self._running[recorder]
            entries = len(recorder)
            self._ended.append((recorder, entries))
            self._entries += entries
            while len(self._ended) > _RECENT_QUERIES * _SLACK or (
                self._entries > _MOST_ENTRIES * _SLACK and len(self._ended) > 1
            ):
                self._entries -= self._ended.popleft()[1]
        self._progress.end(recorder.seconds, recorder.profile)
        if logger.isEnabledFor(logging.INFO):
            recorder.log.info("%s", summary(recorder.profile()))

    def running(self, older_than: float = 0.0) -> list[Profile]:
        """The queries that began more than so many seconds ago and have not ended, oldest first."""
        with self._lock:
            recorders = list(self._running)
        return [each.profile() for each in recorders if each.seconds >= older_than]

    def recent(self) -> list[Profile]:
        """Running queries too, in the order in which they began."""
        with self._lock:
            recorders, ended = list(self._running), list(self._ended)
        entries = 0
        for recorder, size in reversed(ended[-_RECENT_QUERIES:]):
            if entries > _MOST_ENTRIES:
                break
            entries += size
            recorders.append(recorder)
        return sorted((each.profile() for each in recorders), key=lambda each: each.began)

    def of(self, queries: Collection[str]) -> list[Profile]:
        with self._lock:
            recorders = [*(recorder for recorder, _ in self._ended), *self._running]
        return [each.profile() for each in recorders if each.query in queries]

    def close(self) -> None:
        """Stop showing progress. The records stay."""
        self._progress.close()


def _outcome(error: BaseException | None) -> tuple[Status, str | None]:
    if error is None:
        return "done", None
    first_line = text_from(error.__str__).partition("\n")[0]
    text = displayable(f"{type(error).__name__}: {first_line}".removesuffix(": "))
    is_cancelled = isinstance(error, (QueryCancelledError, *INTERRUPTIONS))
    return "cancelled" if is_cancelled else "failed", text
