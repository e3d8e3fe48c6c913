"""The object in each worker process that runs one rank's part of the driver's queries."""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.scopes import collective_id_scope
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.protocol.failure import capture
from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame, refuse_objects
from polars_spmd.common.errors import RankLostError, RemoteError, SPMDError
from polars_spmd.engine.host import resources
from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.profiling.plan_graph import to_dot
from polars_spmd.engine.remote import membership, messages, rebuilding
from polars_spmd.engine.remote.backend import Backend, WorkerHost
from polars_spmd.engine.remote.driver_channel import DriverChannel, DriversLedger, forward_warnings
from polars_spmd.engine.remote.messages import (
    DriverReply,
    DriverRequest,
    FrameInTransit,
    QuerySpec,
    WorkerOutcome,
)
from polars_spmd.engine.remote.rank_function import RankFunction
from polars_spmd.engine.remote.unpacking import Unpacker, watch_variables
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.engine.spmd.query import Query, Request
from polars_spmd.engine.spmd.runner import EngineOptions, QueryRunner
from polars_spmd.streaming.dsl.portable import restore
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.memory.cache import CachedTable, TableCache
from polars_spmd.streaming.operators.cached import Execute, ExecutedTable, TableProperties
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.explain import explain
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.sinks.transaction import reporting_to
from polars_spmd.streaming.storage.recovery import RecoveryOutcome, recover_transaction

# One call waits for each slot's query, and some are to spare for the short calls.
CONCURRENT_CALLS = messages.MOST_SLOTS + 8


class PartitionSummary(NamedTuple):
    """What the driver learns of one rank's partition of a result of `execute`."""

    table: str
    head: bytes
    own_rows: int
    checksum: int
    properties: TableProperties


class _KeptPartition(NamedTuple):
    """One rank's partition of a result of `execute`."""

    rows: CachedTable
    summary: PartitionSummary


class ToDriver(Result):
    """Ends a plan by sending each rank's partition to the driver, so every row travels once."""

    def describe(self) -> str:
        return "result to the driver"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        what = "a partition of the query's result"
        remedy = "write it with a sink, or read it with collect_batches()"
        return inputs[0].then(context.materialize(inputs[0], what, remedy))


# Calls that are no queries. Rank 0 answers them, given its runner and the plans.
INSPECTIONS: dict[str, Callable[..., Any]] = {
    "explain": lambda runner, lf: explain(runner.plan(lf, ToDriver)),
    "show_graph": lambda runner, lf: to_dot(runner.plan(lf, ToDriver)),
    "profiles": QueryRunner.profiles,
}


