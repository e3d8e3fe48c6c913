"""A POSIX timer that calls a C function without running any Python.

A long call that holds the interpreter lock silences every Python thread, exactly as a frozen
process does. A timer tells them apart: the C library runs its callback on a thread of its own,
which a stopped process cannot. Any function whose only argument is a pointer can be the callback,
so no compiled code of ours is needed.
"""

import contextlib
import ctypes
import struct
import sys
import time
from functools import cache
from typing import Any

_SIGEV_THREAD = 2
# The structures of 64-bit Linux, with padding for the fields that stay zero.
_SIGEVENT = struct.Struct("PiiP40x")  # Argument, signal, how to notify, function.
_ITIMERSPEC = struct.Struct("4l")  # The period and the time left, in seconds and nanoseconds.


class PosixTimer:
    """Calls the ctypes `function` with `address`. It does nothing where it cannot be created."""

    def __init__(self, function: Any, address: int) -> None:
        self._id = ctypes.c_void_p()
        self._library = library = c_library() if function else None
        if library is not None:
            callback = ctypes.cast(function, ctypes.c_void_p).value
            event = _SIGEVENT.pack(address, 0, _SIGEV_THREAD, callback)
            if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)) != 0:
                self._library = None

    @property
    def exists(self) -> bool:
        return self._library is not None

    def set(self, delay: float, *, repeats: bool = False) -> bool:
        """Expire after `delay` seconds, or never if that is 0. True if it was still running."""
        before = ctypes.create_string_buffer(_ITIMERSPEC.size)
        if self._library is not None:
            left = int(delay), int(delay % 1 * 1e9)
            times = _ITIMERSPEC.pack(*(left if repeats else (0, 0)), *left)
            self._library.timer_settime(self._id, 0, times, before)
        return any(_ITIMERSPEC.unpack(before)[2:])

    def delete(self) -> None:
        """A callback that has begun may still be running afterwards."""
        if self._library is not None:
            self._library.timer_delete(self._id)
            self._library = None


@cache
def c_library() -> ctypes.CDLL | None:
    """The one that has the timers; `None` except on 64-bit Linux."""
    if sys.platform == "linux" and struct.calcsize("l") == 8:
        with contextlib.suppress(OSError):
            process = ctypes.CDLL(None)
            return process if hasattr(process, "timer_create") else ctypes.CDLL("librt.so.1")
    return None
