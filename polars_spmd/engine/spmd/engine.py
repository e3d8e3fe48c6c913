"""`SPMDEngine`: every rank runs the same script, and each query runs once across all of them."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar, get_args

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator, close_after
from polars_spmd.collectives.api.query_scope import run_collectively
from polars_spmd.collectives.api.scopes import reserve_op_id
from polars_spmd.collectives.bootstrap.launch import abandon, duplicate, valid_timeout
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import ScopeError, SPMDError
from polars_spmd.engine.agreement.credentials import CredentialsSeen
from polars_spmd.engine.agreement.row_orders import RowOrders
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import is_local_work
from polars_spmd.engine.base.fallback_policy import FallbackPolicy
from polars_spmd.engine.base.options import (
    DEFAULT_TIMEOUT,
    require_equal,
    require_lazy,
    timeout_for_joining,
)
from polars_spmd.engine.base.sinks import SinkCall, SinkingEngine, refuse_delta_from_batches
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.duplicate_sinks import interception
from polars_spmd.engine.host import cores
from polars_spmd.engine.host.polars_check import check_polars
from polars_spmd.engine.host.terminal import give_terminal_a_size
from polars_spmd.engine.profiling import all_ranks, plan_graph, trace
from polars_spmd.engine.profiling.history import History
from polars_spmd.engine.profiling.progress import ProgressOption, check_progress
from polars_spmd.engine.profiling.table import profile_table
from polars_spmd.engine.spmd import origins
from polars_spmd.engine.spmd.gpu_options import agree_on_gpus
from polars_spmd.engine.spmd.memory_options import agree_on_memory_pool, read_options
from polars_spmd.engine.spmd.query import Query, Request
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.operators.results import Batches, Collect, Keep, Result
from polars_spmd.streaming.planner.explain import explain
from polars_spmd.streaming.planner.plan import Plan, plan_query
from polars_spmd.streaming.runtime.settings import LocalEngine, Settings
from polars_spmd.streaming.translate.sink_steps import (
    read_root,
    read_with_file_object,
    read_with_sink,
)

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

# At import, because Polars fixes the size of its thread pool when it first works.
_THREADS = cores.share_cores()
give_terminal_a_size()
_PLANNER_THREADS = 4


class SPMDEngine(SinkingEngine):
    """Runs Polars queries across ranks: pass it as `engine=` to `collect` and its kin.

    Creating and closing it are collective. Leaving its `with` block through an exception fails
    the other ranks' pending work instead of waiting for it.

    Args:
        comm: A `Communicator` or an mpi4py communicator, which is duplicated and never closed.
            `None` means the ranks that the launcher started, or one rank without a launcher.
        local_engine: The Polars engine that runs each rank's share. With `"gpu"` or a
            `pl.GPUEngine`, each rank takes one of its host's devices.
        fallback: What to do about a step that has to run on one rank, or cannot run on the GPU.
        memory_limit: For this rank and all its running queries together: bytes, or text such as
            `"4GiB"`. By default, a share of the host's or the cgroup's memory.
        spill_dir: The folder for rows that do not fit. By default, the temporary folder.
        timeout: Seconds to wait for a rank that has not entered a query, or `None`. Work in
            progress never times out.
        progress: Whether rank 0 shows on stderr how far long queries have come: as `"bars"`, as
            `"lines"`, or with `True` as suits the place that stderr leads to.
    """

    def __init__(
        self,
        comm: "Communicator | MPI.Intracomm | None" = None,
        *,
        local_engine: LocalEngine | Literal["gpu"] | pl.GPUEngine = "streaming",
        fallback: FallbackPolicy = "warn",
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        progress: ProgressOption = True,
    ) -> None:
        self._comm = duplicate(comm, timeout=timeout_for_joining(timeout))
        self._fallback = fallback
        self._row_orders = RowOrders(self._comm)
        self._credentials = CredentialsSeen()
        self._planners = concurrent.futures.ThreadPoolExecutor(_PLANNER_THREADS, "query planner")
        self._background: set[concurrent.futures.Future[Any]] = set()
        self._unfetched = UnfetchedSinks()
        self._is_closed = False
        self._history = History(self.rank, progress)
        try:
            check_polars()
            valid_timeout(timeout)
            check_progress(progress)
            all_ranks.share_history(self._comm, self._history)
            self._unfetched.share(self._comm)
            interception.start(self._comm)
            kind = "gpu" if isinstance(local_engine, pl.GPUEngine) else local_engine
            self._agree_on_options(local_engine=kind, fallback=fallback)
            options = self._comm.allgather(read_options(memory_limit, spill_dir))
            self._pool, gather_bytes = agree_on_memory_pool(options, self.rank)
            if kind == "gpu":
                self._settings = agree_on_gpus(self._comm, local_engine, gather_bytes)
            else:
                self._settings = Settings(local_engine=kind, gather_bytes=gather_bytes)
        except BaseException as error:
            self._abandon(error)
            raise
        cores.warn_if_too_late(_THREADS)

    def _agree_on_options(self, **options: Any) -> None:
        """Checked after they are exchanged, so that all ranks raise the same error."""
        engines = (*get_args(LocalEngine), "gpu")
        choices = {"local_engine": engines, "fallback": get_args(FallbackPolicy)}
        given = self._comm.allgather({name: repr(value) for name, value in options.items()})
        for theirs in given:
            for name, value in theirs.items():
                if value not in map(repr, choices[name]):
                    raise ValueError(f"{name} must be one of {choices[name]}, not {value}")
        require_equal(given)

    @property
    def name(self) -> str:
        return "spmd"

    @property
    def plan_engine(self) -> str:
        return self._settings.local_engine

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def comm(self) -> Communicator:
        """The engine's own communicator, on which its queries' scopes are opened."""
        return self._comm

    def __repr__(self) -> str:
        return f"SPMDEngine(rank {self.rank} of {self.size})"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or self._unfetched.outlast(error):
            self.close()
        elif not self._is_closed:
            self._abandon(error)

    def close(self) -> None:
        """Wait for this engine's background queries, then close it on all ranks.

        Raises the error of a background sink that no rank has fetched, awaited or cancelled.
        """
        self._is_closed = True

        def wait_for_background() -> None:
            for outcome in self._background.copy():
                handles.wait_for(outcome)
            self._unfetched.wait()

        try:
            close_after(self._comm, wait_for_background)
            self._unfetched.raise_failure()
        finally:
            self._release()

    def _abandon(self, error: BaseException) -> None:
        self._is_closed = True
        abandon(self._comm, error)
        self._release()

    def _release(self) -> None:
        interception.stop(self._comm)
        self._unfetched.forget()
        self._planners.shutdown(wait=False)
        self._history.close()

    def partitioned(self, data: Any) -> pl.LazyFrame:
        """A LazyFrame of all ranks' `data` (DataFrame, LazyFrame or Arrow data), in rank order.

        Every rank calls it, with the same columns and types. No data moves.
        """
        self._check_open()

        def spread(name: str) -> SpreadTable:
            return origins.spread(name, self._comm, _as_frame(data))

        return run_collectively(self._comm, "partitioned", spread).lazy()

    def explain(self, lf: pl.LazyFrame) -> str:
        """The query's fragments, exchanges and fallbacks. One rank may call this alone."""
        return explain(self._plan(lf))

    def show_graph(
        self,
        lf: pl.LazyFrame,
        *,
        show: bool = True,
        output_path: str | Path | None = None,
        raw_output: bool = False,
        figsize: tuple[float, float] = (16.0, 12.0),
    ) -> str | None:
        """Draw what `explain` says. One rank may call this alone.

        The arguments are those of `LazyFrame.show_graph`, which also needs Graphviz.
        """
        return plan_graph.show_graph(
            self._plan(lf),
            show=show,
            output_path=output_path,
            raw_output=raw_output,
            figsize=figsize,
        )

    def profiles(self) -> pl.DataFrame:
        """Where the time of recent queries went: a row for each query, rank and step.

        One rank may call this alone. Rank 0 gets all ranks' rows, and any other rank its own.
        """
        return profile_table(all_ranks.recent_profiles(self._comm, self._history))

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' recent queries as one timeline, in JSON that Perfetto opens.

        Rank 0 writes it, and may call this alone. On any other rank it does nothing.
        """
        if self.rank == 0:
            trace.write_trace(all_ranks.recent_profiles(self._comm, self._history), path)

    def _plan(self, lf: pl.LazyFrame) -> Plan:
        return plan_query([read_root(StepReader(), require_lazy(lf))], Collect, self._settings)

    def collect_local(self, lf: pl.LazyFrame) -> pl.DataFrame:
        """This rank's share of the result. The shares in rank order make up the whole."""
        try:
            frame = require_lazy(lf)
        except TypeError as error:
            self._refuse(error)
        request = Request(
            "collect_local", [frame], pl.QueryOptFlags(), Keep, _kept, interchangeable=False
        )
        return self._query(request).run()

    # Polars calls the methods below when it is given this engine.

    def collect(  # type: ignore[override]
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        background: bool = False,
        post_opt_callback: Any = None,
    ) -> pl.DataFrame | handles.BackgroundQuery:
        if not background and is_local_work(self, optimizations):
            return lf.collect(engine="in-memory", optimizations=optimizations)
        request = Request("collect", [lf], optimizations, Collect, _only)
        if background:
            return handles.BackgroundQuery(self._start(request))
        return self._query(request).run()

    def collect_all(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags
    ) -> list[pl.DataFrame]:
        if is_local_work(self, optimizations):
            return pl.collect_all(lfs, engine="in-memory", optimizations=optimizations)
        return self._query(self._request_for_all(lfs, optimizations)).run()

    def collect_async(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        return self._later(Request("collect", [lf], optimizations, Collect, _only), gevent)

    def collect_all_async(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        return self._later(self._request_for_all(lfs, optimizations), gevent)

    def collect_batches(
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        maintain_order: bool = True,
        chunk_size: int | None = None,
        lazy: bool = False,
    ) -> Any:
        refuse_delta_from_batches(self.size)
        if is_local_work(self, optimizations):
            return lf.collect_batches(
                engine="streaming",
                optimizations=optimizations,
                maintain_order=maintain_order,
                chunk_size=chunk_size,
                lazy=lazy,
            )
        # `lazy` is not honoured: a rank that never read a batch would keep the others waiting.
        if chunk_size is not None and not isinstance(chunk_size, Integral):
            self._refuse(TypeError(f"chunk_size must be an integer, not {chunk_size!r}"))
        if chunk_size is not None and chunk_size < 1:
            self._refuse(ValueError(f"chunk_size must be at least 1, not {chunk_size}"))

        def start(consume: Callable[[pl.DataFrame], None]) -> handles.Running:
            finish = partial(Batches, consume=consume)
            # Read like any inner step, a sink is refused.
            request = Request(
                "collect_batches", [lf], optimizations, finish, _only, read=StepReader.read
            )
            return self._start(request)

        return handles.BatchReader(lf, start, chunk_size)

    def execute(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags
    ) -> "polars_compat.QueryResult":
        if is_local_work(self, optimizations):
            return lf.execute(engine="in-memory", optimizations=optimizations)

        def spread(
            name: str, results: Sequence[Any], rows: list[pl.DataFrame]
        ) -> handles.SpreadResult:
            table = SpreadTable(name, self._comm, rows[0], rows[0].schema, results[0].origin)
            table.unaligned = results[0].unaligned()
            return handles.SpreadResult(table, results[0].head, results[0].total_rows)

        request = Request("execute", [lf], optimizations, Keep, spread, interchangeable=False)
        return self._query(request).run()

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, optimizations: pl.QueryOptFlags) -> None:
        read = partial(read_with_sink, attach=sink.attach)
        if sink.is_to_file_object:
            in_order = sink.options["maintain_order"]
            read = partial(read_with_file_object, attach=sink.attach, in_order=in_order)
        request = Request(sink.method, [lf], optimizations, Collect, lambda *_: None, read=read)
        self._query(request).run()

    def _check_open(self) -> None:
        if self._is_closed:
            raise SPMDError("this engine is closed; run queries inside its `with` block")

    def _refuse(self, error: Exception) -> NoReturn:
        """Fail a query for its arguments. It takes its ID, or it would pair with the next one."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ScopeError):  # Off the owner there is no order to keep.
                stack.enter_context(reserve_op_id(self._comm))
            raise error

    def _request_for_all(
        self, lfs: Iterable[pl.LazyFrame], optimizations: pl.QueryOptFlags
    ) -> Request[list[pl.DataFrame]]:
        try:
            frames = [*lfs]
        except Exception as error:
            self._refuse(error)
        return Request("collect_all", frames, optimizations, Collect, _all)

    def _query(self, request: Request[T]) -> Query[T]:
        self._check_open()
        return Query(
            request,
            self._comm,
            self._settings,
            self._fallback,
            self._row_orders,
            self._credentials,
            self._pool,
            self._history,
        )

    def _start(self, request: Request[Any]) -> handles.Running:
        query = self._query(request)
        outcome = query.submit(self._planners)
        self._background.add(outcome)
        outcome.add_done_callback(self._background.discard)
        running = handles.Running(outcome, query.cancel, query.interrupt)
        if request.read is read_root:
            self._unfetched.watch(running, request.frames, query.id)
        return running

    def _later(self, request: Request[Any], gevent: bool) -> Any:
        wrap = handles.gevent_result if gevent else handles.awaitable
        return wrap(lambda: self._start(request))


def _as_frame(data: Any) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data
    if not any(hasattr(data, f"__arrow_c_{kind}__") for kind in ("stream", "array")):
        raise TypeError(
            "partitioned() takes a DataFrame, a LazyFrame or Arrow data, "
            f"not {type(data).__name__}; wrap it in pl.DataFrame"
        )
    return pl.DataFrame(data)


def _only(_name: str, _results: object, rows: list[pl.DataFrame]) -> pl.DataFrame:
    return rows[0]


def _kept(_name: str, results: Sequence[Result], rows: list[pl.DataFrame]) -> pl.DataFrame:
    return origins.remember(rows[0], results[0].origin)


def _all(_name: str, _results: object, rows: list[pl.DataFrame]) -> list[pl.DataFrame]:
    return rows
