"""On the driver: decides which queries the workers are given, and under which scope."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polars_spmd.common.admission import AdmissionQueue
from polars_spmd.engine.remote.messages import MOST_SLOTS, SLOTS

# Above every priority of the user's.
AT_ONCE = 1 << 64


class Slots:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue = AdmissionQueue[threading.Event](SLOTS, MOST_SLOTS)
        self._taken: dict[threading.Event, int] = {}
        # The same few numbers over and over, since a rank counts the uses of each for good.
        self._free = list(reversed(range(MOST_SLOTS)))

    @property
    def has_queued(self) -> bool:
        return self._queue.has_queued

    @contextmanager
    def hold(
        self, priority: int, wake: threading.Event, check: Callable[[], None]
    ) -> Iterator[int]:
        """Wait for a slot. To end the wait, make `check` raise and then set `wake`."""
        wake.clear()
        try:
            with self._lock:
                self._queue.add(wake, priority)
                self._admit()
            check()
            wake.wait()
            check()
            yield self._taken[wake]
        finally:
            with self._lock:
                self._queue.remove(wake)
                if wake in self._taken:
                    self._free.append(self._taken.pop(wake))
                self._admit()

    def _admit(self) -> None:
        while (wake := self._queue.admit()) is not None:
            self._taken[wake] = self._free.pop()
            wake.set()
