"""The object in each worker process that runs one rank's part of the driver's queries."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.api.scopes import collective_id_scope
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.protocol.failure import capture
from polars_spmd.common.errors import RankLostError, RemoteError
from polars_spmd.engine.host import resources
from polars_spmd.engine.remote import membership
from polars_spmd.engine.remote.backend import Backend, WorkerHost
from polars_spmd.engine.remote.driver_channel import DriverChannel, forward_warnings
from polars_spmd.engine.remote.messages import (
    SLOTS,
    SLOW_SECONDS,
    AttemptID,
    DriverReply,
    DriverRequest,
    QuerySpec,
    WorkerOutcome,
)
from polars_spmd.engine.remote.requests import (
    INSPECTIONS,
    KeptPartition,
    recover_stagings,
    request_for,
    unpack,
)
from polars_spmd.engine.spmd.query import Query
from polars_spmd.engine.spmd.runner import EngineOptions, QueryRunner
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.sinks.transaction import reporting_to
from polars_spmd.streaming.storage.recovery import RecoveryOutcome

# One call waits for each slot's query, and some are to spare for the short calls.
CONCURRENT_CALLS = SLOTS + 8


class Worker:
    """One rank of a remote engine. The driver calls its methods on many threads, in any order."""

    def __init__(self, backend: type[Backend]) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._connection = ""
        self._runner: QueryRunner | None = None
        self._channels: dict[int, DriverChannel] = {}
        self._queries: dict[int, Query[Any]] = {}
        # For each slot, the latest query that was cancelled, perhaps before it arrived.
        self._cancelled: dict[int, int] = {}
        # This rank's partitions of the results of `execute`. They outlive a communicator.
        self._tables: dict[str, KeptPartition] = {}
        forward_warnings(self._current_channels)

    def host(self) -> WorkerHost:
        node = self._backend.own_node()
        return WorkerHost(socket.gethostname(), node, resources.usable_cores(), launch._versions())

    def start(self, connection: str, directory: str, options: EngineOptions, threads: int) -> None:
        """Make the runner, on a communicator that the driver has connected."""
        resources.use_threads(threads)
        with suppress(OSError):
            os.chdir(directory)
        comm = membership.communicator(connection)
        with collective_id_scope(comm, "engine"):  # This thread does not own the root scope.
            runner = QueryRunner(comm, options._replace(progress=False))  # The driver shows it.
        with self._lock:
            earlier, self._runner, self._connection = self._runner, runner, connection
        if earlier is not None:
            earlier.abandon(RankLostError("the ranks have been connected anew"))

    def run(
        self, attempt_id: AttemptID, spec: QuerySpec, frames: dict[str, bytes]
    ) -> DriverRequest | WorkerOutcome:
        """Start a query. `frames` has this rank's partitions of the driver's in-memory frames."""
        with self._lock:
            runner = self._runner
            if runner is None or attempt_id.connection != self._connection:
                stale = RankLostError("the ranks have been connected anew")
                return WorkerOutcome(failure=capture(stale, 0), is_disconnected=True)
            channel = self._channels[attempt_id.number] = DriverChannel(self._backend.dumps)
        work = (runner, channel, attempt_id, spec, frames)
        threading.Thread(target=self._work, args=work, name="query", daemon=True).start()
        return self.resume(attempt_id.number, None)

    def resume(self, number: int, reply: DriverReply | None) -> DriverRequest | WorkerOutcome:
        """Answer the query's last request, and wait for its next request or its outcome."""
        event = self._channels[number].next_event(reply)
        if isinstance(event, WorkerOutcome):
            del self._channels[number]
        return event

    def cancel(self, attempt_id: AttemptID) -> None:
        with self._lock:
            latest = max(attempt_id.number, self._cancelled.get(attempt_id.slot, -1))
            self._cancelled[attempt_id.slot] = latest
            query = self._queries.get(attempt_id.number)
        if query is not None:
            query.cancel()

    def running(self, older_than: float) -> list[Profile]:
        return [] if self._runner is None else self._runner.history.running(older_than)

    def free(self, table: str) -> None:
        self._tables.pop(table, None)

    def recover(self, stagings: Sequence[bytes]) -> set[RecoveryOutcome]:
        return recover_stagings(stagings)

    def _current_channels(self) -> list[DriverChannel]:
        """That of the query which this thread plans or runs. Polars' own threads serve them all."""
        channels = self._channels.copy()
        for number, channel in channels.items():
            query = self._queries.get(number)
            if threading.current_thread() in (channel.planner, query and query.thread):
                return [channel]
        return list(channels.values())

    def _work(
        self,
        runner: QueryRunner,
        channel: DriverChannel,
        attempt_id: AttemptID,
        spec: QuerySpec,
        frames: dict[str, bytes],
    ) -> None:
        channel.planner = threading.current_thread()
        query, comm, references = None, runner.comm, References()
        try:
            with collective_id_scope(comm, f"slot {attempt_id.slot}"), reporting_to(channel):
                plans = unpack(spec, frames, self._tables, comm, channel, self._backend, references)
                if spec.call in INSPECTIONS:
                    value = INSPECTIONS[spec.call](runner, *plans) if comm.rank == 0 else None
                else:
                    query = Query(runner, request_for(spec, plans))
                    query.recorder.location = spec.location
                    value = self._run_unless_cancelled(attempt_id, query)
            if isinstance(value, KeptPartition):
                self._tables[value.summary.table], value = value, value.summary
            done = WorkerOutcome(value)
        except BaseException as error:
            is_disconnected = endpoint_of(comm).channel.broken is not None
            original = _original(error, self._backend.dumps)
            done = WorkerOutcome(None, capture(error, comm.rank), original, is_disconnected)
        if query is not None and comm.rank == 0 and query.recorder.seconds >= SLOW_SECONDS:
            done = replace(done, profile=query.recorder.profile())
        channel.finish(done)

    def _run_unless_cancelled(self, attempt_id: AttemptID, query: Query[Any]) -> Any:
        with self._lock:
            self._queries[attempt_id.number] = query
            is_cancelled = self._cancelled.get(attempt_id.slot) == attempt_id.number
        try:
            if is_cancelled:
                query.cancel()
            return query.run()
        finally:
            del self._queries[attempt_id.number]


def _original(error: BaseException, dumps: Callable[[object], bytes]) -> bytes | None:
    if isinstance(error, RemoteError) and isinstance(error.__cause__, Exception):
        with suppress(Exception):
            return dumps(error.__cause__)
    return None
