"""Holds SIGTERM back while a commit runs or work is unsaved, and then delivers it as it was set."""

import faulthandler
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# Seconds. Below the time that `polars-spmd run` and Slurm leave between SIGTERM and SIGKILL.
DEADLINE = 8.0


class _Deferral:
    """`signal.signal` works only on the main thread; `faulthandler` sets a handler from any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commits = 0
        self._pipe: tuple[int, int] | None = None
        self._is_deferring = False
        self._is_pending = False
        self._callbacks: set[Callable[[], None]] = set()

    def begin(self, on_signal: Callable[[], None] | None = None) -> None:
        """`on_signal` is called on another thread once the signal has come, unless `end` was."""
        with self._lock:
            self._commits += 1
            self._callbacks.update(filter(None, [on_signal]))
            if self._is_deferring:
                return
            if self._pipe is None:
                self._pipe = os.pipe()
                for end in self._pipe:
                    os.set_blocking(end, False)
                threading.Thread(target=self._watch, name="spmd-sigterm", daemon=True).start()
            faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False)
            self._is_deferring = True

    def end(self, on_signal: Callable[[], None] | None = None) -> None:
        with self._lock:
            self._callbacks -= {on_signal}
            self._commits -= 1
            is_due = not self._commits and self._stop_deferring()
        if is_due:
            os.kill(os.getpid(), signal.SIGTERM)

    def _stop_deferring(self) -> bool:
        """Whether a signal has come."""
        if self._is_deferring:
            faulthandler.unregister(signal.SIGTERM)
        self._read_signals()
        was_pending, self._is_deferring, self._is_pending = self._is_pending, False, False
        return was_pending

    def _read_signals(self) -> None:
        assert self._pipe is not None
        with suppress(BlockingIOError):
            while os.read(self._pipe[0], 1 << 16):
                self._is_pending = self._is_deferring

    def _watch(self) -> None:
        assert self._pipe is not None
        poll = select.poll()
        poll.register(self._pipe[0], select.POLLIN)
        while True:
            poll.poll()
            with self._lock:
                self._read_signals()
            deadline = time.monotonic() + DEADLINE
            while self._is_pending and time.monotonic() < deadline:
                with self._lock:
                    callbacks, self._callbacks = self._callbacks, set()
                for callback in callbacks:  # The deadline holds even if one of them hangs.
                    threading.Thread(target=callback, name="spmd-sigterm", daemon=True).start()
                time.sleep(0.05)
            with self._lock:
                is_due = self._is_pending and self._stop_deferring()
            if is_due:
                os.kill(os.getpid(), signal.SIGTERM)

    def forget_in_child(self) -> None:
        if self._is_deferring:
            faulthandler.unregister(signal.SIGTERM)
        vars(self).update(vars(_Deferral()))


_deferral = _Deferral()
defer_sigterm = _deferral.begin
allow_sigterm = _deferral.end
os.register_at_fork(after_in_child=_deferral.forget_in_child)
