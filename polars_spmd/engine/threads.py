"""The threads on which queries run, and what becomes of them when the interpreter exits."""

import os
import threading
import time
from collections.abc import Callable

from polars_spmd.collectives.at_exit import after_exit_handlers

# Seconds that stopped queries get to come out of Polars before the interpreter goes on.
_EXIT_GRACE = 10.0

_stops: dict[threading.Thread, Callable[[], None]] = {}


def start_query_thread(
    work: Callable[[], None], stop: Callable[[], None], name: str
) -> threading.Thread:
    """Run `work`. An exiting interpreter calls `stop`, and does not wait for the query's result."""

    def run() -> None:
        try:
            work()
        finally:
            del _stops[threading.current_thread()]

    thread = threading.Thread(target=run, name=name, daemon=True)
    _stops[thread] = stop
    try:
        thread.start()
    except RuntimeError:  # The system has no more threads.
        del _stops[thread]
        raise
    return thread


@after_exit_handlers
def stop_all() -> None:
    """Polars aborts the process if it calls into an interpreter that is being finalised."""
    deadline = time.monotonic() + _EXIT_GRACE
    # Again and again, because stopping a query admits one that was queued.
    while (running := _stops.copy()) and time.monotonic() < deadline:
        for stop in running.values():
            stop()
        for thread in filter(threading.Thread.is_alive, running):
            thread.join(max(0.0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_stops.clear)
