"""A running query's line to the driver, which cannot be called and so keeps asking."""

import queue
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polars_spmd.collectives import wire
from polars_spmd.collectives.errors import FallbackWarning, QueryCancelledError
from polars_spmd.engine.ray.messages import Call, Done, Reply


class Line:
    """Any thread of the query may use it. It is also the witness of the query's sinks."""

    def __init__(self) -> None:
        self.planner: threading.Thread | None = None
        self._events: queue.SimpleQueue[Call | Done] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._is_over = False
        self._has_output = False

    def call(self, subject: bytes | str, argument: object = None) -> Any:
        with self._one_at_a_time:
            reply = Reply(has_failed=True)
            if not self._is_over:
                self._events.put(Call(subject, wire.dumps(argument)))
                reply = self._replies.get()
        if reply.has_failed:  # The driver raises the error that it has met.
            raise QueryCancelledError("the driver has stopped the query")
        return reply.value

    def finish(self, done: Done) -> None:
        self._is_over = True
        self._events.put(done)

    def next_event(self, reply: Reply | None = None) -> Call | Done:
        if reply is not None:
            self._replies.put(reply)
        event = self._events.get()
        if isinstance(event, Done):  # A thread that is still inside Polars may have called since.
            self._replies.put(Reply(has_failed=True))
        return event

    def on_staging(self, staging: Path) -> None:
        self._has_output = True
        self.call("staging", staging)

    def on_lasting_output(self) -> None:
        self._has_output = True
        self.call("lasting output")

    def on_success(self) -> None:
        if self._has_output:
            self.call("success")


def forward_fallback_warnings(current_line: Callable[[], Line | None]) -> None:
    """From now on the driver gives them, under its own filters. It gives each only once."""
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *place: Any) -> None:
        line = current_line()
        if line is None or category is not FallbackWarning:
            show(message, category, *place)
        else:
            line.call("warning", str(message))

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("always", FallbackWarning)
