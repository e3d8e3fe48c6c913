"""Starts the threads on which queries run, and stops them when the interpreter exits."""

import os
import sys
import threading
import time
from collections.abc import Callable

from polars_spmd.collectives.bootstrap import printing
from polars_spmd.collectives.bootstrap.uncaught import flush_output
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.tracebacks import OWN_PACKAGES, package_of
from polars_spmd.engine.host import ctrl_c

# Seconds that stopped queries get to come out of Polars before the interpreter goes on.
_EXIT_GRACE = 10.0
_EXIT_GRACE_AFTER_CTRL_C = 1.0
_POLL = 0.02

_stops: dict[threading.Thread, Callable[[], None]] = {}


def start_query_thread(
    work: Callable[[], None], stop: Callable[[], None], name: str
) -> threading.Thread:
    """Run `work`. An exiting interpreter calls `stop`, and does not wait for the query's result."""

    def run() -> None:
        ctrl_c.begin_query()
        try:
            work()
        finally:
            ctrl_c.end_query()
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
    is_interrupted = printing.is_interrupted()
    deadline = time.monotonic() + (_EXIT_GRACE_AFTER_CTRL_C if is_interrupted else _EXIT_GRACE)
    # Again and again, because stopping a query admits one that was queued.
    while (running := _stops.copy()) and time.monotonic() < deadline:
        for stop in running.values():
            stop()
        for thread in filter(threading.Thread.is_alive, running):
            thread.join(max(0.0, deadline - time.monotonic()))
    while (is_busy := bool(_stops) or _is_polars_in_python()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    if is_busy and is_interrupted:
        flush_output()
        os._exit(printing.INTERRUPTED)


def _is_polars_in_python() -> bool:
    """A failed query returns while Polars' other threads are still inside its UDFs."""
    for thread, frame in sys._current_frames().items():
        while frame.f_back is not None:
            frame = frame.f_back
        if thread != threading.get_ident() and package_of(frame) in OWN_PACKAGES:
            return True
    return False


os.register_at_fork(after_in_child=_stops.clear)
