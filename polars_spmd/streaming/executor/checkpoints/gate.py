"""Ends a query's writes to its job's folder, since a failed query's threads outlast its error."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from polars_spmd.streaming.storage.termination import DEADLINE


class WriteGate:
    """Once it is closed, the job may be resumed or removed, and no file may turn up any more."""

    def __init__(self) -> None:
        # Each writes the work that a step has finished and not yet saved.
        self.flushes: set[Callable[[], None]] = set()
        self._changed = threading.Condition()
        self._writing = 0
        self._is_closed = False

    def let_through(self, write: Callable[[], bool]) -> bool:
        """Returns whether it has written."""
        with self._changed:
            if self._is_closed:
                return False
            self._writing += 1
        try:
            return write()
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Save what is finished. A stalled disk holds the query's error up only for a while."""
        deadline = time.monotonic() + DEADLINE
        try:
            for flush in self.flushes.copy():
                thread = threading.Thread(target=flush, name="spmd-checkpoint", daemon=True)
                with suppress(RuntimeError):  # The system has no more threads.
                    thread.start()
                    thread.join(deadline - time.monotonic())
        finally:
            with self._changed:
                self._is_closed = True
        with self._changed:
            self._changed.wait_for(lambda: not self._writing, deadline - time.monotonic())
