"""Reports a background sink that has failed, if the program never looked at its outcome."""

import atexit
import contextlib
import functools
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec
import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.requests import answer_questions, ask_others
from polars_spmd.collectives.bootstrap.uncaught import call_when_uncaught, flush_output
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base.handles import QueryHandle, wait_for
from polars_spmd.engine.base.sinks import has_sinks
from polars_spmd.engine.host.call_site import place_in_the_program
from polars_spmd.engine.host.threads import stop_all

_TOPIC = "handled"
# Seconds that the other ranks get to take note of the failures that this one has handled.
_PATIENCE = 5.0


@dataclass
class _WatchedQuery:
    running: QueryHandle
    # Emptied once it is known to be a sink that has failed.
    frames: Sequence[pl.LazyFrame]
    query_id: str
    place: str

    def has_sinks(self) -> bool:
        """Asked as late as possible, since it can be slow."""
        return not (frames := self.frames) or any(map(has_sinks, frames))


class UnfetchedSinks:
    """Tracks one engine's background queries, to raise a sink's error that nobody has fetched."""

    def __init__(self) -> None:
        self._started: dict[Future[object], _WatchedQuery] = {}
        # The IDs of failed queries whose error this rank's program has seen, or another's.
        self._handled_here: set[str] = set()
        self._handled_elsewhere: set[str] = set()
        self._comm: Communicator | None = None

    def connect(self, comm: Communicator) -> None:
        """From now on, an error that one rank has seen counts as seen by all."""

        def take_note(query_ids: bytes) -> bytes:
            self._handled_elsewhere.update(msgspec.msgpack.decode(query_ids))
            return b""

        self._comm = comm
        answer_questions(comm, _TOPIC, take_note)

    def watch(
        self, running: QueryHandle, frames: Sequence[pl.LazyFrame], query_id: str = ""
    ) -> None:
        if not frames:
            return
        self._review_all()
        if self not in _open:
            _open.add(self)
            # Anew, so that it runs before the handlers that leave MPI or Ray and stop all queries.
            atexit.unregister(_wait_at_exit)
            atexit.register(_wait_at_exit)
            _watch_crashes()
        self._started[running.outcome] = _WatchedQuery(
            running, frames, query_id, place_in_the_program()
        )
        running.outcome.add_done_callback(self._review)

    def _review(self, outcome: Future[object]) -> None:
        """Keep a query that has ended only if it is a failed sink that is not handled yet."""
        if (started := self._started.get(outcome)) is None or not outcome.done():
            return
        if outcome.exception() is not None:
            if started.running.is_handled() or started.running.is_dismissed():
                self._handled_here.add(started.query_id)
            elif started.has_sinks():
                started.frames = ()  # They may hold many rows.
                return
        self._started.pop(outcome, None)

    def _review_all(self) -> None:
        for outcome in self._started.copy():
            self._review(outcome)

    def outlast(self, error: BaseException) -> bool:
        """Whether `error` is an exit with status 0, which must not cancel or hide a sink."""
        is_success = isinstance(error, SystemExit) and error.code in (0, None)
        return is_success and any(each.has_sinks() for each in self._started.copy().values())

    def wait(self) -> None:
        """Wait for the sinks, and tell the other ranks which failures were handled here."""
        for outcome, started in self._started.copy().items():
            if not outcome.done() and started.has_sinks():
                wait_for(outcome)
        self._review_all()
        if self._comm is not None and self._handled_here:
            handled = msgspec.msgpack.encode(self._handled_here)
            ask_others(self._comm, _TOPIC, handled, patience=_PATIENCE)

    def raise_failure(self) -> None:
        """Call it after `wait`, once all ranks have come that far."""
        self._review_all()
        started = self._started.copy()
        self.forget()
        for outcome, each in started.items():
            if each.query_id not in self._handled_elsewhere and each.has_sinks():
                error = outcome.exception() if outcome.done() else SPMDError("it has not ended")
                if error is not None:
                    error.add_note(
                        f"The sink that was started at {each.place} failed, "
                        "and the program never fetched or awaited it."
                    )
                    raise error

    def forget(self) -> None:
        self._started.clear()
        _open.discard(self)


_open: set[UnfetchedSinks] = set()
os.register_at_fork(after_in_child=_open.clear)


@functools.cache
def _watch_crashes() -> None:
    """A program that fails anyway ends at once, and keeps its status."""
    call_when_uncaught(lambda _: _open.clear())


def _wait_at_exit() -> None:
    for sinks in _open.copy():
        sinks.wait()


@after_exit_handlers  # At import, so that it runs once this rank has waited for the others to end.
def _fail_at_exit() -> None:
    stop_all()
    for sinks in _open.copy():
        try:
            sinks.raise_failure()
        except BaseException as error:
            with contextlib.suppress(Exception):
                sys.stderr.write("".join(traceback.format_exception(error)))
                logging.shutdown()
            flush_output()
            os._exit(1)  # An exit handler has no other way to set the status.
