"""Channel from a worker to the driver.

Workers cannot call the driver, so it long-polls for callbacks, warnings and the result.
"""

import queue
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import FallbackWarning, QueryCancelledError
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.messages import DriverReply, DriverRequest, WorkerOutcome
from polars_spmd.engine.remote.rank_function import RankFunction
from polars_spmd.engine.remote.rebuilding import dumps_for_driver
from polars_spmd.engine.spmd.query import Query
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger, Ordinals
from polars_spmd.streaming.sinks.transaction import CommitListener
from polars_spmd.streaming.storage.staging import Staging

# A UDF may give another for every row.
_MOST_WARNINGS = 100


class DriverChannel(CommitListener):
    """One query's channel, and its `CommitListener`. Any thread of the query may use it."""

    def __init__(self, backend: type[Backend]) -> None:
        self._backend = backend
        self.planner: threading.Thread | None = None
        self.query: Query[Any] | RankFunction | None = None
        self._events: queue.SimpleQueue[DriverRequest | WorkerOutcome] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[DriverReply] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._is_over = False
        self._has_output = False
        # For each, whether it is known to be this query's.
        self._warnings: dict[tuple[type[Warning], str], bool] = {}

    def call(self, subject: bytes | str, argument: object = None) -> Any:
        with self._one_at_a_time:
            reply = DriverReply(has_failed=True)
            if not self._is_over:
                self._events.put(DriverRequest(subject, wire.dumps(argument)))
                reply = self._replies.get()
        if reply.has_failed:  # The driver raises the error that it has met.
            raise QueryCancelledError("the driver has stopped the query")
        return reply.value

    def disconnect(self) -> None:
        """The driver has gone, so no call may wait for it."""
        self._is_over = True
        self._replies.put(DriverReply(has_failed=True))

    def note_warning(self, category: type[Warning], text: str, is_own: bool) -> bool:
        """Whether it is new."""
        is_full = len(self._warnings) >= _MOST_WARNINGS and category is not FallbackWarning
        if is_full or (category, text) in self._warnings:
            return False
        self._warnings[category, text] = is_own
        return True

    def pickled_or_empty(self, value: object) -> bytes:
        with suppress(Exception):
            return dumps_for_driver(self._backend.pickler(), value)
        return b""

    def finish(self, done: WorkerOutcome) -> None:
        self._is_over = True
        notices = [
            (text, self.pickled_or_empty(category))
            for (category, text), is_own in self._warnings.copy().items()
            if is_own and category is not FallbackWarning
        ]
        self._events.put(replace(done, warnings=notices))

    def next_event(self, reply: DriverReply | None) -> DriverRequest | WorkerOutcome:
        if reply is not None:
            self._replies.put(reply)
        event = self._events.get()
        # A thread that is still inside Polars may have called since.
        if isinstance(event, WorkerOutcome):
            self._replies.put(DriverReply(has_failed=True))
        return event

    def on_staging(self, staging: Staging) -> None:
        self._has_output = True
        # It may hold the user's credential provider.
        self.call("staging", self._backend.dumps(staging))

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


class DriversLedger(Ledger):
    """Stands on a worker for the job's ledger, which the driver keeps."""

    def __init__(self, channel: DriverChannel) -> None:
        self._channel = channel

    def count(
        self, names: Sequence[str], targets: str | None, secrets: Collection[bytes]
    ) -> Ordinals:
        ordinals: Ordinals = self._channel.call("count", (names, targets, secrets))
        return ordinals

    def log(self, level: int, text: str, rank: int, query: str | None) -> None:
        self._channel.call("log", (level, text, rank, query))


def forward_warnings(candidates: Callable[[], list[DriverChannel]]) -> None:
    """From now on the driver gives this process's warnings, under its own filters.

    `candidates` gives the channels of the queries for which this thread may be working.
    """
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *place: Any) -> None:
        channels = candidates()
        is_new = [
            channel.note_warning(category, str(message), len(channels) == 1) for channel in channels
        ]
        if len(channels) != 1:
            if any(is_new) or not channels:
                show(message, category, *place)
        elif category is FallbackWarning and any(is_new):
            # At once, since the query may take long, and a filter may want to stop it.
            channels[0].call("warning", str(message))

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("always", FallbackWarning)
    warnings.simplefilter("always", append=True)
