"""Decides which of the queued queries start."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class AdmissionQueue(Generic[K]):
    """Admits by priority, and within one in the order of arrival. It has no lock of its own.

    Only queries of the same or a higher priority count against `slots`, so none waits for a lower
    one, unless `total` run already.
    """

    def __init__(self, slots: int, total: float = math.inf) -> None:
        self._slots, self._total = slots, total
        self._priorities: dict[K, int] = {}
        self._queued: dict[int, dict[K, None]] = {}
        self._running = Counter[int]()

    @property
    def has_queued(self) -> bool:
        return bool(self._queued)

    def add(self, key: K, priority: int) -> None:
        self._priorities[key] = priority
        self._queued.setdefault(priority, {})[key] = None

    def remove(self, key: K) -> None:
        """Whether it is queued, running or unknown."""
        if (priority := self._priorities.pop(key, None)) is None:
            return
        if key in self._queued.get(priority, ()):
            self._dequeue(key, priority)
        else:
            self._running -= Counter([priority])

    def admit(self) -> K | None:
        """The next that may start, which counts as running from now on."""
        if not self._queued or self._running.total() >= self._total:
            return None
        priority = max(self._queued)
        if sum(count for at, count in self._running.items() if at >= priority) >= self._slots:
            return None
        key = next(iter(self._queued[priority]))
        self._dequeue(key, priority)
        self._running[priority] += 1
        return key

    def clear(self) -> None:
        for each in (self._priorities, self._queued, self._running):
            each.clear()

    def _dequeue(self, key: K, priority: int) -> None:
        del self._queued[priority][key]
        if not self._queued[priority]:
            del self._queued[priority]
