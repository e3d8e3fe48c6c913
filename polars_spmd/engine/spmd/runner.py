"""The state that one rank's queries share, in `SPMDEngine` and in a remote engine's workers."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, get_args

import polars as pl

from polars_spmd.collectives.algorithms import places
from polars_spmd.collectives.algorithms.all_to_all import ExchangeOptions
from polars_spmd.collectives.api.communicator import Communicator, close_after
from polars_spmd.collectives.bootstrap.launch import abandon, duplicate, valid_timeout
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.secrets import redacted
from polars_spmd.engine.agreement.credentials import CredentialsSeen
from polars_spmd.engine.agreement.names import NamesInUse
from polars_spmd.engine.agreement.row_orders import RowOrders
from polars_spmd.engine.base.fallback_policy import FallbackPolicy
from polars_spmd.engine.base.handles import QueryHandle, wait_for
from polars_spmd.engine.base.options import CLOSED, require_equal, timeout_for_joining
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.base.unfinished import UnfinishedQueries
from polars_spmd.engine.duplicate_sinks import interception
from polars_spmd.engine.host.polars_check import check_polars
from polars_spmd.engine.profiling import all_ranks
from polars_spmd.engine.profiling.history import History
from polars_spmd.engine.profiling.progress import ProgressOption, check_progress
from polars_spmd.engine.spmd.checkpoint_options import joining_job
from polars_spmd.engine.spmd.gpu_options import agree_on_gpus
from polars_spmd.engine.spmd.job_end import JobEnd
from polars_spmd.engine.spmd.memory_options import agree_on_memory_pool, read_options
from polars_spmd.engine.spmd.planners import Planners
from polars_spmd.streaming.dsl.held_frames import holding_large_frames
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.checkpoints.options import CheckpointOptions, JobSpec, job_spec
from polars_spmd.streaming.executor.pipeline import plan_query
from polars_spmd.streaming.memory.cache import TableCache
from polars_spmd.streaming.memory.pool import MemoryPool
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.physical import PhysicalPlan
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.runtime.settings import LocalEngine, Settings
from polars_spmd.streaming.runtime.time_slicing import TimeSlicer
from polars_spmd.streaming.translate.sink_steps import read_root

if TYPE_CHECKING:
    from mpi4py import MPI

    from polars_spmd.engine.spmd.query import Query


class EngineOptions(NamedTuple):
    """The keyword arguments of `SPMDEngine`, not yet checked."""

    local_engine: LocalEngine | Literal["gpu"] | pl.GPUEngine
    fallback: FallbackPolicy
    memory_limit: int | str | None
    spill_dir: str | os.PathLike[str] | None
    timeout: float | None
    progress: ProgressOption
    # A driver has made its job already.
    checkpoints: CheckpointOptions | JobSpec | None = None


class QueryRunner:
    """Holds one rank's communicator, memory pool and history. Making and closing are collective."""

    def __init__(
        self,
        comm: "Communicator | MPI.Intracomm | None",
        options: EngineOptions,
        parent: "QueryRunner | None" = None,
        *,
        memory: tuple[MemoryPool, TableCache] | None = None,
    ) -> None:
        """It shares the memory, cores, device and history of a `parent` on the same ranks.

        It takes over the `memory` of a runner that it replaces.
        """
        self.comm = comm = duplicate(comm, timeout=timeout_for_joining(options.timeout))
        self.options = options
        self.history: History = parent.history if parent else History(comm.rank, options.progress)
        self.unfetched = UnfetchedSinks()
        self.is_closed = False
        self.fallback = options.fallback
        self.row_orders = RowOrders(comm)
        self.credentials = CredentialsSeen()
        self.planners = Planners()
        self.unfinished: UnfinishedQueries[Query[Any]] = UnfinishedQueries()
        self.names = NamesInUse()
        self.time_slicer: TimeSlicer = parent.time_slicer if parent else TimeSlicer()
        self._background: set[Future[Any]] = set()
        self._patches = ExitStack()
        self.job: CheckpointJob | None = parent.job if parent else None
        self.ledger = Ledger()
        self._job_end: JobEnd | None = None
        try:
            self._patches.enter_context(holding_large_frames())
            check_polars()
            valid_timeout(options.timeout)
            check_progress(options.progress)
            all_ranks.serve_history(comm, self.history)
            self.unfetched.connect(comm)
            interception.start(comm)
            if parent is not None:
                self.pool: MemoryPool = parent.pool
                self.cache: TableCache = parent.cache
                self.settings: Settings = parent.settings
                return
            kind = "gpu" if isinstance(options.local_engine, pl.GPUEngine) else options.local_engine
            spec = options.checkpoints
            if isinstance(spec, CheckpointOptions):
                spec = job_spec(*spec, is_root=comm.rank == 0)
            _agree_on_options(comm, spec, local_engine=kind, fallback=options.fallback)
            if spec is not None:
                self.job = self._patches.enter_context(joining_job(comm, spec))
                if comm.rank == 0 and spec is not options.checkpoints:  # A driver ends its own.
                    self._job_end = JobEnd(self.job, self.ledger)
                    self._patches.callback(self._job_end.keep)
            limits = comm.allgather(read_options(options.memory_limit, options.spill_dir))
            pool, gather_bytes = agree_on_memory_pool(limits, comm.rank)
            self.pool, self.cache = memory or (pool, TableCache(pool))
            if kind == "gpu":
                self.settings = agree_on_gpus(comm, options.local_engine, gather_bytes)
            else:
                self.settings = Settings(local_engine=kind, gather_bytes=gather_bytes)
            hosts = places.number_hosts(comm.allgather(places.this_host()))
            self.settings = replace(self.settings, exchanges=ExchangeOptions(hosts))
        except BaseException as error:
            self.abandon(error)
            raise

    def __reduce__(self) -> NoReturn:
        raise SPMDError(
            "an SPMDEngine belongs to its rank's process, and cannot be sent to another, such as "
            "a DataLoader's worker; use num_workers=0"
        )

    def track(self, running: QueryHandle, frames: Sequence[pl.LazyFrame], query_id: str) -> None:
        """`close` waits for this background query, and raises if a sink in `frames` has failed."""
        self._background.add(running.outcome)
        running.outcome.add_done_callback(self._background.discard)
        self.unfetched.watch(running, frames, query_id)

    def plan(self, lf: pl.LazyFrame, finish: Callable[[Operator], Result]) -> PhysicalPlan:
        """The plan that `explain` shows. It does not communicate."""
        return plan_query([read_root(StepReader(), lf)], finish, self.settings)

    def profiles(self) -> list[Profile]:
        return all_ranks.recent_profiles(self.comm, self.history)

    def check_open(self) -> None:
        if self.is_closed:
            raise SPMDError(CLOSED)

    def close(self) -> None:
        self.is_closed = True

        def wait_for_background() -> None:
            for outcome in self._background.copy():
                wait_for(outcome)
            self.unfetched.wait()

        try:
            have_all_closed = close_after(self.comm, wait_for_background)
            self.unfetched.raise_failure()
            if self.job and self._job_end and have_all_closed:
                self._job_end.close(self.job.finish)
        finally:
            self._release()

    def abandon(self, error: BaseException) -> None:
        """Close without waiting, unless it is closed. The other ranks' work raises `error`."""
        if not self.is_closed:
            self.is_closed = True
            abandon(self.comm, error)
            self._release()

    def _release(self) -> None:
        interception.stop(self.comm)
        self._patches.close()
        self.unfetched.forget()
        self.planners.close()
        self.history.close()


def _agree_on_options(comm: Communicator, job: JobSpec | None, **options: Any) -> None:
    """Checked after they are exchanged, so that all ranks raise the same error."""
    engines = (*get_args(LocalEngine), "gpu")
    choices = {"local_engine": engines, "fallback": get_args(FallbackPolicy)}
    options |= {
        "checkpoint_dir": job and redacted(job.location),
        "resume": bool(job and job.resume),
    }
    given = comm.allgather({name: repr(value) for name, value in options.items()})
    for theirs in given:
        for name, value in theirs.items():
            if name in choices and value not in map(repr, choices[name]):
                raise ValueError(f"{name} must be one of {choices[name]}, not {value}")
    require_equal(given)
