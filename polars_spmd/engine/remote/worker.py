"""The actor behind each rank of a `RayEngine`."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.api.scopes import collective_id_scope
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.protocol.failure import capture
from polars_spmd.common.errors import RankLostError, RemoteError
from polars_spmd.engine.host import cores
from polars_spmd.engine.ray.backend import import_ray
from polars_spmd.engine.remote import membership
from polars_spmd.engine.remote.driver_channel import Line, forward_warnings
from polars_spmd.engine.remote.messages import SLOW_SECONDS, Call, Done, Order, Reply, Ticket
from polars_spmd.engine.remote.requests import (
    QUESTIONS,
    Kept,
    RankEngine,
    recover_stagings,
    request_for,
    unpacked,
)
from polars_spmd.engine.spmd.query import Query
from polars_spmd.streaming.dsl.spread_table import SourceFiles
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.sinks.listener import reporting_to
from polars_spmd.streaming.storage.recovery import RecoveryOutcome


class Host(NamedTuple):
    name: str
    node: str
    cores: float
    versions: str


class Rank:
    """Ray calls its methods on many threads, and in any order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection = ""
        self._engine: RankEngine | None = None
        self._lines: dict[int, Line] = {}
        self._queries: dict[int, Query[Any]] = {}
        # For each lane, the latest query that was cancelled, perhaps before it arrived.
        self._cancelled: dict[int, int] = {}
        # This rank's rows of the results of `execute`. They outlive a communicator.
        self._tables: dict[str, pl.DataFrame] = {}
        self._origins: dict[str, SourceFiles] = {}
        forward_warnings(self._current_lines)

    def host(self) -> Host:
        node = import_ray().get_runtime_context().get_node_id()
        return Host(socket.gethostname(), node, cores.usable_cores(), launch._versions())

    def start(self, connection: str, threads: int, directory: str, options: dict[str, Any]) -> None:
        """Make the engine, on a communicator that the driver has connected."""
        cores.use_threads(threads)
        with suppress(OSError):
            os.chdir(directory)
        comm = membership.communicator(connection)
        engine = RankEngine(comm, **options, progress=False)  # The driver shows it.
        with self._lock:
            earlier, self._engine, self._connection = self._engine, engine, connection
        if earlier is not None:
            earlier._abandon(RankLostError("the ranks have been connected anew"))

    def run(self, ticket: Ticket, order: Order, frames: dict[str, bytes]) -> Call | Done:
        """`frames` has this rank's rows of the driver's in-memory frames."""
        with self._lock:
            engine = self._engine
            if engine is None or ticket.connection != self._connection:
                stale = RankLostError("the ranks have been connected anew")
                return Done(failure=capture(stale, 0), is_disconnected=True)
            line = self._lines[ticket.number] = Line()
        work = (engine, line, ticket, order, frames)
        threading.Thread(target=self._work, args=work, name="query", daemon=True).start()
        return self.resume(ticket.number, None)

    def resume(self, number: int, reply: Reply | None) -> Call | Done:
        event = self._lines[number].next_event(reply)
        if isinstance(event, Done):
            del self._lines[number]
        return event

    def cancel(self, ticket: Ticket) -> None:
        with self._lock:
            self._cancelled[ticket.lane] = max(ticket.number, self._cancelled.get(ticket.lane, -1))
            query = self._queries.get(ticket.number)
        if query is not None:
            query.cancel()

    def running(self, older_than: float) -> list[Profile]:
        return [] if self._engine is None else self._engine._history.running(older_than)

    def free(self, table: str) -> None:
        self._tables.pop(table, None)
        self._origins.pop(table, None)

    def recover(self, stagings: Sequence[bytes]) -> set[RecoveryOutcome]:
        return recover_stagings(stagings)

    def _current_lines(self) -> list[Line]:
        """That of the query which this thread plans or runs. Polars' own threads serve them all."""
        lines = self._lines.copy()
        for number, line in lines.items():
            query = self._queries.get(number)
            if threading.current_thread() in (line.planner, query and query._worker):
                return [line]
        return list(lines.values())

    def _work(
        self, engine: RankEngine, line: Line, ticket: Ticket, order: Order, frames: dict[str, bytes]
    ) -> None:
        line.planner = threading.current_thread()
        query = None
        try:
            with (
                collective_id_scope(engine.comm, f"lane {ticket.lane}"),
                reporting_to(line),
                unpacked(order, frames, self._tables, self._origins, engine.comm, line) as plans,
            ):
                if order.call in QUESTIONS:
                    value = QUESTIONS[order.call](engine, *plans) if engine.rank == 0 else None
                else:
                    query = engine._query(request_for(order, plans))
                    query._recorder.location = order.location
                    value = self._run_unless_cancelled(ticket, query)
            if isinstance(value, Kept):
                self._origins[value.summary.table] = value.origin
                self._tables[value.summary.table], value = value.rows, value.summary
            done = Done(value)
        except BaseException as error:
            is_disconnected = endpoint_of(engine.comm).channel.broken is not None
            done = Done(None, capture(error, engine.rank), _original(error), is_disconnected)
        if query is not None and engine.rank == 0 and query._recorder.seconds >= SLOW_SECONDS:
            done = replace(done, profile=query._recorder.profile())
        line.finish(done)

    def _run_unless_cancelled(self, ticket: Ticket, query: Query[Any]) -> Any:
        with self._lock:
            self._queries[ticket.number] = query
            is_cancelled = self._cancelled.get(ticket.lane) == ticket.number
        try:
            if is_cancelled:
                query.cancel()
            return query.run()
        finally:
            del self._queries[ticket.number]


def _original(error: BaseException) -> bytes | None:
    if isinstance(error, RemoteError) and isinstance(error.__cause__, Exception):
        with suppress(Exception):
            return bytes(import_ray().cloudpickle.dumps(error.__cause__))
    return None
