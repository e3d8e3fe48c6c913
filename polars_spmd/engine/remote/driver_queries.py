"""Runs a query on the driver alone, with the commit that the workers would make."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap.launch import abandon
from polars_spmd.collectives.bootstrap.thread_ranks import run_threads
from polars_spmd.common.errors import QueryCancelledError
from polars_spmd.engine.base.options import DEFAULT_TIMEOUT
from polars_spmd.engine.base.sinks import SinkCall
from polars_spmd.engine.remote.query import RemoteQuery
from polars_spmd.engine.remote.worker_pool import WorkerPool
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.engine.spmd.runner import EngineOptions, QueryRunner
from polars_spmd.streaming.dsl.batch_steps import visiting
from polars_spmd.streaming.translate.sinks import writes_to_a_path

T = TypeVar("T")


def collect_alone(
    frames: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags, query: RemoteQuery
) -> list[pl.DataFrame]:
    if any(map(writes_to_a_path, frames)):
        return on_one_rank(partial(_collect_all, frames, flags), query.pool, query)

    def unless_cancelled(batch: pl.DataFrame) -> pl.DataFrame:
        query.check()
        return batch

    query.run_on_driver()
    stoppable = [visiting(f, unless_cancelled) if f.collect_schema() else f for f in frames]
    try:
        return pl.collect_all(stoppable, engine="streaming", optimizations=flags)
    except Exception:
        query.check()
        raise


def write_alone(
    lf: pl.LazyFrame,
    sink: SinkCall,
    flags: pl.QueryOptFlags,
    pool: WorkerPool,
    query: RemoteQuery | None = None,
) -> None:
    write = partial(getattr(lf, sink.method), sink.target, optimizations=flags, **sink.options)
    on_one_rank(lambda engine: write(engine=engine), pool, query)


def on_one_rank(
    work: Callable[[SPMDEngine], T], pool: WorkerPool, query: RemoteQuery | None = None
) -> T:
    def run(comm: Communicator) -> T:
        # A commit carries the job's token here too.
        options = EngineOptions("streaming", "silent", None, None, DEFAULT_TIMEOUT, False, pool.job)
        runner = QueryRunner(comm, options)
        runner.ledger = pool.ledger
        with SPMDEngine._on(runner) as engine:
            if query is not None:
                cancelled = QueryCancelledError("the query was cancelled")
                query.run_on_driver(partial(abandon, engine.comm, cancelled))
                return work(engine.with_options(memory_limit=query.options.memory_limit))
            return work(engine)

    return run_threads(run, 1)[0]


def _collect_all(
    frames: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags, engine: SPMDEngine
) -> list[pl.DataFrame]:
    return pl.collect_all(frames, engine=engine, optimizations=flags)