class Worker:
    """One rank of a remote engine. The driver calls its methods on many threads, in any order."""

    def __init__(self, backend: type[Backend]) -> None:
        self._backend = backend
        self._unpacker = Unpacker(backend, self._current_channels)
        self._lock = threading.Lock()
        self._connection = ""
        self._runner: QueryRunner | None = None
        self._channels: dict[int, DriverChannel] = {}
        # For each slot, the latest query that was cancelled, perhaps before it arrived.
        self._cancelled: dict[int, int] = {}
        # This rank's partitions of the results of `execute`. They outlive a communicator.
        self._tables: dict[str, CachedTable] = {}
        forward_warnings(self._current_channels)

    def host(self) -> WorkerHost:
        node = self._backend.own_node()
        return WorkerHost(socket.gethostname(), node, usable_cores(), launch._versions())

    def start(self, connection: str, directory: str, options: EngineOptions, threads: int) -> None:
        """Make the runner, on a communicator that the driver has connected."""
        resources.use_threads(threads)
        with suppress(OSError):
            os.chdir(directory)
        comm = membership.communicator(connection)
        with collective_id_scope(comm, "engine"):  # This thread does not own the root scope.
            # The driver shows the progress. The results of `execute` stay in the same memory pool.
            memory = (self._runner.pool, self._runner.cache) if self._runner else None
            runner = QueryRunner(comm, options._replace(progress=False), memory=memory)
        with self._lock:
            earlier, self._runner, self._connection = self._runner, runner, connection
        if earlier is not None:
            earlier.abandon(RankLostError("the ranks have been connected anew"))

    def run(
        self, attempt: messages.AttemptID, spec: QuerySpec, frames: dict[str, pl.DataFrame]
    ) -> DriverRequest | WorkerOutcome:
        """Start a query. `frames` has this rank's partitions of the driver's in-memory frames."""
        with self._lock:
            runner = self._runner
            if runner is None or attempt.connection != self._connection:
                stale = RankLostError("the ranks have been connected anew")
                return WorkerOutcome(failure=capture(stale, 0), is_disconnected=True)
            channel = self._channels[attempt.number] = DriverChannel(self._backend)
        work = (runner, channel, attempt, spec, frames)
        threading.Thread(target=self._work, args=work, name="query", daemon=True).start()
        return self.resume(attempt.number, None)

    def resume(self, number: int, reply: DriverReply | None) -> DriverRequest | WorkerOutcome:
        """Answer the query's last request, and wait for its next request or its outcome."""
        event = self._channels[number].next_event(reply)
        if isinstance(event, WorkerOutcome):
            del self._channels[number]
        return event

    def cancel(self, attempt: messages.AttemptID) -> None:
        with self._lock:
            latest = max(attempt.number, self._cancelled.get(attempt.slot, -1))
            self._cancelled[attempt.slot] = latest
            channel = self._channels.get(attempt.number)
        if channel is not None and (query := channel.query) is not None:
            query.cancel()

    def stop(self) -> None:
        """The driver has gone. The queries end, and remove their files."""
        for channel in self._channels.copy().values():
            channel.disconnect()
            if (query := channel.query) is not None:
                query.cancel()

    def finish_job(self) -> None:
        """On rank 0: the driver's engine is closing without an error."""
        if self._runner is not None and self._runner.job is not None:
            self._runner.job.finish()

    def running(self, older_than: float) -> list[Profile]:
        return [] if self._runner is None else self._runner.history.running(older_than)

    def memory(self) -> dict[int, int]:
        """The bytes that each attempt holds, by its number."""
        queries = {number: each.query for number, each in self._channels.copy().items()}
        return {number: each.memory_bytes for number, each in queries.items() if each}

    def free(self, table: str) -> None:
        self._tables.pop(table, None)

    def _current_channels(self) -> list[DriverChannel]:
        """That of the query which this thread plans or runs. Polars' own threads serve them all."""
        channels = list(self._channels.copy().values())
        for channel in channels:
            query = channel.query
            if threading.current_thread() in (channel.planner, query and query.thread):
                return [channel]
        return channels

    def _work(
        self,
        runner: QueryRunner,
        channel: DriverChannel,
        attempt: messages.AttemptID,
        spec: QuerySpec,
        frames: dict[str, pl.DataFrame],
    ) -> None:
        channel.planner = threading.current_thread()
        comm = runner.comm
        try:
            if spec.task:
                value = self._call_function(runner, channel, attempt, spec)
            else:
                value = self._run_query(runner, channel, attempt, spec, frames)
            if isinstance(value, _KeptPartition):
                self._tables[value.summary.table], value = value.rows, value.summary
            done = WorkerOutcome(value)
        except BaseException as error:
            is_disconnected = endpoint_of(comm).channel.broken is not None
            has_original = isinstance(error, RemoteError) and isinstance(error.__cause__, Exception)
            failure = capture(error, comm.rank)
            original = channel.pickled_or_empty(error.__cause__) if has_original else b""
            if failure.state is None and failure.rank == comm.rank and not has_original:
                original = channel.pickled_or_empty(error)  # Its attributes may need cloudpickle.
            done = WorkerOutcome(None, failure, original, is_disconnected)
        query, channel.query = channel.query, None  # It refers to the channel.
        recorder = query.recorder if isinstance(query, Query) and comm.rank == 0 else None
        if recorder is not None and recorder.seconds >= messages.SLOW_SECONDS:
            done = replace(done, profile=recorder.profile())
        channel.finish(done)

    def _run_query(
        self,
        runner: QueryRunner,
        channel: DriverChannel,
        attempt: messages.AttemptID,
        spec: QuerySpec,
        frames: dict[str, pl.DataFrame],
    ) -> Any:
        comm = runner.comm
        references = References()  # The plans' functions work while it lives.
        with collective_id_scope(comm, f"slot {attempt.slot}"), reporting_to(channel):
            objects = self._unpacker.functions(spec, channel)
            plans = restore(spec.plans, objects | self._partitions(spec, frames, comm), references)
            if spec.call in INSPECTIONS:
                return INSPECTIONS[spec.call](runner, *plans) if comm.rank == 0 else None
            verify = watch_variables({key: objects[key] for key in spec.udfs})
            request = _request_for(runner, spec, plans)
            request = replace(request, verify=verify, shown_id=spec.query, location=spec.location)
            request = replace(request, ledger=DriversLedger(channel))
            query = Query(runner, request, spec.options)
            self._allow_cancelling(query, channel, attempt)
            return query.run()

    def _call_function(
        self,
        runner: QueryRunner,
        channel: DriverChannel,
        attempt: messages.AttemptID,
        spec: QuerySpec,
    ) -> FrameInTransit | bytes:
        references = References()

        def open_engine() -> SPMDEngine:
            with collective_id_scope(runner.comm, f"slot {attempt.slot}"):
                # Its failure leaves the worker's own runner whole.
                beside = QueryRunner(runner.comm, runner.options, runner)
            beside.ledger = DriversLedger(channel)
            engine = SPMDEngine._on(beside)
            return engine.with_options(
                memory_limit=spec.options.memory_limit, priority=spec.options.priority
            )

        def call(engine: SPMDEngine) -> FrameInTransit | bytes:
            objects = self._unpacker.functions(spec, channel)
            objects |= self._partitions(spec, {}, engine.comm)
            plans = restore(spec.plans, objects, references)
            fn, args, kwargs = self._unpacker.loading(partial(rebuilding.load, spec.task, plans))
            channel.call("function")
            return self._returned(fn(engine, *args, **kwargs))

        function = RankFunction(runner.comm.rank)
        self._allow_cancelling(function, channel, attempt)
        return function.run(open_engine, call)  # type: ignore[no-any-return]

    def _returned(self, value: Any) -> FrameInTransit | bytes:
        if type(value) is pl.DataFrame:
            refuse_objects(value)
            return FrameInTransit(value)
        try:
            return rebuilding.dumps_for_driver(self._backend.pickler(), value)
        except SPMDError:
            raise
        except Exception as error:
            raise SPMDError(
                f"the result of run()'s function cannot be sent to the driver ({error}); return "
                "what can be pickled"
            ) from error

    def _allow_cancelling(
        self, query: Query[Any] | RankFunction, channel: DriverChannel, attempt: messages.AttemptID
    ) -> None:
        with self._lock:
            channel.query = query
            is_cancelled = self._cancelled.get(attempt.slot) == attempt.number
        if is_cancelled:
            query.cancel()

    def _partitions(
        self, spec: QuerySpec, frames: dict[str, pl.DataFrame], comm: Communicator
    ) -> dict[bytes, SpreadTable]:
        tables = {}
        for key, (table, schema, properties) in spec.tables.items():
            rows = frames.pop(table) if table in frames else read_frame(schema)
            if properties is None:
                tables[key] = SpreadTable(table, comm, rows, rows.schema)
            else:  # A rank that has been replaced holds nothing, and the driver knows it need not.
                tables[key] = ExecutedTable(table, comm, rows, self._tables.get(table), properties)
        return tables


def _request_for(
    runner: QueryRunner, spec: QuerySpec, plans: Sequence[pl.LazyFrame]
) -> Request[Any]:
    optimizations = pl.QueryOptFlags(**spec.optimizations)
    if spec.call == "execute":
        finish = partial(Execute, sums=spec.needs_checksum)
        return Request(spec.call, plans, optimizations, finish, partial(_kept, runner.cache))
    return Request(spec.call, plans, optimizations, ToDriver, _in_transit)


def _in_transit(_name: str, _results: object, rows: list[pl.DataFrame]) -> list[FrameInTransit]:
    for partition in rows:
        refuse_objects(partition)
    return list(map(FrameInTransit, rows))


def _kept(cache: TableCache, name: str, results: Sequence[Any], _rows: object) -> _KeptPartition:
    (result,) = results
    rows, properties = result.into(cache)
    head = wire.frame_bytes(result.head)
    return _KeptPartition(
        rows, PartitionSummary(name, head, rows.height, result.checksum, properties)
    )


def recover_stagings(_worker: object, pickled: Sequence[bytes]) -> set[RecoveryOutcome]:
    """Finish or undo the commit of a lost rank, on a worker or else on the driver."""
    return recover_transaction(list(map(pickle.loads, pickled)))
