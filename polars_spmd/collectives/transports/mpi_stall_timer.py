"""Sends one MPI message at a set time without running any Python.

A long call that holds the interpreter lock silences every Python thread, exactly as a frozen
process does. A POSIX timer tells them apart: the C library runs its callback on a thread of its
own, which a stopped process cannot. The callback is `MPI_Start` itself, whose only argument is a
pointer to a prepared request, so no compiled code of ours is needed.
"""

import ctypes
import sys
import time
from collections.abc import Callable

from mpi4py import MPI

_SIGEV_THREAD = 2
# Seconds from a timer's expiry until its callback has surely returned.
_CALLBACK_TIME = 0.05


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("thread_attributes", ctypes.c_void_p),
        ("padding", ctypes.c_byte * 32),
    )


class _TimerSpec(ctypes.Structure):
    _fields_ = (("interval", ctypes.c_long * 2), ("remaining", ctypes.c_long * 2))


class MpiStallTimer:
    """Does nothing except on 64-bit Linux, whose structure layouts it relies on."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._request: MPI.Prequest | None = None
        # Kept until `close`: nothing says when the C library's thread is done with it.
        self._fired: list[MPI.Prequest] = []
        self._library: ctypes.CDLL | None = None
        if sys.platform == "linux" and ctypes.sizeof(ctypes.c_long) == 8:
            try:
                self._start = ctypes.cast(ctypes.CDLL(MPI.__file__).MPI_Start, ctypes.c_void_p)
                process = ctypes.CDLL(None)
                has_timers = hasattr(process, "timer_create")
                self._library = process if has_timers else ctypes.CDLL("librt.so.1")
            except (AttributeError, OSError):
                pass

    def restart(self, delay: float, prepare: Callable[[], MPI.Prequest]) -> None:
        """Start the request from `prepare` after `delay` seconds, unless called again first."""
        if self._library is None:
            return
        self._disarm(self._library)
        if self._request is None:
            request = prepare()
            event = _SigEvent(MPI._addressof(request), 0, _SIGEV_THREAD, self._start)
            clock, timer = time.CLOCK_MONOTONIC, ctypes.byref(self._timer)
            if self._library.timer_create(clock, ctypes.byref(event), timer) != 0:
                request.Free()
                return
            self._request = request
        spec = _TimerSpec((0, 0), (int(delay), int(delay % 1 * 1e9)))
        self._library.timer_settime(self._timer, 0, ctypes.byref(spec), None)

    def close(self) -> None:
        if self._library is None:
            return
        self._disarm(self._library)
        if self._request is not None:
            self._library.timer_delete(self._timer)
            self._request.Free()
            self._request = None
        if self._fired:
            time.sleep(_CALLBACK_TIME)
        while self._fired:
            self._fired.pop().Free()

    def _disarm(self, library: ctypes.CDLL) -> None:
        if self._request is None:
            return
        before = _TimerSpec()
        library.timer_settime(self._timer, 0, ctypes.byref(_TimerSpec()), ctypes.byref(before))
        if not any(before.remaining):
            library.timer_delete(self._timer)
            self._fired.append(self._request)
            self._request = None
