"""`RemoteEngine`: one driver builds the queries, and workers run each as the ranks of one job."""

import inspect
import itertools
import numbers
import pickle
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import polars as pl

from polars_spmd.collectives.bootstrap.launch import valid_timeout
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import QueryCancelledError, SPMDError, UnportableError
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.engine import DistributedEngine
from polars_spmd.engine.base.fallback_policy import FallbackPolicy, report_fallback
from polars_spmd.engine.base.options import require_lazy
from polars_spmd.engine.base.query_options import NO_OPTIONS
from polars_spmd.engine.base.sinks import LEFT_TO_DELTALAKE, SinkCall
from polars_spmd.engine.host.call_site import Warn, warning_at_caller
from polars_spmd.engine.host.polars_check import check_polars
from polars_spmd.engine.profiling.progress import check_progress
from polars_spmd.engine.remote import driver_queries, driver_sinks
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.connection import Address, addresses_of
from polars_spmd.engine.remote.lineage import Lineage, lineage_of
from polars_spmd.engine.remote.packing import PackedQuery, pack, pack_task, require_portable
from polars_spmd.engine.remote.query import RemoteQuery
from polars_spmd.engine.remote.running_queries import RunningQueries, Work
from polars_spmd.engine.remote.tables import RemoteTable, showing_remote_tables, when_dropped
from polars_spmd.engine.remote.worker_pool import PoolConfig, WorkerPool
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.engine.spmd.job_end import JobEnd
from polars_spmd.engine.spmd.memory_options import drivers_memory_pool
from polars_spmd.engine.spmd.runner import EngineOptions
from polars_spmd.streaming.dsl.held_frames import holding_large_frames
from polars_spmd.streaming.dsl.portable import PortablePlans, large_frame_behind
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.unreadable import outline_of
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.options import job_spec
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.memory.tables import joined
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.translate.sink_steps import TABLES
from polars_spmd.streaming.translate.sinks import writes_to_a_path
from polars_spmd.streaming.udfs.partition_function import refuse_on_one_rank

T = TypeVar("T")

_BATCHES_AHEAD = 8
_SECONDS_BETWEEN_CHECKS = 0.02


