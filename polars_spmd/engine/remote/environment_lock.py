"""Lets queries run on the workers together only if they need the same `DriverEnvironment`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.remote.environment import DriverEnvironment

_SECONDS_BETWEEN_CHECKS = 0.1


@dataclass(eq=False)
class _LockRequest:
    environment: DriverEnvironment
    thread: threading.Thread
    is_granted: bool = False


class EnvironmentLock:
    """A first-come, first-served lock that queries with equal environments hold together."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[_LockRequest] = []

    @property
    def has_waiting(self) -> bool:
        with self._changed:
            return not all(request.is_granted for request in self._queue)

    def is_held_by_this_thread(self) -> bool:
        """As it is in a sink's callback."""
        with self._changed:
            return any(request.thread is threading.current_thread() for request in self._queue)

    @contextmanager
    def hold(
        self, environment: DriverEnvironment, check: Callable[[], None], is_nested: bool
    ) -> Iterator[None]:
        """`check` may raise to end the wait. A running query waits for one that `is_nested`."""
        request = _LockRequest(environment, threading.current_thread())
        try:
            with self._changed:
                running = [each for each in self._queue if each.is_granted]
                if is_nested and any(each.environment != environment for each in running):
                    raise SPMDError(
                        "a sink's callback has started a query under another pl.Config, working "
                        "directory, time zone or umask than the query that called it. The workers "
                        "can have only one of each at a time: run it after that query has ended"
                    )
                self._queue.insert(0 if is_nested else len(self._queue), request)
                while any(each.environment != environment for each in self._ahead_of(request)):
                    check()
                    self._changed.wait(_SECONDS_BETWEEN_CHECKS)
                request.is_granted = True
            yield
        finally:
            with self._changed:
                if request in self._queue:
                    self._queue.remove(request)
                self._changed.notify_all()

    def _ahead_of(self, request: _LockRequest) -> list[_LockRequest]:
        return self._queue[: self._queue.index(request)]
