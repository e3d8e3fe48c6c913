"""The threads that plan a rank's background queries."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from polars_spmd.streaming.runtime.time_slicing import CpuShare

_THREADS = 4


class Planners:
    """Queries of the lowest priority give way to others, which have threads of their own."""

    def __init__(self) -> None:
        self._lowest = ThreadPoolExecutor(_THREADS, "query planner")
        self._others = ThreadPoolExecutor(_THREADS, "query planner")

    def submit(self, cpu: CpuShare, plan: Callable[[], None]) -> None:
        def after_others() -> None:
            cpu.pause()
            plan()

        try:
            if cpu.is_lowest:
                self._lowest.submit(after_others)
            else:
                self._others.submit(plan)
        except RuntimeError:  # The pool shuts down when the main thread ends; others may go on.
            plan()

    def close(self) -> None:
        for pool in (self._lowest, self._others):
            pool.shutdown(wait=False)
