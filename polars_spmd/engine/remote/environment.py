"""The settings of the driver's process that decide a query's result, and travel with it."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.agreement.process_state import result_settings

# They say where the driver's queries go, and would send a worker's fragments there too.
_DRIVERS_OWN = ("POLARS_ENGINE_AFFINITY", "POLARS_QUERY_MONITORING")
_UMASK = re.compile(rb"^Umask:\s*([0-7]+)$", re.MULTILINE)
_SECONDS_BETWEEN_CHECKS = 0.1

_lock = threading.Lock()


@dataclass(frozen=True)
class DriverEnvironment:
    """Working directory, `pl.Config`, time zone and umask. A worker adopts them for a query."""

    directory: str
    # By the name of a `pl.Config` method, or of an environment variable.
    settings: dict[str, Any]
    time_zone: str | None
    umask: int | None

    @classmethod
    def current(cls) -> "DriverEnvironment":
        return cls(os.getcwd(), _settings(), _time_zone(), _umask())

    def adopt(self, given: Mapping[str, str]) -> bool:
        """Whether this host has the directory. `given` are the worker's own variables.

        Those count where the driver has none.
        """
        wanted = {name: given.get(name) if v is None else v for name, v in self.settings.items()}
        with _lock:
            if wanted != _settings():
                direct = {name: wanted.pop(name) for name in [*wanted] if name.startswith("set_")}
                pl.Config.load(json.dumps({"environment": wanted, "direct": direct}))
            if (zone := given.get("TZ", self.time_zone)) != _time_zone():
                _set_time_zone(zone)
            if self.umask is not None:
                os.umask(self.umask)
            try:
                os.chdir(self.directory)
            except OSError:
                return False
        return True


def _settings() -> dict[str, Any]:
    settings = {**pl.Config.state(), **result_settings()}
    return {name: v for name, v in settings.items() if not name.startswith(_DRIVERS_OWN)}


def _time_zone() -> str | None:
    """Polars ignores the local zone, but a UDF that calls `datetime.fromtimestamp` does not."""
    if "TZ" in os.environ:
        return os.environ["TZ"]
    with suppress(OSError):
        return os.readlink("/etc/localtime").partition("zoneinfo/")[2] or None
    return None


def _set_time_zone(zone: str | None) -> None:
    if zone is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = zone
    time.tzset()


def _umask() -> int | None:
    """`os.umask` reads it only by changing it, under the feet of other threads."""
    with suppress(OSError):
        if found := _UMASK.search(Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return None


@dataclass(eq=False)
class _LockRequest:
    environment: DriverEnvironment
    thread: threading.Thread
    is_granted: bool = False


class EnvironmentLock:
    """Lets queries run together only if their environments are equal. First come, first served."""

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
