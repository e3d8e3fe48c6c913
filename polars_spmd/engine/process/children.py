"""Starts processes that end with their parent. It imports no Polars."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from polars_spmd.common.forks import close_in_forks
from polars_spmd.engine.process import main

# Seconds that a process gets to end by itself, and to remove its files.
GRACE = 4.0
# Each is read once, when Polars or a numerical library starts its threads.
THREAD_VARIABLES = (
    *("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
)

# A process of its own, since a UDF may hold the interpreter lock for good.
_WATCHDOG = f"""
import os, time
os.read(0, 1)
for _ in range({int(GRACE / 0.05)}):
    try:
        os.kill(os.getpgrp(), 0)
    except OSError:
        break
    time.sleep(0.05)
os.killpg(0, 9)
"""


class ChildProcess:
    """A new interpreter or other program, in a process group of its own, which Ctrl-C spares."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=descriptors,
            process_group=0,
        )
        self._lifeline, theirs = socket.socketpair()
        close_in_forks(self._lifeline)
        self._watchdog: subprocess.Popen[bytes] | None = None
        try:
            with theirs:
                self._watchdog = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _WATCHDOG],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=self._process.pid,
                )
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise

    def wait(self, seconds: float | None) -> int | None:
        """Its status, which is negative for a signal; `None` if it still runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """With the processes that it has started."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:  # Until it is waited for, no other group can get this ID.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            watchdog.wait()
            self._lifeline.close()


def command(role: str) -> list[str]:
    return [sys.executable, "-P", *["-O"] * sys.flags.optimize, main.__file__, role]


def with_settings(environment: Mapping[str, str], **settings: Any) -> dict[str, str]:
    return {**environment, main.SETTINGS: json.dumps(settings)}


def with_threads(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    """What the user has set stays. Other libraries follow `OMP_NUM_THREADS` if that is set."""
    others = environment.get("OMP_NUM_THREADS", "")
    defaults = dict.fromkeys(THREAD_VARIABLES, others if others.isdecimal() else str(threads))
    return {**defaults, "POLARS_MAX_THREADS": str(threads), **environment}
