"""Many users' queries on one `SPMDEngine`: options, names, priorities and memory."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.streaming.dsl.batch_steps import waiting_for
from polars_spmd.streaming.runtime import time_slicing
from tests.collectives.support import PATIENCE, eventually, on_another_thread, tuned
from tests.engine import sharing
from tests.engine.sharing import FEW, ID, LIMIT, filling
from tests.engine.support import assert_usable, held_table, own_numbers
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("case", sharing.CASES)
def test_case(case, tmp_path):
    on_ranks(lambda engine: case(engine, tmp_path), 3, "unforced", memory_limit=LIMIT)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"name": 7}, TypeError),
        ({"time_limit": "5s"}, TypeError),
        ({"time_limit": 0}, ValueError),
        ({"time_limit": float("nan")}, ValueError),
        ({"memory_limit": 4}, ValueError),
        ({"memory_limit": "much"}, ValueError),
        ({"priority": 1.5}, TypeError),
        ({"priority": 1 << 70}, ValueError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must"):
        on_ranks(lambda engine: engine.with_options(**options), 1)


def test_options_that_are_not_given_stay():
    def work(engine):
        first = engine.with_options(name="a", time_limit=5, memory_limit="1MiB", priority=3)
        options = (first.with_options(name="b"), first.with_options(priority=0), engine)
        return [tuple(vars(each._query_options).values()) for each in options]

    assert on_ranks(work, 1) == [[("b", 5, 1 << 20, 3), ("a", 5, 1 << 20, 0), (None,) * 3 + (0,)]]


@pytest.mark.parametrize("option", ["priority", "memory_limit"])
def test_ranks_must_agree_on(option):
    def work(engine):
        with pytest.raises(spmd.CollectiveMismatchError, match=option):
            FEW.collect(engine=engine.with_options(**{option: (1 + engine.rank) << 20}))
        # Each may have its own time, as from a deadline.
        return FEW.collect(engine=engine.with_options(time_limit=60 + engine.rank)).height

    assert on_ranks(work, 2) == [3, 3]


def test_a_name_lets_any_thread_make_any_call_and_shows_in_errors():
    def work(engine):
        named, table = engine.with_options(name="a\x1b[2J"), own_numbers(engine)
        kept = on_another_thread(lambda: table.execute(engine=named).lazy())
        assert on_another_thread(lambda: named.collect_local(kept)).height == 4
        with pytest.raises(TypeError, match="expected a LazyFrame"):
            named.collect_local(table if engine.rank else None)
        with pytest.raises(pl.exceptions.ColumnNotFoundError, match=r"query 'a\\x1b\[2J'"):
            table.select("missing").collect(engine=named)
        assert set(engine.profiles()["name"]) == {r"a\x1b[2J"}

    on_ranks(work, 2)


def test_two_threads_cannot_share_a_name_for_queries_that_could_be_swapped():
    def work(engine):
        def start(*frames):
            """Rank 0 has planned both before rank 1 begins."""
            if engine.rank:
                engine.comm.barrier()
            run = [partial(each.head(1).collect, engine=named, background=True) for each in frames]
            running = [*map(on_another_thread, run[:: -1 if engine.rank else 1])]
            if not engine.rank:
                eventually(lambda: all(each._digest for each in engine._unfinished.all()))
                engine.comm.barrier()
            return running

        named = engine.with_options(name="shared")
        assert [each.fetch_blocking().item() for each in start(FEW, FEW)] == [1, 1]
        for each in start(FEW, pl.LazyFrame({"id": [3, 2, 1]})):
            with pytest.raises(spmd.ScopeError, match="'shared' was started on two threads"):
                each.fetch_blocking()

    on_ranks(work, 2)


def test_a_time_limit_ends_the_wait_for_a_late_rank():
    gave_up = threading.Event()

    def work(engine):
        if engine.rank == 1:
            assert gave_up.wait(PATIENCE)
        with pytest.raises(spmd.QueryCancelledError, match="until all ranks had started it"):
            FEW.collect(engine=engine.with_options(time_limit=0.05))
        gave_up.set()
        assert_usable(engine)

    on_ranks(work, 2)


def test_a_sink_that_one_rank_has_cancelled_is_no_error_at_closing(tmp_path):
    release = threading.Event()

    def work(engine):
        sink = held_table(engine, release.wait).sink_parquet(tmp_path / "out", lazy=True)
        sink.collect(engine=engine.with_options(name="sink"), background=True)
        if engine.rank == 1:
            engine.cancel("nobody")
            engine.cancel("sink")
        eventually(lambda: engine.queries().is_empty())
        release.set()

    on_ranks(work, 2)
    assert not (tmp_path / "out").exists()


def test_queued_queries_start_by_priority(monkeypatch):
    monkeypatch.setattr(launch, "_settings", tuned(max_running_queries=1))
    release = threading.Event()

    def work(engine):
        order, table = [], held_table(engine, release.wait)
        running = [table.collect(engine=engine.with_options(priority=9), background=True)]
        eventually(lambda: engine.queries()["state"].to_list() == ["running"])
        for priority in [-1, 5, 0, 7][:: -1 if engine.rank else 1]:
            note = lambda df, _, priority=priority: order.append(priority) or df  # noqa: E731
            step = spmd.map_partitions(FEW, note, schema={"id": pl.Int64})
            named = engine.with_options(name=str(priority), priority=priority)
            running.append(step.collect(engine=named, background=True))
        coordinator = engine.comm._endpoint.channel._coordinator
        eventually(lambda: engine.rank or len(coordinator._queries._queued) == 4)
        engine.comm.barrier()
        release.set()
        assert [each.fetch_blocking().height for each in running] == [2, 3, 3, 3, 3]
        return order

    assert on_ranks(work, 2) == [[7, 5, 0, -1]] * 2


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_lower_priority_pauses_only_while_the_higher_one_computes(monkeypatch, is_busy):
    monkeypatch.setattr(time_slicing, "_IDLE_LOAD", 0 if is_busy else 1e9)
    monkeypatch.setattr(time_slicing, "_IDLE_SECONDS", 0.05)
    monkeypatch.setattr(time_slicing, "_LONGEST_PAUSE", PATIENCE)
    reached, release = threading.Event(), threading.Event()

    def hold(df, _comm):
        reached.set()
        assert release.wait(PATIENCE)
        return df

    def work(engine):
        step = spmd.map_partitions(FEW, hold, schema={"id": pl.Int64})
        high = step.collect(engine=engine.with_options(priority=1), background=True)
        assert reached.wait(PATIENCE)
        low = FEW.sum().collect(engine=engine, background=True)
        if is_busy:
            eventually(lambda: engine._runner.time_slicer.paused)
            assert low.fetch() is None
            release.set()
        assert low.fetch_blocking().item() == 6
        release.set()
        assert high.fetch_blocking().height == 3

    on_ranks(work, 1)


def test_a_paused_fragment_leaves_polars_threads_free():
    waiting, release = threading.Semaphore(0), threading.Event()
    frame = waiting_for(FEW, lambda: waiting.release() or release.wait(PATIENCE)).sum()
    with ThreadPoolExecutor(count := pl.thread_pool_size() + 1) as pool:
        paused = [pool.submit(frame.clone().collect, engine="streaming") for _ in range(count)]
        assert all(waiting.acquire(timeout=PATIENCE) for _ in paused)
        assert FEW.select(ID.max()).collect(engine="streaming").item() == 3
        assert not any(each.done() for each in paused)
        release.set()
    assert [each.result().item() for each in paused] == [6] * count


def test_a_cached_result_makes_way_for_a_query():
    def work(engine):
        kept, pool = filling(0.45).execute(engine=engine).lazy(), engine._runner.pool
        assert (pool.statistics().open_files, pool.evictable > 0.4 * LIMIT) == (0, True)
        assert filling(0.9).collect(engine=engine).height
        eventually(lambda: pool.statistics().used == 0)
        return kept.select(ID.sum()).collect(engine=engine).item()

    expected = filling(0.45).select(ID.sum()).collect().item()
    assert on_ranks(work, 1, memory_limit=LIMIT) == [expected]


def test_a_cached_result_that_cannot_spill_stays(tmp_path, caplog):
    def work(engine):
        kept = filling(0.45).execute(engine=engine).lazy()
        (tmp_path / "spill").touch()
        with pytest.raises(spmd.SPMDError, match="cannot create a spill file"):
            filling(0.3).execute(engine=engine)
        return kept.collect(engine=engine).height

    options = {"memory_limit": LIMIT, "spill_dir": tmp_path / "spill"}
    assert on_ranks(work, 1, **options) == [filling(0.45).collect().height]
    assert "stays in memory" in caplog.text


def test_a_small_result_does_not_keep_a_large_table_alive():
    def work(engine):
        values = np.arange(100_000)
        is_freed, rows = (
            weakref.finalize(values, int),
            engine.partitioned(pl.DataFrame({"n": values})),
        )
        few = rows.execute(engine=engine).lazy().head(3).execute(engine=engine)
        del values, rows
        eventually(lambda: not is_freed.alive and engine._runner.pool.statistics().used == 24)
        return few.lazy().collect(engine=engine)["n"].to_list()

    assert on_ranks(work, 1) == [[0, 1, 2]]


def test_a_loop_of_execute_holds_only_its_last_result():
    def work(engine):
        table, plans = own_numbers(engine, 10_000), set()
        for _ in range(30):
            table = table.with_columns(pl.col("n") + 1).execute(engine=engine).lazy()
            eventually(lambda: engine._runner.pool.statistics().used == 80_000)
            plans.add(engine.explain(table))
        return len(plans), table.min().collect(engine=engine).item()

    assert on_ranks(work, 2) == [(1, 30)] * 2


def test_collect_all_of_no_queries_gives_no_frames():
    assert on_ranks(lambda engine: pl.collect_all([], engine=engine), 2) == [[], []]
