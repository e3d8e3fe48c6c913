"""Runs clean-up after all of the program's exit handlers, which may still use the ranks."""

import atexit
import threading
from collections.abc import Callable
from contextlib import ExitStack

_callbacks = ExitStack()
_last_callbacks = _callbacks.enter_context(ExitStack())


def after_exit_handlers(callback: Callable[[], None]) -> Callable[[], None]:
    """Like `atexit.register`: the callback that was added last runs first."""
    _callbacks.callback(callback)
    return callback


def after_the_job(callback: Callable[[], None]) -> None:
    """Later still: once the other ranks have ended too."""
    _last_callbacks.callback(callback)


class _Last:
    """`atexit` lets go of its handlers once it has called all, while threads can still run."""

    def __init__(self) -> None:
        # A handler is not called if another handler has registered it.
        self._is_due = not threading.main_thread().is_alive()

    def __call__(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        if self._is_due:
            _callbacks.close()


atexit.register(_Last())
