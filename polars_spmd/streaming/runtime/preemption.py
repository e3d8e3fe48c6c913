"""Pauses a rank's queries between batches while one of a higher priority needs the cores.

Polars' threads serve all queries in turn, so admitting a query first does not make it quick.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable

# If the process has used less than this much of a core for that long, the higher query is waiting,
# perhaps for a paused one. They all go on for a while then, so a pause can never deadlock.
_IDLE_LOAD = 0.25
_IDLE_SECONDS = 0.25
_RESUMED_SECONDS = 2.0
# For one batch, however busy the process is.
_LONGEST_PAUSE = 10.0


class Preemption:
    """The priorities of a rank's unfinished queries. Any thread may use it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._priorities: dict[Hashable, int] = {}
        self._counts = Counter[int]()
        self._highest = 0
        self._resumed_until = 0.0
        self._has_seen_priority = False

    @property
    def is_likely(self) -> bool:
        """Whether the engine is shared, so that it pays to give Polars places to pause."""
        return self._has_seen_priority or len(self._priorities) > 1

    def add(self, query: Hashable, priority: int) -> None:
        with self._changed:
            if not self._priorities or priority >= self._highest:
                self._highest, self._resumed_until = priority, 0.0
            self._priorities[query] = priority
            self._counts[priority] += 1
            self._has_seen_priority |= priority != 0

    def remove(self, query: Hashable) -> None:
        with self._changed:
            priority = self._priorities.pop(query)
            self._counts -= Counter([priority])
            self._highest = max(self._counts, default=priority)
            if self._highest < priority:
                self._changed.notify_all()

    def pause(self, query: Hashable, check: Callable[[], None]) -> None:
        """Wait while a higher priority is at work. `check` raises to end the wait."""
        if not self._must_pause(query):
            return
        end = time.monotonic() + _LONGEST_PAUSE
        with self._changed:
            while (began := time.monotonic()) < end:
                work = time.process_time()
                if self._changed.wait_for(lambda: not self._must_pause(query), _IDLE_SECONDS):
                    return
                check()
                now = time.monotonic()
                if time.process_time() - work < _IDLE_LOAD * (now - began):
                    self._resumed_until = now + _RESUMED_SECONDS
                    self._changed.notify_all()

    def _must_pause(self, query: Hashable) -> bool:
        is_lower = self._priorities.get(query, self._highest) < self._highest
        return is_lower and time.monotonic() >= self._resumed_until