class RemoteEngine(DistributedEngine):
    """Sends queries to workers, and reruns them if one is lost. A subclass picks the `Backend`.

    `open_backend` is called once the arguments are checked, with whether each worker needs a GPU.
    `options` are those of `SPMDEngine`. Any number of threads may use the engine.
    """

    # Calls that look for what no code names, and so has not been sent.
    _searches: tuple[str, ...] = ("globals", "__subclasses__")

    def __init__(
        self,
        ranks: int,
        open_backend: Callable[[bool], Backend],
        address: Address,
        ports: range | None,
        start_timeout: float | None,
        options: Mapping[str, Any],
    ) -> None:
        check_ranks(ranks)
        start_timeout = valid_timeout(start_timeout, "start_timeout")
        parameters = inspect.signature(SPMDEngine).parameters
        defaults = {name: each.default for name, each in parameters.items() if name != "comm"}
        if unknown := [name for name in options if name not in defaults]:
            raise TypeError(
                f"{type(self).__name__} has no option {unknown[0]!r}; "
                f"SPMDEngine's are {[*defaults]}"
            )
        given = {**defaults, **options}
        job = job_spec(given.pop("checkpoint_dir"), given.pop("resume"))
        chosen = EngineOptions(**given, checkpoints=job)
        local_engine: Any = chosen.local_engine
        needs_gpu = local_engine == "gpu" or isinstance(local_engine, pl.GPUEngine)
        addresses = addresses_of(address, ports, int(ranks))
        self._plan_engine: str = "streaming" if needs_gpu else local_engine
        self._fallback: FallbackPolicy = chosen.fallback
        check_progress(chosen.progress)
        check_polars()
        config = PoolConfig(addresses, ports, start_timeout, chosen)
        self._pool: WorkerPool = WorkerPool(open_backend(needs_gpu), config)
        self._queries: RunningQueries = RunningQueries(self._pool, chosen.progress, self._warning)
        self._unfetched, self._unfinished = self._queries.unfetched, self._queries.unfinished
        self._memory = drivers_memory_pool(chosen.memory_limit, chosen.spill_dir, int(ranks))
        self._job_end = JobEnd(CheckpointJob(job), self._pool.ledger) if job else None
        self._patches: ExitStack = ExitStack()
        self._patches.enter_context(holding_large_frames())
        self._patches.enter_context(showing_remote_tables)
        when_dropped(self, partial(_close_dropped, self._queries, self._patches))

    @property
    def name(self) -> str:
        return self._pool.backend.name.lower()

    @property
    def plan_engine(self) -> str:
        return self._plan_engine

    @property
    def size(self) -> int:
        return self._pool.size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.size} ranks)"

    def __reduce__(self) -> NoReturn:
        raise SPMDError(
            f"a {type(self).__name__} belongs to the process that created it, and cannot be sent "
            f"to its {self._pool.backend.noun}; a function in a query must not refer to it"
        )

    def close(self) -> None:
        """Wait for the queries that run, then end the workers."""
        with self._patches, self._ending_job():
            self._queries.close(self._end_job)

    def _ending_job(self) -> ExitStack:
        ending = ExitStack()
        if self._job_end is not None:
            ending.callback(self._job_end.keep)
        return ending

    def _end_job(self) -> None:
        if self._job_end is not None:
            self._job_end.close(self._pool.finish_job)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn(rank_engine, *args, **kwargs)` on every rank. Returns the results in rank order.

        `rank_engine` is an `SPMDEngine` that lasts for the call. LazyFrames are valid arguments,
        also those from `execute`. If `fn` raises on one rank, it is stopped on all. It is never
        run a second time.
        """
        if not callable(fn):
            raise TypeError(f"run() takes a function, not {type(fn).__name__}")
        query, packed = self._new_query(), pack_task((fn, args, kwargs), self._pool)
        values = self._queries.run(query, lambda query: query.run(packed)[1])
        return [pickle.loads(each) if isinstance(each, bytes) else each for each in values]

    def local_batches(self, *_arguments: Any, **_options: Any) -> NoReturn:
        """Raises, since a driver is no rank. The function of `run` can call its own engine's."""
        raise SPMDError(
            "a driver has no rows of its own. Call local_batches on the engine that run() gives "
            "each rank's function, or read all rows here with collect_batches"
        )

    def explain(self, lf: pl.LazyFrame) -> str:
        """The query's fragments, exchanges and fallbacks, as the workers plan it."""
        try:
            return str(self._ask("explain", require_lazy(lf)))
        except Unsupported as reason:
            return f"the whole query on the driver: {reason}"

    def _graph(self, lf: pl.LazyFrame) -> str:
        try:
            return str(self._ask("show_graph", require_lazy(lf)))
        except Unsupported as reason:
            raise SPMDError(f"this query has no distributed plan: {reason}") from None

    def _profiles(self) -> list[Profile]:
        return list(self._ask("profiles"))

    def _memory_by_query(self) -> Mapping[str, int]:
        return self._queries.memory()

    def _new_query(self) -> RemoteQuery:
        return self._queries.new_query(self._query_options)

    def collect_batches(self, lf: pl.LazyFrame, **options: Any) -> Any:
        if polars_compat.is_inside_sink_delta() and self.size > 1:
            cause = f"{LEFT_TO_DELTALAKE}, unlike engine.sink_delta and engine.upsert"
            allow, then = "the driver to write it", "The driver writes all rows"
            report_fallback(self._fallback, self._warning(), cause, allow, then)
        return super().collect_batches(lf, **options)

    def _abandon(self, error: BaseException) -> None:
        with self._patches, self._ending_job():
            self._queries.abandon()

    def _run(self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags) -> Any:
        return self._queries.run(self._new_query(), self._work(call, lfs, flags))

    def _start(
        self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags
    ) -> handles.QueryHandle:
        return self._queries.start(self._new_query(), self._work(call, lfs, flags), frames=lfs)

    def _work(self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags) -> Work:
        work = self._collecting(call, lfs, flags)
        return work if call == "collect_all" else lambda query: work(query)[0]

    def _execute(self, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> handles.SpreadResult:
        query = self._new_query()
        if (rows := large_frame_behind(lf)) is not None:
            lf = _partitioned(rows)
        try:
            plans = self._portable([lf])
        except Unsupported:
            plans = None
        if plans is None or any(plans.sinks):
            rows = self._run("collect", [lf], flags)
            plans = PortablePlans([_partitioned(rows)])
        packed = pack("execute", plans, flags, self._pool)
        lineage = lineage_of(packed, plans)
        if isinstance(lineage, Lineage):
            packed = replace(lineage.packed, tables=packed.tables)
        table = partial(RemoteTable, self, self._pool, lineage)
        return self._queries.run(query, lambda query: table(query.run(packed)).result())

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, flags: pl.QueryOptFlags) -> None:
        if self._belongs_to_driver(sink):
            batches = self._batches_of(lf, flags, sink.options["maintain_order"])
            with closing(batches):
                driver_sinks.write_batches(lf, batches, sink)
            return
        alone = partial(driver_queries.write_alone, lf, sink, flags, self._pool)
        query = self._new_query()
        self._queries.run(query, self._collecting(sink.method, [sink.attach(lf)], flags, alone))

    def _write_table(self, lf: pl.LazyFrame, write: TableWrite) -> None:
        self._queries.run(self._new_query(), self._writing_table(lf, write, pl.QueryOptFlags()))

    def _writing_table(self, lf: pl.LazyFrame, write: TableWrite, flags: pl.QueryOptFlags) -> Work:
        work = self._collecting(write.call, [write.attach(lf)], flags)

        def run(query: RemoteQuery) -> list[pl.DataFrame]:
            driver_sinks.finish_table_write(write, partial(work, query))
            return [pl.DataFrame()]

        return run

    def _batches_of(
        self, lf: pl.LazyFrame, flags: pl.QueryOptFlags, in_order: bool
    ) -> Generator[pl.DataFrame]:
        query = self._new_query()
        try:
            yield from handles.BatchReader(
                lf, *self._start_batches(lf, flags, in_order, query), None
            )
        finally:
            query.cancel()

    def _start_batches(
        self,
        lf: pl.LazyFrame,
        flags: pl.QueryOptFlags,
        in_order: bool,
        query: RemoteQuery | None = None,
    ) -> tuple[BatchQueue, handles.QueryHandle]:
        query = query or self._new_query()
        batches = BatchQueue(self._memory, self._query_options.memory_limit)

        def take(batch: pl.DataFrame) -> bool:
            batches.add(0, batch)
            # A reader sets the pace, unless that could keep the query it waits for from starting.
            while batches.unread > _BATCHES_AHEAD and not query.keeps_others_waiting:
                query.check()
                if self._queries.is_closing:
                    raise QueryCancelledError("the engine was closed before the batches were read")
                time.sleep(_SECONDS_BETWEEN_CHECKS)
            return batches.is_discarded

        sink = lf.sink_batches(take, maintain_order=in_order, lazy=True, engine="streaming")
        return batches, self._queries.start(
            query, self._collecting("collect_batches", [sink], flags)
        )

    def _collecting(
        self,
        call: str,
        frames: Sequence[pl.LazyFrame],
        flags: pl.QueryOptFlags,
        on_driver: Callable[[RemoteQuery], Any] | None = None,
    ) -> Work:
        """Takes the plans and their functions as they are now. The work gives a frame for each.

        `on_driver` stands in for a single frame that cannot be sent.
        """
        frames = [require_lazy(frame) for frame in frames]
        try:
            plans = self._portable(frames)
            if len(frames) == 1 and plans.sinks[0] & {*TABLES}:
                step = driver_sinks.table_write_of(frames[0])
                return self._writing_table(step.inputs[0].subplan(), step.write, flags)
            if not any(kinds & {*TABLES} for kinds in plans.sinks):
                packed = self._pack(call, plans, flags)
                return lambda query: _results(query.run(packed)[1], len(frames))
        except Unsupported as reason:
            # Sinks stay one query, so that they take effect all or none.
            if len(frames) == 1 or any(map(self._is_drivers_sink, frames)):
                self._report_driver_run(str(reason), frames)
                alone = partial(driver_queries.collect_alone, frames, flags)
                return alone if on_driver is None else lambda query: [on_driver(query)]
        # What the workers run stays one query, and comes last: its sinks take effect all or none.
        sent = [at for at, frame in enumerate(frames) if self._runs_on_workers(frame)]
        groups = [*([at] for at in range(len(frames)) if at not in sent), *filter(None, [sent])]
        works = [self._collecting(call, [frames[at] for at in group], flags) for group in groups]

        def work(query: RemoteQuery) -> list[pl.DataFrame]:
            results = works[0](query)
            try:
                results += [rows for each in works[1:] for rows in each(query)]
            except UnportableError as error:  # A table may be committed already.
                raise error.without_fallback() from None
            by_position = dict(zip(itertools.chain(*groups), results, strict=True))
            return [by_position[at] for at in range(len(frames))]

        return work

    def _portable(self, frames: Sequence[pl.LazyFrame]) -> PortablePlans:
        """Raises `Unsupported` if the driver has to run one of them."""
        plans = PortablePlans(frames)
        try:
            require_portable(plans, self._searches)
        except Unsupported as reason:
            if any(isinstance(each, RemoteTable) for each in plans.tables.values()):
                cause = "this query reads a result of execute(), so the driver cannot run it"
                raise SPMDError(f"{cause}, but {reason}") from None
            raise
        return plans

    def _pack(self, call: str, plans: PortablePlans, flags: pl.QueryOptFlags) -> PackedQuery:
        return pack(call, plans, flags, self._pool)

    @staticmethod
    def _warning() -> Warn:
        return warning_at_caller()

    def _belongs_to_driver(self, sink: SinkCall) -> bool:
        return driver_sinks.belongs_to_driver(sink)

    def _report_driver_run(self, reason: str, frames: Sequence[pl.LazyFrame]) -> None:
        refuse_on_one_rank(map(outline_of, frames), reason)
        cause = f"the whole query cannot be distributed: {reason}"
        allow, then = "the driver to run it", "The driver runs it alone"
        report_fallback(self._fallback, self._warning(), cause, allow, then)

    def _runs_on_workers(self, frame: pl.LazyFrame) -> bool:
        try:
            return not self._portable([frame]).sinks[0] & {*TABLES}
        except Unsupported:
            return False

    def _is_drivers_sink(self, frame: pl.LazyFrame) -> bool:
        return not self._runs_on_workers(frame) and writes_to_a_path(frame)

    def _ask(self, question: str, *frames: pl.LazyFrame) -> Any:
        packed = self._pack(question, self._portable(frames), pl.QueryOptFlags())
        query = self._queries.new_query(NO_OPTIONS)
        return self._queries.run(query, lambda query: query.run(packed)[1][0], listed=False)


def check_ranks(count: object, name: str = "ranks") -> None:
    if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")


def _close_dropped(queries: RunningQueries, patches: ExitStack) -> None:
    """Nothing can use the engine any more, but its background queries may still be wanted."""

    def close() -> None:
        with patches:
            queries.close()

    if not queries.is_closing:
        threading.Thread(target=close, name="closing an engine", daemon=True).start()


def _partitioned(rows: pl.DataFrame) -> pl.LazyFrame:
    return SpreadTable("frame", None, rows, rows.schema).lazy() if rows.width else rows.lazy()


def _results(by_rank: list[list[pl.DataFrame]], count: int) -> list[pl.DataFrame]:
    """A partition without rows has only the planned schema; computed rows have the exact one."""
    if not by_rank:
        return [pl.DataFrame() for _ in range(count)]
    results = []
    for partitions in zip(*by_rank, strict=True):
        results.append(joined([each for each in partitions if each.height] or partitions[:1]))
    return results
