"""Waits that Ctrl-C can end.

Polars installs a SIGINT handler under which the system resumes a wait without a timeout, so
Python would raise KeyboardInterrupt only after the wait is over.
"""

from collections.abc import Callable

# Bounds the delay only if the signal is delivered to a thread other than the main one.
SLICE = 1.0


def wait_interruptibly(wait: Callable[[float], object]) -> None:
    """Call `wait(seconds)`, such as an event's, until it returns a true value."""
    while not wait(SLICE):
        pass
