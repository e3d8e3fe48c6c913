"""Calls functions at their deadlines, on one thread however many wait."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable


class Deadlines:
    """Any thread may use it. It has a thread only while a deadline is pending."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: dict[int, Callable[[], None]] = {}
        # Deadlines with their numbers. Those that were removed stay until they are due, or many.
        self._heap: list[tuple[float, int]] = []
        self._numbers = itertools.count()
        self._has_thread = False

    def add(self, deadline: float, expire: Callable[[], None]) -> int:
        """By `time.monotonic`. `expire` must be quick, and must not raise. Returns a number."""
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._serve, name="spmd-deadlines", daemon=True).start()
                self._has_thread = True
            self._pending[number := next(self._numbers)] = expire
            heapq.heappush(self._heap, (deadline, number))
            self._changed.notify()
            return number

    def remove(self, number: int) -> None:
        with self._changed:
            self._pending.pop(number, None)
            if len(self._heap) > 2 * len(self._pending):
                self._heap = sorted(each for each in self._heap if each[1] in self._pending)
                self._changed.notify()

    def _serve(self) -> None:
        while (expire := self._next_due()) is not None:
            expire()

    def _next_due(self) -> Callable[[], None] | None:
        with self._changed:
            while self._pending:
                if (left := self._heap[0][0] - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                elif expire := self._pending.pop(heapq.heappop(self._heap)[1], None):
                    return expire
            self._has_thread = False
            return None
