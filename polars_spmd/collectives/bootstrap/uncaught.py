"""Notices an exception or a failing `sys.exit` that ends the program. Needs no MPI.

`polars-spmd run` catches both around the script, and calls `report`. Elsewhere this module has to
wrap `sys.exit` and `sys.excepthook`, or the other ranks would wait for ever.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from polars_spmd.collectives.bootstrap import host_claims, printing, rank_process

# Before any hook of this module, so that an error is printed before the job is ended for it.
printing.install()

_exit_callbacks: list[tuple[int, Callable[[BaseException], None]]] = []


class FailingExit(SystemExit):
    """A `SystemExit` that reports when it ends the program: exit handlers get no status."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # The interpreter reads the status once nothing has caught this and no Python frame is left.
        if name == "code" and sys._getframe().f_back is None and _is_failure(value):
            report(SystemExit(value))
        return value


def report(error: BaseException) -> None:
    """Tell the callbacks of `call_when_uncaught` that `error` ends the program."""
    for pid, callback in _exit_callbacks:
        if os.getpid() == pid:
            callback(error)


def _is_failure(status: object) -> bool:
    return status != 0 if isinstance(status, int) else status is not None


def _watch_sys_exit() -> None:
    plain_exit = sys.exit

    def watched_exit(status: str | int | None = None, /) -> NoReturn:
        if _is_failure(status) and threading.current_thread() is threading.main_thread():
            raise FailingExit(status)
        plain_exit(status)

    sys.exit = watched_exit


def call_when_uncaught(callback: Callable[[BaseException], None]) -> None:
    """Call `callback` when an exception or failing `sys.exit` ends this very process."""
    previous_hook, pid = sys.excepthook, os.getpid()
    _exit_callbacks.append((pid, callback))
    if hasattr(sys, rank_process.SUPERVISED):
        return
    if getattr(sys.exit, "__module__", None) != __name__:
        _watch_sys_exit()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            previous_hook(kind, error, trace)
        finally:  # A hook sets the exit status by raising `SystemExit`.
            if os.getpid() == pid and not printing.is_interactive():
                callback(error)

    sys.excepthook = hook


def end_job_on_crash_until(has_joined: Callable[[], bool]) -> None:
    """Turn a crash before this rank has joined the others into a death by signal.

    The others wait for it inside MPI, where no message reaches them. Every launcher ends a job
    whose rank dies by a signal, but MPICH's ignores a mere exit status at that stage.
    """
    if rank_process.is_supervised():
        return  # `polars-spmd run` sees to it, and keeps the exit status.

    def die() -> None:
        flush_output()
        time.sleep(host_claims.LINGER)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def on_uncaught(error: BaseException) -> None:
        # A status that the program chose is given up only where the job would hang: under MPICH.
        if not has_joined() and (
            not isinstance(error, SystemExit) or rank_process.launcher_socket()
        ):
            atexit.register(die)

    call_when_uncaught(on_uncaught)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
