"""Queries overlap on one engine, in whatever order each rank starts them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import gevent
import polars as pl
import pytest

import polars_spmd as spmd
from tests.collectives.support import PATIENCE, on_another_thread, wait_for
from tests.engine.support import (
    Endless,
    assert_usable,
    fails_on,
    held_table,
    own_numbers,
    rotated,
    until_id_is_taken,
)

pytestmark = pytest.mark.spmd(ranks=[1, 3])

COUNT = 6


def queries_that_need_each_other(engine):
    """None can end until all run at once. Gives each query by its answer, in this rank's order."""
    all_running = threading.Barrier(COUNT)
    queries = {
        answer: held_table(engine, all_running.wait).select(pl.col("n").min() + answer)
        for answer in range(COUNT)
    }
    return dict(rotated(queries.items(), engine.rank))


def test_a_thread_pool(spmd_engine):
    results = {}
    with ThreadPoolExecutor(COUNT) as pool:
        for answer, query in queries_that_need_each_other(spmd_engine).items():
            with until_id_is_taken(spmd_engine):
                results[answer] = pool.submit(query.collect, engine=spmd_engine)
    assert [results[answer].result().item() for answer in range(COUNT)] == [*range(COUNT)]


def test_collect_all_from_a_thread_pool(spmd_engine):
    queries = queries_that_need_each_other(spmd_engine)
    rows = own_numbers(spmd_engine).count()
    results = []
    with ThreadPoolExecutor(COUNT) as pool:
        for query in queries.values():
            with until_id_is_taken(spmd_engine):
                results.append(pool.submit(pl.collect_all, [query, rows], engine=spmd_engine))
    items = [[frame.item() for frame in each.result()] for each in results]
    assert items == [[answer, 4 * spmd_engine.size] for answer in queries]


async def test_asyncio_tasks(spmd_engine):
    async def answer_of(query, answer):
        if answer % 2:
            return (await query.collect_async(engine=spmd_engine)).item()
        (frame,) = await pl.collect_all_async([query], engine=spmd_engine)
        return frame.item()

    queries = queries_that_need_each_other(spmd_engine)
    tasks = [answer_of(query, answer) for answer, query in queries.items()]
    assert await asyncio.gather(*tasks) == [*queries]


def test_greenlets(spmd_engine):
    def answer_of(query, answer):
        if answer % 2:
            return query.collect_async(engine=spmd_engine, gevent=True).get().item()
        return pl.collect_all_async([query], engine=spmd_engine, gevent=True).get()[0].item()

    queries = queries_that_need_each_other(spmd_engine)
    greenlets = [gevent.spawn(answer_of, query, answer) for answer, query in queries.items()]
    assert [each.get() for each in greenlets] == [*queries]
    with pytest.raises(pl.exceptions.InvalidOperationError):
        fails_on(spmd_engine, 0).collect_async(engine=spmd_engine, gevent=True).get()


def test_background_queries_and_batches_under_names(spmd_engine):
    fetch = {}
    for answer, query in queries_that_need_each_other(spmd_engine).items():
        with spmd.collective_id_scope(spmd_engine.comm, f"query {answer}"):
            if answer % 2:
                fetch[answer] = query.collect(engine=spmd_engine, background=True).fetch_blocking
            else:
                fetch[answer] = query.collect_batches(engine=spmd_engine).__next__
    assert [fetch[answer]().item() for answer in range(COUNT)] == [*range(COUNT)]


def test_the_owner_may_fetch_in_any_order_what_it_started_in_one(spmd_engine):
    queries = sorted(queries_that_need_each_other(spmd_engine).items())
    running = [query.collect(engine=spmd_engine, background=True) for _, query in queries]
    for answer in rotated(range(COUNT), spmd_engine.rank):
        assert running[answer].fetch_blocking().item() == answer
        assert running[answer].fetch().item() == answer


def test_equal_queries_at_once_are_each_answered(spmd_engine):
    query = own_numbers(spmd_engine).count()
    with ThreadPoolExecutor(COUNT) as pool:
        counts = pool.map(lambda _: query.collect(engine=spmd_engine).item(), range(20))
    assert [*counts] == [4 * spmd_engine.size] * 20


