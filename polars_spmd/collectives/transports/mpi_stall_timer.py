"""Sends one MPI message if Python stalls: a POSIX timer calls `MPI_Start` on a request."""

import contextlib
import ctypes
import time
from collections.abc import Callable

from mpi4py import MPI

from polars_spmd.collectives.transports.posix_timer import PosixTimer

# Seconds from a timer's expiry until its callback has surely returned.
_CALLBACK_TIME = 0.05

_MPI_START = None
with contextlib.suppress(AttributeError, OSError):
    _MPI_START = ctypes.CDLL(MPI.__file__).MPI_Start


class MpiStallTimer:
    """Starts a persistent request unless it is restarted in time. Needs 64-bit Linux."""

    def __init__(self) -> None:
        self._timer: PosixTimer | None = None
        # Kept until `close`: nothing says when the C library's thread is done with one.
        self._requests: list[MPI.Prequest] = []

    def restart(self, delay: float, prepare: Callable[[], MPI.Prequest]) -> None:
        """Start the request from `prepare` after `delay` seconds, unless called again first."""
        if self._timer is None or _has_fired(self._timer):
            if self._timer is not None:
                self._timer.delete()
            self._requests.append(prepare())
            self._timer = PosixTimer(_MPI_START, MPI._addressof(self._requests[-1]))
        self._timer.set(delay)

    def close(self) -> None:
        if (timer := self._timer) is not None:
            if _has_fired(timer) or len(self._requests) > 1:
                time.sleep(_CALLBACK_TIME)
            timer.delete()
        while self._requests:
            self._requests.pop().Free()


def _has_fired(timer: PosixTimer) -> bool:
    """Stops it too."""
    return timer.exists and not timer.set(0)
