"""Notices an exception or a failing `sys.exit` that ends the program. Needs no MPI."""

import atexit
import contextlib
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from polars_spmd.collectives.bootstrap import host_claims, printing

# Before any hook of this module, so that an error is printed before the job is ended for it.
printing.install()

_exit_callbacks: list[tuple[int, Callable[[BaseException], None]]] = []


class FailingExit(SystemExit):
    """Tells when it ends the program, since exit handlers are not given the exit status."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # The interpreter reads the status once nothing has caught this and no Python frame is left.
        if name == "code" and sys._getframe().f_back is None and _is_failure(value):
            for pid, callback in _exit_callbacks:
                if os.getpid() == pid:
                    callback(SystemExit(value))
        return value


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
    if not _exit_callbacks:
        _watch_sys_exit()
    _exit_callbacks.append((pid, callback))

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
    if os.environ.get("_POLARS_SPMD_SUPERVISED") == str(os.getpid()):
        return  # `polars-spmd run` sees to it, and keeps the exit status.

    def die() -> None:
        flush_output()
        time.sleep(host_claims.LINGER)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def on_uncaught(error: BaseException) -> None:
        # A status that the program chose is given up only where the job would hang otherwise.
        if not has_joined() and (not isinstance(error, SystemExit) or _is_an_mpich_rank()):
            atexit.register(die)

    call_when_uncaught(on_uncaught)


def _is_an_mpich_rank() -> bool:
    """A rank's subprocess inherits the variable, but not the launcher's socket that it names."""
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
