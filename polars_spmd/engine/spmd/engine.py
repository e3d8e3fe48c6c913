"""`SPMDEngine`: every rank runs the same script, and each query runs once across all of them."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.query_scope import open_query_scope, run_collectively
from polars_spmd.collectives.api.scopes import reserve_op_id
from polars_spmd.common.errors import ScopeError
from polars_spmd.engine.base.engine import DistributedEngine
from polars_spmd.engine.base.fallback_policy import FallbackPolicy
from polars_spmd.engine.base.handles import QueryHandle, SpreadResult
from polars_spmd.engine.base.options import DEFAULT_TIMEOUT, require_lazy
from polars_spmd.engine.base.sinks import SinkCall, refuse_delta_from_batches
from polars_spmd.engine.host import resources
from polars_spmd.engine.host.terminal import give_terminal_a_size
from polars_spmd.engine.profiling import plan_graph
from polars_spmd.engine.profiling.progress import ProgressOption
from polars_spmd.engine.spmd import local_batches, origins
from polars_spmd.engine.spmd.local_batches import LocalBatchReader
from polars_spmd.engine.spmd.query import Query, Request
from polars_spmd.engine.spmd.runner import EngineOptions, QueryRunner
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor.checkpoints.options import CheckpointOptions
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.operators.cached import Execute, ExecutedTable
from polars_spmd.streaming.operators.local_batches import LocalBatches
from polars_spmd.streaming.operators.results import Batches, Collect, Keep, Result
from polars_spmd.streaming.planner.explain import explain
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.runtime.settings import LocalEngine
from polars_spmd.streaming.translate import sink_steps

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

# At import, because Polars fixes the size of its thread pool when it first works.
_THREADS = resources.divide_cores()
give_terminal_a_size()


class SPMDEngine(DistributedEngine):
    """Runs Polars queries across ranks: pass it as `engine=` to `collect` and its kin.

    Creating and closing it are collective. Leaving its `with` block through an exception fails
    the other ranks' pending work instead of waiting for it.

    Args:
        comm: A `Communicator` or an mpi4py communicator, which is duplicated and never closed.
            `None` means the ranks that the launcher started, or one rank without a launcher.
        local_engine: The Polars engine that runs each rank's partition. With `"gpu"` or a
            `pl.GPUEngine`, each rank takes one of its host's devices.
        fallback: What to do about a step that has to run on one rank, or cannot run on the GPU.
        memory_limit: For this rank and all its running queries together: bytes, or text such as
            `"4GiB"`. By default, a part of the host's or the cgroup's memory.
        spill_dir: The folder for rows that do not fit. By default, the temporary folder.
        timeout: Seconds to wait for a rank that has not entered a query, or `None`. Work in
            progress never times out.
        progress: Whether rank 0 shows on stderr how far long queries have come: as `"bars"`, as
            `"lines"`, or with `True` as suits the place that stderr leads to.
        checkpoint_dir: A folder that all ranks see, or a URL, in which finished work is saved.
            Closing the engine without an error removes what the job has saved.
        resume: Whether to reuse what an earlier run of this job has saved there.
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
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> None:
        checkpoints = CheckpointOptions(checkpoint_dir, resume)
        options = EngineOptions(
            local_engine, fallback, memory_limit, spill_dir, timeout, progress, checkpoints
        )
        self._use(QueryRunner(comm, options))
        resources.warn_if_too_late(_THREADS)

    @classmethod
    def _on(cls, runner: QueryRunner) -> "SPMDEngine":
        """For a driver's engine, which makes the runner."""
        engine = cls.__new__(cls)
        engine._use(runner)
        return engine

    def _use(self, runner: QueryRunner) -> None:
        self._runner, self._unfetched, self._unfinished = (
            runner,
            runner.unfetched,
            runner.unfinished,
        )
        self._process = os.getpid()

    @property
    def name(self) -> str:
        return "spmd"

    @property
    def plan_engine(self) -> str:
        return self._runner.settings.local_engine

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def size(self) -> int:
        return self.comm.size

    @property
    def comm(self) -> Communicator:
        """The engine's own communicator, on which its queries' scopes are opened."""
        return self._runner.comm

    def __repr__(self) -> str:
        return f"SPMDEngine(rank {self.rank} of {self.size})"

    def close(self) -> None:
        """Wait for this engine's background queries, then close it on all ranks.

        Raises the error of a background sink that no rank has fetched, awaited or cancelled.
        """
        self._runner.close()

    def partitioned(self, data: Any) -> pl.LazyFrame:
        """A LazyFrame of all ranks' `data` (DataFrame, LazyFrame or Arrow data), in rank order.

        Every rank calls it, with the same columns and types. No data moves.
        """
        self._runner.check_open()

        def spread(name: str) -> SpreadTable:
            return origins.spread(name, self.comm, _as_frame(data))

        return run_collectively(self.comm, "partitioned", spread).lazy()

    def explain(self, lf: pl.LazyFrame) -> str:
        """The query's fragments, exchanges and fallbacks. One rank may call this alone."""
        return explain(self._runner.plan(require_lazy(lf), Collect))

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' recent queries as one timeline, in JSON that Perfetto opens.

        Rank 0 writes it, and may call this alone. On any other rank it does nothing.
        """
        if self.rank == 0:
            super().write_trace(path)

    def collect_local(self, lf: pl.LazyFrame) -> pl.DataFrame:
        """This rank's partition of the result. The partitions in rank order make up the whole."""
        try:
            frame = require_lazy(lf)
        except TypeError as error:
            self._refuse(error)
        request = Request(
            "collect_local", [frame], pl.QueryOptFlags(), Keep, _kept, interchangeable=False
        )
        return self._query(request).run()

    def local_batches(
        self,
        lf: pl.LazyFrame,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> LocalBatchReader:
        """An iterator over this rank's share of the rows. All ranks get as many batches.

        Every rank calls it, with the same arguments, and it returns when the query has run. The
        rows wait in memory or on disk, so reading them involves no other rank.

        Args:
            lf: The rows. Without `shuffle`, the ranks' batches in rank order make up the table.
            batch_size: The most rows in a batch. None is empty unless there are too few rows.
            shuffle: Whether to put the whole table into a random order first.
            seed: Repeats that order. Without it, each call draws another.
            drop_last: Whether to give only full batches, and to leave out the last rows.
        """
        local_batches.refuse_in_loader_worker(self._process)
        try:
            frame = require_lazy(lf)
            batching = local_batches.checked(batch_size, shuffle, seed, drop_last)
        except (TypeError, ValueError) as error:
            self._refuse(error)

        def reader(_name: str, results: Sequence[Any], rows: list[pl.DataFrame]) -> Any:
            count = batching.count(results[0].total_rows, self.size)
            return LocalBatchReader(results[0], batching, count, rows[0], self._runner)

        request: Request[LocalBatchReader] = Request(
            "local_batches",
            [frame],
            pl.QueryOptFlags(),
            partial(LocalBatches, batching=batching),
            reader,
            interchangeable=False,
            read=StepReader.read,
            arguments="".join(f"{name}={value}\n" for name, value in vars(batching).items()),
        )
        return self._query(request).run()

    def collect_batches(self, lf: pl.LazyFrame, **options: Any) -> Any:
        refuse_delta_from_batches(self.size)
        return super().collect_batches(lf, **options)

    def _abandon(self, error: BaseException) -> None:
        self._runner.abandon(error)

    def _run(self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags) -> Any:
        return self._query(Request(call, lfs, flags, Collect, _ANSWERS[call])).run()

    def _start(
        self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags
    ) -> QueryHandle:
        return self._submit(Request(call, lfs, flags, Collect, _ANSWERS[call]))

    def _start_batches(
        self, lf: pl.LazyFrame, flags: pl.QueryOptFlags, in_order: bool
    ) -> tuple[BatchQueue, QueryHandle]:
        batches = BatchQueue(self._runner.pool, self._query_options.memory_limit)
        finish = partial(Batches, batches=batches)
        # Read like any inner step, a sink is refused.
        request = Request("collect_batches", [lf], flags, finish, _only, read=StepReader.read)
        return batches, self._submit(request)

    def _submit(self, request: Request[Any]) -> QueryHandle:
        query = self._query(request)
        running = query.submit(self._runner.planners)
        may_have_sinks = request.read is sink_steps.read_root
        self._runner.track(running, request.frames if may_have_sinks else (), query.id)
        return running

    def _execute(self, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> SpreadResult:
        def spread(name: str, results: Sequence[Any], rows: list[pl.DataFrame]) -> SpreadResult:
            table = SpreadTable(name, self.comm, rows[0], rows[0].schema)  # A sink leaves no rows.
            if isinstance(results[0], Execute):
                table = ExecutedTable(
                    name, self.comm, rows[0], *results[0].into(self._runner.cache)
                )
            return SpreadResult(results[0].head, results[0].total_rows, table.lazy())

        request = Request("execute", [lf], flags, Execute, spread, interchangeable=False)
        return self._query(request).run()

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, flags: pl.QueryOptFlags) -> None:
        read = partial(sink_steps.read_with_sink, attach=sink.attach)
        if sink.is_to_file_object:
            in_order = sink.options["maintain_order"]
            read = partial(sink_steps.read_with_file_object, attach=sink.attach, in_order=in_order)
        request = Request(sink.method, [lf], flags, Collect, lambda *_: None, read=read)
        self._query(request).run()

    def _write_table(self, lf: pl.LazyFrame, write: TableWrite) -> None:
        read, flags = partial(sink_steps.read_with_sink, attach=write.attach), pl.QueryOptFlags()
        self._query(Request(write.call, [lf], flags, Collect, lambda *_: None, read=read)).run()

    def _graph(self, lf: pl.LazyFrame) -> str:
        return plan_graph.to_dot(self._runner.plan(require_lazy(lf), Collect))

    def _profiles(self) -> list[Profile]:
        return self._runner.profiles()

    def _memory_by_query(self) -> Mapping[str, int]:
        return {each.id: each.memory_bytes for each in self._runner.unfinished.all()}

    def _query(self, request: Request[T]) -> Query[T]:
        return Query(self._runner, request, self._query_options)

    def _refuse(self, error: Exception) -> NoReturn:
        """The query takes its ID even so, or it would pair with the next one."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ScopeError):  # Off the owner there is no order to keep.
                if (name := self._query_options.name) is None:
                    stack.enter_context(reserve_op_id(self.comm))
                else:
                    open_query_scope(self.comm, lambda: None, name=name).finish(error)
            raise error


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


_ANSWERS: dict[str, Any] = {"collect": _only, "collect_all": lambda _name, _results, rows: rows}
