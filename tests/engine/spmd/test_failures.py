"""What fails or is cancelled on one rank raises on all, stops everywhere, and harms no other."""

import asyncio
import gc
import threading
from dataclasses import replace

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.serialization import wire
from polars_spmd.streaming.memory.batch_store import BatchStore
from tests.collectives.support import eventually, on_another_thread, records_held, wait_for
from tests.engine.support import (
    Endless,
    assert_usable,
    fails_on,
    frames_with_rows,
    held_table,
    own_numbers,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.spmd(3)


class Broken(Exception):
    pass


def raising_udf(engine, error):
    def udf(numbers):
        if engine.rank == 1 and len(numbers):
            raise error()
        return numbers

    return pl.col("n").map_batches(udf, pl.Int64, is_elementwise=True)


def in_planning(engine, folder):
    return own_numbers(engine).select("missing" if engine.rank == 1 else "n")


def in_a_scan(engine, folder):
    path = folder / f"{engine.rank}.parquet"
    pl.DataFrame({"n": range(1000)}).write_parquet(path)
    table = engine.partitioned(pl.scan_parquet(path))
    if engine.rank == 1:
        path.unlink()
    return table.sort("n")


def in_a_udf(engine, folder):
    return own_numbers(engine).select(raising_udf(engine, Broken)).sort("n")


def after_an_exchange(engine, folder):
    return own_numbers(engine, 5000).sort("n", descending=True).select(raising_udf(engine, Broken))


def in_an_expression(engine, folder):
    return fails_on(engine, 1).group_by("text").agg(pl.len())


STAGES = {
    in_planning: pl.exceptions.ColumnNotFoundError,
    in_a_scan: FileNotFoundError,
    in_a_udf: Broken,
    after_an_exchange: Broken,
    in_an_expression: pl.exceptions.InvalidOperationError,
}
CALLS = {
    "collect": lambda query, engine: query.collect(engine=engine),
    "background": lambda query, engine: query.collect(
        engine=engine, background=True
    ).fetch_blocking(),
    "batches": lambda query, engine: [*query.collect_batches(engine=engine)],
    "execute": lambda query, engine: query.execute(engine=engine),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("call", CALLS)
def test_an_error_on_one_rank_is_raised_on_all(spmd_engine, tmp_path, stage, call):
    may_end = threading.Event()
    bystander = held_table(spmd_engine, may_end.wait).collect(engine=spmd_engine, background=True)
    query = stage(spmd_engine, tmp_path)
    with pytest.raises(STAGES[stage], match="Raised on rank 1"):
        CALLS[call](query, spmd_engine)
    may_end.set()
    assert bystander.fetch_blocking()["n"].to_list() == [0, 1, 2]
    assert_usable(spmd_engine)
    spmd_engine.comm.barrier()
    eventually(lambda: records_held(spmd_engine.comm) <= 1)  # Another rank's `close`, at most.


@pytest.mark.parametrize(("owner", "step"), [(wire.Decoder, "feed"), (BatchStore, "take")])
@pytest.mark.spmd(1)
def test_an_error_in_an_exchange_or_in_the_result_is_raised_on_all(monkeypatch, owner, step):
    original, is_first = getattr(owner, step), threading.Lock()

    def fail_once(*args, **options):
        if is_first.acquire(blocking=False):
            raise MemoryError("no room")
        return original(*args, **options)

    def work(engine):
        with pytest.raises(MemoryError, match="no room"):
            own_numbers(engine).collect(engine=engine)
        assert_usable(engine)

    monkeypatch.setattr(owner, step, fail_once)
    on_ranks(work)


def test_two_errors_at_once_become_one(spmd_engine):
    kind = [KeyError, ValueError, Broken][spmd_engine.rank]

    def udf(numbers):
        raise kind

    query = own_numbers(spmd_engine).select(
        pl.col("n").map_batches(udf, pl.Int64, is_elementwise=True)
    )
    with pytest.raises((KeyError, ValueError, Broken)) as caught:
        query.collect(engine=spmd_engine)
    assert len(set(spmd_engine.comm.allgather(caught.type))) == 1


def test_an_exception_being_handled_keeps_its_traceback(spmd_engine):
    try:
        raise Broken
    except Broken as handled:
        with pytest.raises(pl.exceptions.ColumnNotFoundError):
            own_numbers(spmd_engine).select("missing").collect(engine=spmd_engine)
        trace = handled.__traceback__
    assert trace is not None


async def test_an_error_that_asyncio_refuses_still_reaches_the_task(spmd_engine):
    query = own_numbers(spmd_engine).select(raising_udf(spmd_engine, StopIteration))
    with pytest.raises(RuntimeError, match="StopIteration"):
        await query.collect_async(engine=spmd_engine)


def test_a_failure_stops_the_work_on_the_other_ranks(spmd_comm, spmd_engine):
    def fail_when_all_work():
        if spmd_engine.rank == 1:
            wait_for(all_work)
            raise Broken("in the source")

    all_work = threading.Event()
    endless = Endless(spmd_engine, fail_when_all_work)
    running = endless.query.collect(engine=spmd_engine, background=True)
    wait_for(endless.started)
    spmd_comm.barrier()
    all_work.set()
    with pytest.raises(Exception, match="in the source"):
        running.fetch_blocking()
    endless.wait_until_stopped()


def test_checking_a_huge_source_for_failure_changes_no_answer(spmd_engine):
    spmd_engine._runner.settings = replace(spmd_engine._runner.settings, stoppable_rows=5000)
    table = own_numbers(spmd_engine, 5000)
    queries = [table.count(), table.select(pl.len()), table.filter(pl.col("n") < 7).sum()]
    assert [each.item() for each in pl.collect_all(queries, engine=spmd_engine)] == [
        15_000,
        15_000,
        21,
    ]


@pytest.fixture
def without_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_garbage_collector")
@pytest.mark.parametrize("call", CALLS)
def test_neither_a_cycle_nor_the_error_holds_a_failed_querys_rows(spmd_engine, tmp_path, call):
    comm, errors = spmd_engine.comm, []
    queries = [stage(spmd_engine, tmp_path) for stage in STAGES]
    plain = pl.LazyFrame({"n": range(5000)})
    queries.append(plain.join(queries[3], on="n").group_by("n").len())
    assert_usable(spmd_engine)
    comm.barrier()
    # Held, so that no new frame can take the address of one of these.
    before = {id(frame): frame for frame in frames_with_rows()}
    comm.barrier()
    for query in queries:
        with pytest.raises(tuple(STAGES.values())) as caught:
            CALLS[call](query, spmd_engine)
        errors.append(caught)
    comm.barrier()
    if comm.rank == 0:
        eventually(lambda: all(id(frame) in before for frame in frames_with_rows()))
    comm.barrier()


@pytest.mark.parametrize(
    ("query", "first", "second"),
    [
        (lambda table, other: table.filter(pl.col("n") > (77 if other else 66)), "66", "77"),
        (lambda table, other: table.sort("n") if other else table.head(3), "slice", "sort"),
        (lambda table, other: table.rename({"n": "this" if other else "that"}), "that", "this"),
    ],
)
def test_different_queries_show_where_they_differ(spmd_engine, query, first, second):
    own = query(own_numbers(spmd_engine), spmd_engine.rank == 1)
    with pytest.raises(spmd.CollectiveMismatchError) as caught:
        own.collect(engine=spmd_engine)
    _, *lines = str(caught.value).splitlines()
    by_rank = {line.startswith("  rank 1: "): line for line in lines}
    assert first in by_rank[False]
    assert second in by_rank[True]
    assert_usable(spmd_engine)


def test_a_query_that_one_rank_skips_never_pairs_with_a_later_one(spmd_engine):
    table = own_numbers(spmd_engine)
    with spmd.collective_id_scope(spmd_engine.comm):
        if spmd_engine.rank != 1:
            with pytest.raises(spmd.CollectiveMismatchError, match="rank 1 skipped"):
                table.collect(engine=spmd_engine)
    assert table.collect(engine=spmd_engine).height == 12


def test_a_query_that_a_rank_never_starts_times_out(spmd_comm):
    with spmd.SPMDEngine(spmd_comm, timeout=None) as engine:
        engine.comm._timeout = 0.05
        if engine.rank == 2:
            with pytest.raises(spmd.CollectiveTimeoutError, match="waiting for rank 0, rank 1"):
                on_another_thread(lambda: pl.LazyFrame({"a": [1]}).collect(engine=engine))
        engine.comm._timeout = None
        assert_usable(engine)


@pytest.mark.spmd(ranks=[1, 3])
def test_cancel_on_one_rank_stops_the_query_on_all(spmd_engine):
    endless = Endless(spmd_engine)
    running = endless.query.collect(engine=spmd_engine, background=True)
    wait_for(endless.started)
    spmd_engine.comm.barrier()
    if spmd_engine.rank == spmd_engine.size - 1:
        running.cancel()
    with pytest.raises(spmd.QueryCancelledError, match=f"rank {spmd_engine.size - 1}"):
        running.fetch_blocking()
    endless.wait_until_stopped()
    assert_usable(spmd_engine)


def test_cancel_reaches_a_rank_that_starts_the_query_later(spmd_comm, spmd_engine):
    table = own_numbers(spmd_engine)
    if spmd_engine.rank == 1:
        running = table.collect(engine=spmd_engine, background=True)
        running.cancel()
        with pytest.raises(spmd.QueryCancelledError):
            running.fetch_blocking()
    spmd_comm.barrier()
    if spmd_engine.rank != 1:
        with pytest.raises(spmd.QueryCancelledError):
            table.collect(engine=spmd_engine)


def test_cancel_after_the_end_changes_nothing(spmd_engine):
    running = own_numbers(spmd_engine).collect(engine=spmd_engine, background=True)
    running.fetch_blocking()
    running.cancel()
    assert running.fetch_blocking().height == 12


async def test_a_cancelled_task_stops_the_query_on_all_ranks(spmd_engine):
    endless = Endless(spmd_engine)

    async def run():
        return await endless.query.collect_async(engine=spmd_engine)

    task = asyncio.create_task(run())
    await asyncio.to_thread(wait_for, endless.started)
    spmd_engine.comm.barrier()
    if spmd_engine.rank == 1:
        task.cancel()
    with pytest.raises(
        asyncio.CancelledError if spmd_engine.rank == 1 else spmd.QueryCancelledError
    ):
        await task
    await asyncio.to_thread(endless.wait_until_stopped)
    assert_usable(spmd_engine)


def test_queries_that_fail_to_be_listed_on_one_rank_never_pair_with_later_ones(spmd_engine):
    def queries():
        yield pl.LazyFrame({"a": [1]})
        if spmd_engine.rank == 1:
            raise KeyError("no such table")

    with pytest.raises(KeyError, match="no such table"):
        pl.collect_all(queries(), engine=spmd_engine)
    assert_usable(spmd_engine)
