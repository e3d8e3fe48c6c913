"""The threads that plan a rank's background queries."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_THREADS = 4


class Planners:
    """A query never queues here behind those of the lowest priority, unless it is one of them."""

    def __init__(self) -> None:
        self._lowest = ThreadPoolExecutor(_THREADS, "query planner")
        self._others = ThreadPoolExecutor(_THREADS, "query planner")

    def submit(self, plan: Callable[[], None], *, is_lowest: bool) -> None:
        try:
            (self._lowest if is_lowest else self._others).submit(plan)
        except RuntimeError:  # The pool shuts down when the main thread ends; others may go on.
            plan()

    def close(self) -> None:
        for pool in (self._lowest, self._others):
            pool.shutdown(wait=False)
