"""Lets a fork of an MPI rank exit.

mpi4py finalises MPI at exit, also in a fork, where that waits for ever or speaks to the launcher in
the rank's name. Nothing turns it off once MPI runs, so the fork leaves just before. Python tells no
exit handler the status, so that is taken from the exception that ends the outermost frame.
"""

import atexit
import contextlib
import dis
import gc
import io
import os
import sys
from types import FrameType
from typing import Any

from polars_spmd.collectives.bootstrap.uncaught import flush_output
from polars_spmd.common.at_exit import after_exit_handlers

_RETURNS = {dis.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
# Their forks end with `os._exit` or `exec`, and are spared the cost of a trace function.
_END_THEIR_FORKS = ("multiprocessing", "subprocess")


def exit_without_mpi() -> None:
    """Call it in the child of a fork."""
    atexit.unregister(_AnyRustClosure())
    if "mpi4py.MPI" not in sys.modules:
        return
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _END_THEIR_FORKS:
            return
    _ending.error = None
    frame.f_trace, frame.f_trace_lines = _ending.trace, False
    sys.settrace(sys.gettrace() or (lambda *_: None))
    _ending.is_a_fork = True


class _AnyRustClosure:
    """Equals Polars' exit handler, which on 1.44 waits for a thread that a fork does not have."""

    def __call__(self) -> None: ...

    def __eq__(self, other: object) -> bool:
        return getattr(other, "__name__", None) == "pyo3-closure"


class _Ending:
    def __init__(self) -> None:
        self.is_a_fork = False
        self.error: BaseException | None = None

    def trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self.error = argument[1]
        elif event == "return" and frame.f_code.co_code[frame.f_lasti] in _RETURNS:
            self.error = None
        return self.trace

    def leave(self) -> None:
        if not self.is_a_fork:
            return
        flush_output()
        for each in gc.get_objects():  # The interpreter would have closed them.
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(Exception):
                    each.flush()
        os._exit(self._status() & 0xFF)

    def _status(self) -> int:
        if not isinstance(self.error, SystemExit):
            return int(self.error is not None)
        code = self.error.code
        return code if isinstance(code, int) else int(code is not None)


_ending = _Ending()
after_exit_handlers(_ending.leave)
