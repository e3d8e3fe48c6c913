"""A running query's line to the driver, which cannot be called and so keeps asking."""

import queue
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import FallbackWarning, QueryCancelledError
from polars_spmd.engine.ray.backend import import_ray
from polars_spmd.engine.remote.messages import Call, Done, Notice, Reply
from polars_spmd.streaming.storage.staging import Staging

# A UDF may give another for every row.
_MOST_WARNINGS = 100


class Line:
    """Any thread of the query may use it. It is also the query's `CommitListener`."""

    def __init__(self) -> None:
        self.planner: threading.Thread | None = None
        self._events: queue.SimpleQueue[Call | Done] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._is_over = False
        self._has_output = False
        # For each, whether it is known to be this query's.
        self._warnings: dict[tuple[type[Warning], str], bool] = {}

    def call(self, subject: bytes | str, argument: object = None) -> Any:
        with self._one_at_a_time:
            reply = Reply(has_failed=True)
            if not self._is_over:
                self._events.put(Call(subject, wire.dumps(argument)))
                reply = self._replies.get()
        if reply.has_failed:  # The driver raises the error that it has met.
            raise QueryCancelledError("the driver has stopped the query")
        return reply.value

    def note_warning(self, category: type[Warning], text: str, is_own: bool) -> bool:
        """Whether it is new."""
        is_full = len(self._warnings) >= _MOST_WARNINGS and category is not FallbackWarning
        if is_full or (category, text) in self._warnings:
            return False
        self._warnings[category, text] = is_own
        return True

    def finish(self, done: Done) -> None:
        self._is_over = True
        notices = [
            Notice.of(category, text)
            for (category, text), is_own in self._warnings.copy().items()
            if is_own and category is not FallbackWarning
        ]
        self._events.put(replace(done, warnings=notices))

    def next_event(self, reply: Reply | None = None) -> Call | Done:
        if reply is not None:
            self._replies.put(reply)
        event = self._events.get()
        if isinstance(event, Done):  # A thread that is still inside Polars may have called since.
            self._replies.put(Reply(has_failed=True))
        return event

    def on_staging(self, staging: Staging) -> None:
        self._has_output = True
        # It may hold the user's credential provider.
        self.call("staging", import_ray().cloudpickle.dumps(staging))

    def on_commit(self) -> None:
        self.call("commit")

    def on_abort(self) -> None:
        self.call("abort")

    def on_lasting_output(self) -> None:
        self._has_output = True
        self.call("lasting output")

    def on_success(self) -> None:
        if self._has_output:
            self.call("success")


def forward_warnings(suspects: Callable[[], list[Line]]) -> None:
    """From now on the driver gives them, under its own filters.

    `suspects` gives the lines of the queries for which this thread may be working.
    """
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *place: Any) -> None:
        lines = suspects()
        is_new = [line.note_warning(category, str(message), len(lines) == 1) for line in lines]
        if len(lines) != 1:
            if any(is_new) or not lines:
                show(message, category, *place)
        elif category is FallbackWarning and any(is_new):
            # At once, since the query may take long, and a filter may want to stop it.
            lines[0].call("warning", str(message))

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("always", FallbackWarning)
    warnings.simplefilter("always", append=True)
