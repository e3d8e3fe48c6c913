"""Writes to a socket while Python stalls: a POSIX timer calls `aio_write` on a request."""

import contextlib
import ctypes
import platform
import socket
import struct
import time
from collections import deque
from functools import cache

from polars_spmd.collectives.transports.posix_timer import PosixTimer, c_library

_SIGEV_NONE = 1
# glibc's structure on 64-bit Linux: descriptor, buffer, length, how to notify, and zeros.
_AIOCB = struct.Struct("i12xPN12xi120x")

# Seconds after a timer's deletion until a write that it started has surely ended.
_CALLBACK_TIME = 60.0
# Nothing says when the C library's threads are done with a request and its descriptor.
_retired: deque[tuple[float, socket.socket, object]] = deque()


class SocketStallTimer:
    """Writes `data` again and again unless it is postponed. Needs 64-bit Linux with glibc."""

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
    return getattr(c_library(), "aio_write", None) if platform.libc_ver()[0] == "glibc" else None
