"""The settings of the driver's process that decide a query's result, and travel with it."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.engine.agreement.process_state import result_settings

# They say where the driver's queries go, and would send a worker's fragments there too.
_DRIVERS_OWN = ("POLARS_ENGINE_AFFINITY", "POLARS_QUERY_MONITORING")
_UMASK = re.compile(rb"^Umask:\s*([0-7]+)$", re.MULTILINE)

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
