"""The threads that plan a rank's background queries."""

import itertools
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_THREADS = 4


class Planners:
    """Takes queries by priority, and within one in the order of their calls."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "query planner")
        self._waiting: queue.PriorityQueue[tuple[int, int, Callable[[], None]]]
        self._waiting = queue.PriorityQueue()
        self._numbers = itertools.count()

    def submit(self, priority: int, plan: Callable[[], None]) -> None:
        self._waiting.put((-priority, next(self._numbers), plan))
        try:
            self._pool.submit(_plan_next, self._waiting)
        except RuntimeError:  # The pool shuts down when the main thread ends; others may go on.
            _plan_next(self._waiting)

    def close(self) -> None:
        self._pool.shutdown(wait=False)


def _plan_next(waiting: queue.PriorityQueue[tuple[int, int, Callable[[], None]]]) -> None:
    waiting.get_nowait()[-1]()
