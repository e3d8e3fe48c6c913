"""Notices an exception or a failing exit status that ends the program. Needs no MPI.

`polars-spmd run` catches both around the script, and calls `report`. Python tells exit handlers
neither, so elsewhere this module wraps `sys.excepthook` and `SystemExit.code`. Otherwise the other
ranks would wait for ever, and a failed job would remove its checkpoints.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import NoReturn

from polars_spmd.collectives.bootstrap import host_claims, printing, rank_process

# Before any hook of this module, so that an error is printed before the job is ended for it.
printing.install()

_exit_callbacks: list[tuple[int, Callable[[BaseException], None]]] = []
_reported: BaseException | None = None


def report(error: BaseException) -> None:
    """Tell the callbacks of `call_when_uncaught`, once, that `error` ends the program."""
    global _reported
    if error is _reported:
        return
    _reported = error
    for pid, callback in _exit_callbacks:
        if os.getpid() == pid:
            callback(error)


def call_when_uncaught(callback: Callable[[BaseException], None]) -> None:
    """Call `callback` when an exception or a failing exit status ends this very process."""
    _exit_callbacks.append((os.getpid(), callback))
    if hasattr(sys, rank_process.SUPERVISED):
        return
    _watch_exit_status()
    _watch_exceptions()


def _watch_exceptions() -> None:
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            previous_hook(kind, error, trace)
        finally:  # A hook sets the exit status by raising `SystemExit`.
            _report_unless_interactive(error)

    sys.excepthook = hook
    program = sys._current_frames().get(threading.main_thread().ident or 0)
    while program is not None and program.f_back is not None:
        program = program.f_back
    atexit.register(_report_last_exception, program)


def _report_unless_interactive(error: BaseException) -> None:
    if not printing.is_interactive():
        report(error)


def _report_last_exception(program: FrameType | None) -> None:
    """For a program that has replaced `sys.excepthook` since. `program` is its outermost frame."""
    trace = getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame is program and sys.last_value is not None:
        _report_unless_interactive(sys.last_value)


@functools.cache
def _watch_exit_status() -> None:
    """The interpreter reads `code` once nothing has caught the exit and no Python frame is left."""
    attributes = gc.get_referents(vars(SystemExit))[0]  # The class itself is read-only.
    code, own_frame = attributes["code"], sys._getframe

    def read_code(error: SystemExit) -> object:
        status = code.__get__(error)
        if own_frame().f_back is None and _is_failure(status) and _is_main_thread():
            report(SystemExit(status))
        return status

    attributes["code"] = property(read_code, code.__set__, code.__delete__, code.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _wrap_sys_exit()


def _wrap_sys_exit() -> None:
    """Python 3.11 makes no exception object for `sys.exit` until something catches it."""
    plain_exit = sys.exit

    def watched_exit(status: str | int | None = None, /) -> NoReturn:
        try:
            plain_exit(status)
        except SystemExit:
            raise

    # Also where `from sys import exit` has put it. `vars` would load a lazy module.
    for module in sys.modules.copy().values():
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            for name in [*names] if names.get("__name__") == "__main__" else ["exit"]:
                if names.get(name) is plain_exit:
                    names[name] = watched_exit


def _is_failure(status: object) -> bool:
    return status != 0 if isinstance(status, int) else status is not None


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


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
