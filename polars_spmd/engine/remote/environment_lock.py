"""Lets queries share the actors only with others that need the same state of their processes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.remote.environment import ProcessState

_SECONDS_BETWEEN_CHECKS = 0.1


@dataclass(eq=False)
class _Turn:
    state: ProcessState
    thread: threading.Thread
    has_begun: bool = False


class Turns:
    """Queries begin in the order of their arrival, as soon as all before them have their state."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turns: list[_Turn] = []

    @property
    def has_waiting(self) -> bool:
        with self._changed:
            return not all(turn.has_begun for turn in self._turns)

    def is_in_a_turn(self) -> bool:
        """Whether this thread is, as it is in a sink's callback."""
        with self._changed:
            return any(turn.thread is threading.current_thread() for turn in self._turns)

    @contextmanager
    def take(
        self, state: ProcessState, check: Callable[[], None], *, is_nested: bool
    ) -> Iterator[None]:
        """`check` may raise to end the wait. A running query waits for one that `is_nested`."""
        turn = _Turn(state, threading.current_thread())
        try:
            with self._changed:
                running = [each for each in self._turns if each.has_begun]
                if is_nested and any(each.state != state for each in running):
                    raise SPMDError(
                        "a sink's callback has started a query under another pl.Config, working "
                        "directory, time zone or umask than the query that called it. The actors "
                        "can have only one of each at a time: run it after that query has ended"
                    )
                self._turns.insert(0 if is_nested else len(self._turns), turn)
                while any(each.state != state for each in self._turns[: self._turns.index(turn)]):
                    check()
                    self._changed.wait(_SECONDS_BETWEEN_CHECKS)
                turn.has_begun = True
            yield
        finally:
            with self._changed:
                if turn in self._turns:
                    self._turns.remove(turn)
                self._changed.notify_all()
