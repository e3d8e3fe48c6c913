"""Writes to a socket at set times without running any Python.

It does for TCP what `stall_timer.py` does for MPI. The timer's callback is `aio_write`, whose only
argument is a pointer to a prepared request, and which can be given the same request again.
"""

import contextlib
import ctypes
import os
import platform
import socket
import struct
import time
from collections import deque
from functools import cache

_SIGEV_NONE = 1
_SIGEV_THREAD = 2
# glibc's structures on 64-bit Linux, with padding for the fields that stay zero.
_SIGEVENT = struct.Struct("PiiP40x")  # Argument, signal, how to notify, function.
_AIOCB = struct.Struct("i12xPN12xi120x")  # Descriptor, buffer, length, how to notify.
_ITIMERSPEC = struct.Struct("4l")

# Seconds after a timer's deletion until a write that it started has surely ended.
_CALLBACK_TIME = 60.0
# Nothing says when the C library's threads are done with a request and its descriptor.
_retired: deque[tuple[float, socket.socket, object]] = deque()


class SocketStallTimer:
    """Does nothing except on 64-bit Linux with glibc."""

    def __init__(self, sock: socket.socket, data: bytes) -> None:
        self._socket = sock
        self._data = ctypes.create_string_buffer(data, len(data))
        self._request = ctypes.create_string_buffer(
            _AIOCB.pack(sock.fileno(), ctypes.addressof(self._data), len(data), _SIGEV_NONE)
        )
        self._due = float("inf")
        self._last_stall = -float("inf")
        self._timer = ctypes.c_void_p()
        self._library = library = _c_library()
        if library is not None:
            write = ctypes.cast(library.aio_write, ctypes.c_void_p).value
            event = _SIGEVENT.pack(ctypes.addressof(self._request), 0, _SIGEV_THREAD, write)
            if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) != 0:
                self._library = None

    def postpone(self, delay: float) -> None:
        """Write after `delay` seconds and each `delay` from then on, unless called again first."""
        if self._library is not None:
            due, self._due = self._due, time.monotonic() + delay
            period = int(delay), int(delay % 1 * 1e9)
            self._library.timer_settime(self._timer, 0, _ITIMERSPEC.pack(*period, *period), None)
            self._note_stall(due)
        with contextlib.suppress(IndexError):  # Several progress threads share the queue.
            while _retired[0][0] < time.monotonic():
                _retired.popleft()[1].close()

    def close(self) -> None:
        """Call this before closing the socket."""
        if self._library is None:
            return
        self._library.timer_delete(self._timer)
        self._library = None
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
def _c_library() -> ctypes.CDLL | None:
    if os.name != "posix" or platform.libc_ver()[0] != "glibc" or struct.calcsize("l") != 8:
        return None
    process = ctypes.CDLL(None)
    try:
        return process if hasattr(process, "timer_create") else ctypes.CDLL("librt.so.1")
    except OSError:
        return None
