"""Runs queries on one rank, for `SPMDEngine` and for the workers of a remote engine."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator, close_after
from polars_spmd.collectives.bootstrap.launch import abandon, duplicate, valid_timeout
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.agreement.credentials import CredentialsSeen
from polars_spmd.engine.agreement.row_orders import RowOrders
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.fallback_policy import FallbackPolicy
from polars_spmd.engine.base.options import (
    CLOSED,
    require_equal,
    require_lazy,
    timeout_for_joining,
)
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.duplicate_sinks import interception
from polars_spmd.engine.host.polars_check import check_polars
from polars_spmd.engine.profiling import all_ranks
from polars_spmd.engine.profiling.history import History
from polars_spmd.engine.profiling.progress import ProgressOption, check_progress
from polars_spmd.engine.spmd.gpu_options import agree_on_gpus
from polars_spmd.engine.spmd.memory_options import agree_on_memory_pool, read_options
from polars_spmd.engine.spmd.query import Query, Request
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor.pipeline import plan_query
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.physical import PhysicalPlan
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.runtime.settings import LocalEngine, Settings
from polars_spmd.streaming.translate.sink_steps import (
    read_root,
)

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

_PLANNER_THREADS = 4


class QueryRunner:
    """Creates one rank's queries, and holds what they share: communicator, memory pool, history.

    Creating and closing it are collective. The arguments are those of `SPMDEngine`.
    """

    def __init__(
        self,
        comm: "Communicator | MPI.Intracomm | None",
        *,
        local_engine: LocalEngine | Literal["gpu"] | pl.GPUEngine,
        fallback: FallbackPolicy,
        memory_limit: int | str | None,
        spill_dir: str | os.PathLike[str] | None,
        timeout: float | None,
        progress: ProgressOption,
    ) -> None:
        self.comm = comm = duplicate(comm, timeout=timeout_for_joining(timeout))
        self.history = History(comm.rank, progress)
        self.unfetched = UnfetchedSinks()
        self.is_closed = False
        self._fallback = fallback
        self._row_orders = RowOrders(comm)
        self._credentials = CredentialsSeen()
        self._planners = ThreadPoolExecutor(_PLANNER_THREADS, "query planner")
        self._background: set[Future[Any]] = set()
        try:
            check_polars()
            valid_timeout(timeout)
            check_progress(progress)
            all_ranks.serve_history(comm, self.history)
            self.unfetched.connect(comm)
            interception.start(comm)
            kind = "gpu" if isinstance(local_engine, pl.GPUEngine) else local_engine
            _agree_on_options(comm, local_engine=kind, fallback=fallback)
            options = comm.allgather(read_options(memory_limit, spill_dir))
            self.pool, gather_bytes = agree_on_memory_pool(options, comm.rank)
            if kind == "gpu":
                self.settings = agree_on_gpus(comm, local_engine, gather_bytes)
            else:
                self.settings = Settings(local_engine=kind, gather_bytes=gather_bytes)
        except BaseException as error:
            self.abandon(error)
            raise

    def query(self, request: Request[T]) -> Query[T]:
        """Take the next query's ID. The caller runs the query."""
        self.check_open()
        return Query(
            request,
            self.comm,
            self.settings,
            self._fallback,
            self._row_orders,
            self._credentials,
            self.pool,
            self.history,
        )

    def start(self, request: Request[Any]) -> handles.QueryHandle:
        """Run a query in the background. `close` waits for it."""
        query = self.query(request)
        outcome = query.submit(self._planners)
        self._background.add(outcome)
        outcome.add_done_callback(self._background.discard)
        running = handles.QueryHandle(outcome, query.cancel, query.interrupt)
        if request.read is read_root:
            self.unfetched.watch(running, request.frames, query.id)
        return running

    def plan(self, lf: pl.LazyFrame, finish: Callable[[Operator], Result]) -> PhysicalPlan:
        """The plan that `explain` shows. It does not communicate."""
        return plan_query([read_root(StepReader(), require_lazy(lf))], finish, self.settings)

    def profiles(self) -> list[Profile]:
        return all_ranks.recent_profiles(self.comm, self.history)

    def check_open(self) -> None:
        if self.is_closed:
            raise SPMDError(CLOSED)

    def close(self) -> None:
        self.is_closed = True

        def wait_for_background() -> None:
            for outcome in self._background.copy():
                handles.wait_for(outcome)
            self.unfetched.wait()

        try:
            close_after(self.comm, wait_for_background)
            self.unfetched.raise_failure()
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
        self.unfetched.forget()
        self._planners.shutdown(wait=False)
        self.history.close()


def _agree_on_options(comm: Communicator, **options: Any) -> None:
    """Checked after they are exchanged, so that all ranks raise the same error."""
    engines = (*get_args(LocalEngine), "gpu")
    choices = {"local_engine": engines, "fallback": get_args(FallbackPolicy)}
    given = comm.allgather({name: repr(value) for name, value in options.items()})
    for theirs in given:
        for name, value in theirs.items():
            if value not in map(repr, choices[name]):
                raise ValueError(f"{name} must be one of {choices[name]}, not {value}")
    require_equal(given)
