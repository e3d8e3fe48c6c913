"""`RayEngine`: one driver builds the queries, and Ray actors run each as the ranks of one job."""

import inspect
import itertools
import numbers
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import polars as pl

from polars_spmd.collectives.bootstrap.launch import valid_timeout
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import (
    FallbackError,
    FallbackWarning,
    QueryCancelledError,
    SPMDError,
)
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import is_local_work
from polars_spmd.engine.base.options import require_lazy
from polars_spmd.engine.base.sinks import SinkCall, SinkingEngine
from polars_spmd.engine.host.polars_check import check_polars
from polars_spmd.engine.profiling import plan_graph, trace
from polars_spmd.engine.profiling.progress import check_progress
from polars_spmd.engine.profiling.table import profile_table
from polars_spmd.engine.ray.backend import Actor, import_ray
from polars_spmd.engine.remote import driver_sinks
from polars_spmd.engine.remote.connection import Address, addresses_of
from polars_spmd.engine.remote.packing import pack
from polars_spmd.engine.remote.queries import Jobs, Work, warning_at_caller
from polars_spmd.engine.remote.query import Job
from polars_spmd.engine.remote.tables import kept_result
from polars_spmd.engine.remote.worker_pool import Crew, Setup
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.streaming.dsl.portable import PortablePlans, large_frame_behind
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.memory.tables import joined
from polars_spmd.streaming.translate.sink_steps import TABLES
from polars_spmd.streaming.translate.unstaged import refuse_unstaged

_BATCHES_AHEAD = 8
_SECONDS_BETWEEN_CHECKS = 0.02


