"""POSIX timers, which call a C function without running any Python.

A long call that holds the interpreter lock silences every Python thread, exactly as a frozen
process does. A timer tells them apart: the C library runs its callback on a thread of its own,
which a stopped process cannot. Any function whose only argument is a pointer can be the callback,
so no compiled code of ours is needed.
"""

import contextlib
import ctypes
import platform
import socket
import struct
import sys
import time
from collections import deque
from functools import cache
from typing import Any

_SIGEV_THREAD = 2
# The structures of 64-bit Linux, with padding for the fields that stay zero.
_SIGEVENT = struct.Struct("PiiP40x")  # Argument, signal, how to notify, function.
_ITIMERSPEC = struct.Struct("4l")  # The period and the time left, in seconds and nanoseconds.

_SIGEV_NONE = 1
# glibc's structure on 64-bit Linux: descriptor, buffer, length, how to notify, and zeros.
_AIOCB = struct.Struct("i12xPN12xi120x")

# Seconds after a timer's deletion until a write that it started has surely ended.
_CALLBACK_TIME = 60.0
# Nothing says when the C library's threads are done with a request and its descriptor.
_retired: deque[tuple[float, socket.socket, object]] = deque()


class PosixTimer:
    """Calls the ctypes `function` with `address`. It does nothing where it cannot be created."""

    def __init__(self, function: Any, address: int) -> None:
        self._id = ctypes.c_void_p()
        self._library = library = _c_library() if function else None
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
def _c_library() -> ctypes.CDLL | None:
    """The one that has the timers; `None` except on 64-bit Linux."""
    if sys.platform == "linux" and struct.calcsize("l") == 8:
        with contextlib.suppress(OSError):
            process = ctypes.CDLL(None)
            return process if hasattr(process, "timer_create") else ctypes.CDLL("librt.so.1")
    return None


class SocketStallTimer:
    """Has a timer `aio_write` its `data` while Python stalls. Needs 64-bit Linux with glibc."""

    def __init__(self, sock: socket.socket, data: bytes) -> None:
        self._socket = sock
        self._data = ctypes.create_string_buffer(data, len(data))
        self._request = ctypes.create_string_buffer(
            _AIOCB.pack(sock.fileno(), ctypes.addressof(self._data), len(data), _SIGEV_NONE)
        )
        self._due = float("inf")
        self._last_stall = -float("inf")
        self._timer = PosixTimer(_aio_write(), ctypes.addressof(self._request))

    def postpone(self, delay: float) -> None:
        """Write after `delay` seconds and each `delay` from then on, unless called again first."""
        due, self._due = self._due, time.monotonic() + delay
        self._timer.set(delay, repeats=True)
        self._note_stall(due)
        with contextlib.suppress(IndexError):  # Several progress threads share the queue.
            while _retired[0][0] < time.monotonic():
                _retired.popleft()[1].close()

    def close(self) -> None:
        """Call this before closing the socket."""
        if not self._timer.exists:
            return
        self._timer.delete()
        self._note_stall(self._due)
        if time.monotonic() < self._last_stall + _CALLBACK_TIME:
            # A late write must not find the descriptor's number given to another file.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            kept = socket.socket(fileno=self._socket.detach())
            _retired.append((time.monotonic() + _CALLBACK_TIME, kept, self))

    def _note_stall(self, due: float) -> None:
        if (now := time.monotonic()) >= due:
            self._last_stall = now


@cache
def _aio_write() -> object:
    return getattr(_c_library(), "aio_write", None) if platform.libc_ver()[0] == "glibc" else None