def test_a_short_query_does_not_wait_for_a_long_one(spmd_engine):
    endless = Endless(spmd_engine)
    running = endless.query.collect(engine=spmd_engine, background=True)
    wait_for(endless.started)
    assert_usable(spmd_engine)
    assert running.fetch() is None
    spmd_engine.comm.barrier()
    running.cancel()


@pytest.mark.spmd(2, timeout=None)
@pytest.mark.timeout(300)
def test_hundreds_of_queries_wait_without_a_thread_each(spmd_engine):
    table = own_numbers(spmd_engine, 1)
    numbers = rotated(range(400), spmd_engine.rank)

    def submit():
        queries = (table.select(pl.col("n") + number) for number in numbers)
        return [query.collect(engine=spmd_engine, background=True) for query in queries]

    with ThreadPoolExecutor(1) as pool:
        if spmd_engine.rank == 0:
            running = pool.submit(submit).result()
            assert threading.active_count() < 100
        spmd_engine.comm.barrier()
        if spmd_engine.rank == 1:
            running = pool.submit(submit).result()
    assert [each.fetch_blocking()["n"][0] for each in running] == numbers


@pytest.mark.spmd(3)
def test_engines_on_overlapping_communicators(spmd_comm):
    """Three pairs in a ring: each rank has two engines, and starts on them in its own order."""
    pairs = [spmd_comm.split(None if spmd_comm.rank == absent else 0) for absent in range(3)]
    engines = {absent: spmd.SPMDEngine(pair) for absent, pair in enumerate(pairs) if pair}
    both_running = threading.Barrier(2)
    running = {}
    for absent, engine in rotated(engines.items(), spmd_comm.rank):
        query = held_table(engine, both_running.wait).select(pl.col("n") + 10 * absent)
        running[absent] = query.collect(engine=engine, background=True)
    for absent, each in running.items():
        assert each.fetch_blocking()["n"].to_list() == [10 * absent, 10 * absent + 1]
    for engine in engines.values():
        engine.close()


def with_udf(table, offset):
    return table.select(
        pl.col("n").map_batches(lambda n: n + offset, pl.Int64, is_elementwise=True)
    )


CALLS_WITHOUT_A_FINGERPRINT = {
    "UDF": lambda engine, table: with_udf(table, 0).collect(engine=engine),
    "background UDF": lambda engine, table: (
        with_udf(table, 0).collect(engine=engine, background=True).fetch_blocking()
    ),
    "execute": lambda engine, table: table.execute(engine=engine).lazy().collect(engine=engine),
    "collect_local": lambda engine, table: pl.concat(
        engine.comm.allgather(engine.collect_local(table))
    ),
    "partitioned": lambda engine, _: own_numbers(engine).collect(engine=engine),
}


@pytest.mark.parametrize("call", CALLS_WITHOUT_A_FINGERPRINT)
def test_what_is_not_self_describing_needs_a_named_scope_off_the_owner(spmd_engine, call):
    table = own_numbers(spmd_engine)

    def run():
        return CALLS_WITHOUT_A_FINGERPRINT[call](spmd_engine, table)

    def run_named():
        with spmd.collective_id_scope(spmd_engine.comm, "job"):
            return run()

    with pytest.raises(spmd.ScopeError, match=r"collective_id_scope\(comm, name="):
        on_another_thread(run)
    assert on_another_thread(run_named)["n"].to_list() == [*range(4 * spmd_engine.size)]


def test_names_tell_udfs_apart_that_look_alike(spmd_engine):
    table = own_numbers(spmd_engine, 1)

    def run(offset):
        with spmd.collective_id_scope(spmd_engine.comm, f"offset {offset}"):
            return with_udf(table, offset).collect(engine=spmd_engine)["n"].to_list()

    results = {}
    with ThreadPoolExecutor(COUNT) as pool:
        for offset in rotated(range(COUNT), spmd_engine.rank):
            with until_id_is_taken(spmd_engine):
                results[offset] = pool.submit(run, offset)
    for offset, result in results.items():
        assert result.result(PATIENCE) == [*range(offset, offset + spmd_engine.size)]