class RayEngine(SinkingEngine):
    """Runs Polars queries on Ray actors: pass it as `engine=` to `collect` and its kin.

    Any number of threads may use it. An actor that dies is replaced, and the queries whose inputs
    still exist run again. Leaving its `with` block through an exception cancels those that run.

    Args:
        ranks: How many actors to start.
        actor_options: Ray's options for each. By default it reserves one CPU, and with a GPU as
            `local_engine` one GPU.
        address: Where each actor listens: one for all, or a list. By default, its node's address.
        ports: The ports to choose from. By default, any free one.
        start_timeout: Seconds that Ray gets to start the actors, or `None`.
        options: Those of `SPMDEngine`.
    """

    def __init__(
        self,
        ranks: int,
        *,
        actor_options: Mapping[str, Any] | None = None,
        address: Address = None,
        ports: range | None = None,
        start_timeout: float | None = 120.0,
        **options: Any,
    ) -> None:
        if not isinstance(ranks, numbers.Integral) or isinstance(ranks, bool) or ranks < 1:
            raise ValueError(f"ranks must be a whole number of at least 1, not {ranks!r}")
        start_timeout = valid_timeout(start_timeout, "start_timeout")
        known = [name for name in inspect.signature(SPMDEngine).parameters if name != "comm"]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"RayEngine has no option {unknown[0]!r}; SPMDEngine's are {known}")
        local_engine = options.get("local_engine", "streaming")
        needs_gpu = local_engine == "gpu" or isinstance(local_engine, pl.GPUEngine)
        addresses = addresses_of(address, ports, int(ranks))
        self._plan_engine: str = "streaming" if needs_gpu else local_engine
        self._fallback: str = options.get("fallback", "warn")
        progress = options.pop("progress", True)
        check_progress(progress)
        check_polars()
        ray = import_ray()
        if not ray.is_initialized():
            ray.init()
        self._crew: Crew = Crew(
            Setup(addresses, ports, actor_options or {}, start_timeout, options, needs_gpu)
        )
        self._jobs: Jobs = Jobs(self._crew, progress)

    @property
    def name(self) -> str:
        return "ray"

    @property
    def plan_engine(self) -> str:
        return self._plan_engine

    @property
    def size(self) -> int:
        return self._crew.size

    @property
    def actors(self) -> list[Actor]:
        """Their handles, in rank order. One that has died is replaced by the next query."""
        return self._crew.actors

    def __repr__(self) -> str:
        return f"RayEngine({self.size} ranks)"

    def __reduce__(self) -> NoReturn:
        raise SPMDError(
            "a RayEngine belongs to the process that created it, and cannot be sent to an actor; "
            "a function in a query must not refer to it"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or self._jobs.unfetched.outlast(error):
            self.close()
        else:
            self._jobs.abandon()

    def close(self) -> None:
        """Wait for the queries that run, then end the actors."""
        self._jobs.close()

    def explain(self, lf: pl.LazyFrame) -> str:
        """The query's fragments, exchanges and fallbacks, as the actors plan it."""
        try:
            return str(self._ask("explain", require_lazy(lf)))
        except Unsupported as reason:
            return f"the whole query on the driver: {reason}"

    def show_graph(
        self,
        lf: pl.LazyFrame,
        *,
        show: bool = True,
        output_path: str | Path | None = None,
        raw_output: bool = False,
        figsize: tuple[float, float] = (16.0, 12.0),
    ) -> str | None:
        """Draw what `explain` says. The arguments are those of `LazyFrame.show_graph`."""
        try:
            dot = self._ask("show_graph", require_lazy(lf))
        except Unsupported as reason:
            raise SPMDError(f"this query has no distributed plan: {reason}") from None
        return plan_graph.display(
            dot, show=show, output_path=output_path, raw_output=raw_output, figsize=figsize
        )

    def profiles(self) -> pl.DataFrame:
        """Where the time of recent queries went: a row for each query, rank and step."""
        return profile_table(self._ask("profiles"))

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' recent queries as one timeline, in JSON that Perfetto opens."""
        trace.write_trace(self._ask("profiles"), path)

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
        work = self._collecting_one("collect", lf, optimizations)
        query = handles.BackgroundQuery(self._jobs.start(work, frames=[lf] if background else []))
        return query if background else query.fetch_blocking()

    def collect_all(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags
    ) -> list[pl.DataFrame]:
        if is_local_work(self, optimizations):
            return pl.collect_all(lfs, engine="in-memory", optimizations=optimizations)
        return list(self._jobs.run(self._collecting("collect_all", [*lfs], optimizations)))

    def collect_async(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        return self._jobs.later(self._collecting_one("collect", lf, optimizations), gevent, [lf])

    def collect_all_async(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        lfs = [*lfs]
        return self._jobs.later(self._collecting("collect_all", lfs, optimizations), gevent, lfs)

    def collect_batches(
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        maintain_order: bool = True,
        chunk_size: int | None = None,
        lazy: bool = False,
    ) -> Any:
        if is_local_work(self, optimizations):
            return lf.collect_batches(
                engine="streaming",
                optimizations=optimizations,
                maintain_order=maintain_order,
                chunk_size=chunk_size,
                lazy=lazy,
            )
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
        start = partial(
            self._start_batches, self._jobs.new_job(), lf, optimizations, maintain_order
        )
        return handles.BatchReader(lf, start, chunk_size)

    def execute(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags
    ) -> "polars_compat.QueryResult":
        if is_local_work(self, optimizations):
            return lf.execute(engine="in-memory", optimizations=optimizations)
        if (rows := large_frame_behind(lf)) is not None:
            lf = _sent_in_shares(rows)
        try:
            plans = PortablePlans([lf])
        except Unsupported:
            plans = None
        if plans is None or any(plans.sinks):
            rows = self._jobs.run(self._collecting_one("collect", lf, optimizations))
            plans = PortablePlans([_sent_in_shares(rows)])
        package = pack("execute", plans, optimizations, self._crew)
        result: polars_compat.QueryResult = self._jobs.run(
            lambda job: kept_result(self._crew, *job.run(package))
        )
        return result

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, optimizations: pl.QueryOptFlags) -> None:
        if driver_sinks.belongs_to_driver(sink):
            batches = self._batches_of(lf, optimizations, sink.options["maintain_order"])
            with closing(batches):
                driver_sinks.write_batches(lf, batches, sink)
            return
        alone = partial(driver_sinks.write_alone, lf, sink, optimizations)
        self._jobs.run(self._collecting(sink.method, [sink.attach(lf)], optimizations, alone))

    def _batches_of(
        self, lf: pl.LazyFrame, flags: pl.QueryOptFlags, in_order: bool = True
    ) -> Generator[pl.DataFrame]:
        job = self._jobs.new_job()
        start = partial(self._start_batches, job, lf, flags, in_order)
        try:
            yield from handles.BatchReader(lf, start, None)
        finally:
            job.cancel()

    def _start_batches(
        self,
        job: Job,
        lf: pl.LazyFrame,
        flags: pl.QueryOptFlags,
        in_order: bool,
        outlet: handles.Outlet,
    ) -> handles.Running:
        def take(batch: pl.DataFrame) -> bool:
            outlet(batch)
            # A reader sets the pace, unless that could keep the query it waits for from starting.
            while (outlet.unread() or 0) > _BATCHES_AHEAD and not job.keeps_others_waiting:
                job.check()
                if self._jobs.is_closing:
                    raise QueryCancelledError("the engine was closed before the batches were read")
                time.sleep(_SECONDS_BETWEEN_CHECKS)
            return outlet.unread() is None

        sink = lf.sink_batches(take, maintain_order=in_order, lazy=True, engine="streaming")
        return self._jobs.start(self._collecting("collect_batches", [sink], flags), job)

    def _collecting_one(self, call: str, lf: pl.LazyFrame, optimizations: pl.QueryOptFlags) -> Work:
        work = self._collecting(call, [lf], optimizations)
        return lambda job: work(job)[0]

    def _collecting(
        self,
        call: str,
        frames: Sequence[pl.LazyFrame],
        flags: pl.QueryOptFlags,
        on_driver: Callable[[], object] | None = None,
    ) -> Work:
        """Takes the plans and their functions as they are now. The work gives a frame for each.

        `on_driver` stands in for a single frame that cannot be sent.
        """
        try:
            plans = PortablePlans([require_lazy(frame) for frame in frames])
        except Unsupported as reason:
            if len(frames) == 1:
                if on_driver is None:
                    refuse_unstaged(frames[0], str(reason))
                self._report_fallback(f"the whole query cannot be distributed: {reason}")
                collect = partial(frames[0].collect, engine="streaming", optimizations=flags)
                return lambda _: [(on_driver or collect)()]
        else:
            if not any(kinds & {*TABLES} for kinds in plans.sinks):
                package = pack(call, plans, flags, self._crew)
                return lambda job: _results(job.run(package)[1], len(frames))
            if len(frames) == 1:
                batches_of = partial(self._batches_of, flags=flags)
                return lambda _: [driver_sinks.write_table(frames[0], batches_of)]
        # What the actors run stays one query, and comes last: its sinks take effect all or none.
        sent = [at for at, frame in enumerate(frames) if _runs_on_actors(frame)]
        groups = [*([at] for at in range(len(frames)) if at not in sent), *filter(None, [sent])]
        works = [self._collecting(call, [frames[at] for at in group], flags) for group in groups]

        def work(job: Job) -> list[pl.DataFrame]:
            results = [rows for each in works for rows in each(job)]
            by_position = dict(zip(itertools.chain(*groups), results, strict=True))
            return [by_position[at] for at in range(len(frames))]

        return work

    def _report_fallback(self, cause: str) -> None:
        if self._fallback == "raise":
            raise FallbackError(
                f"{cause}. Rewrite it, or allow the driver to run it with fallback='warn'"
            )
        if self._fallback == "warn":
            warning_at_caller()(f"{cause}. The driver runs it alone", FallbackWarning)

    def _ask(self, question: str, *frames: pl.LazyFrame) -> Any:
        package = pack(question, PortablePlans(frames), pl.QueryOptFlags(), self._crew)
        return self._jobs.run(lambda job: job.run(package)[1][0])


def _runs_on_actors(frame: pl.LazyFrame) -> bool:
    try:
        return not PortablePlans([frame]).sinks[0] & {*TABLES}
    except Unsupported:
        return False


def _sent_in_shares(rows: pl.DataFrame) -> pl.LazyFrame:
    return SpreadTable("frame", None, rows, rows.schema).lazy() if rows.width else rows.lazy()


def _results(by_rank: list[list[bytes]], count: int) -> list[pl.DataFrame]:
    """A share without rows has only the planned schema; computed rows have the exact one."""
    if not by_rank:
        return [pl.DataFrame() for _ in range(count)]
    results = []
    for encoded in zip(*by_rank, strict=True):
        shares = [read_frame(each) for each in encoded]
        results.append(joined([each for each in shares if each.height] or shares[:1]))
    return results
