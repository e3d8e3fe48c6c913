"""What holds for every engine that is shared. Each case runs on every rank, or on a driver.

They need an engine of 3 ranks with `LIMIT` bytes each, and a folder that all of them see.
"""

import gc
import io
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.engine.remote.support import gated, wait_until

LIMIT = 32 << 20
ID = pl.col("id")
FEW = pl.LazyFrame({"id": [1, 2, 3]})
CASES = []


def case(function):
    CASES.append(function)
    return function


def numbers(count):
    return pl.select(id=pl.int_range(count), key=pl.int_range(count) * 7919 % 50_000).lazy()


def filling(fraction):
    """A query for so much of `LIMIT` in all, from few enough rows to be sent quickly."""
    count = int(LIMIT * fraction) // 8 // 6000
    many = pl.LazyFrame({"id": range(6000)}).join(pl.LazyFrame({"n": range(count)}), how="cross")
    return many.select(ID * count + pl.col("n"))


def together(engine):
    """Keeps thread ranks in step. A driver has nobody to wait for."""
    if isinstance(engine, spmd.SPMDEngine):
        engine.comm.barrier()


def once(engine, action):
    together(engine)
    if getattr(engine, "rank", 1) == 1:
        action()


def states(engine):
    return dict(engine.queries().group_by("state").len().rows())


def rows_sent(engine, name):
    """By the query of that name, but for its result. A rank other than 0 sees only its own."""
    steps = engine.profiles().filter(name=name)
    assert steps.height
    return steps.filter(~pl.col("description").str.contains("the result|first rows"))[
        "sent_rows"
    ].sum()


def pools(engine):
    if isinstance(engine, spmd.SPMDEngine):
        return [engine._runner.pool.statistics()]
    return engine.run(lambda rank: rank._runner.pool.statistics())


def by_rank(lf, engine):
    """`lf` with the rank of each row."""
    schema = {**lf.collect_schema(), "rank": pl.Int32}
    tagged = spmd.map_partitions(
        lf, lambda df, comm: df.with_columns(rank=comm.rank), schema=schema
    )
    return tagged.collect(engine=engine)


def holding(fraction, folder):
    """Each rank holds that much of its pool until the file `open` is there."""

    def hold(df, comm):
        comm.barrier()
        (folder / "reached").touch()
        wait_until((folder / "open").exists)
        return df.select(pl.len())

    rows = spmd.repartition(filling(3 * fraction).with_columns(ID + 1), to=ID % 3)
    return spmd.map_partitions(rows, hold, schema={"len": pl.UInt32})


@case
def an_export_succeeds_beside_a_runaway_join(engine, folder):
    ones = pl.LazyFrame({"key": [1] * 30_000, "id": range(30_000)})
    export = filling(0.3)
    for turn in range(3):
        named = engine.with_options(name="runaway")
        runaway = ones.join(ones, on="key").collect(engine=named, background=True)
        export.sort("id").sink_parquet(folder / f"{turn}.parquet", engine=engine)
        assert (
            export.collect(engine=engine).height
            == pl.read_parquet(folder / f"{turn}.parquet").height
        )
        with pytest.raises(spmd.SPMDError, match=r"(?s)memory.*'runaway'"):
            runaway.fetch_blocking()


@case
def the_largest_holder_is_the_first_to_fail(engine, folder):
    hog = holding(0.9, folder).collect(engine=engine.with_options(name="hog"), background=True)
    wait_until((folder / "reached").exists)
    assert engine.queries()["memory_bytes"].item() > 0.85 * LIMIT
    within_its_share, beyond = filling(0.3), filling(0.6)
    assert_frame_equal(
        within_its_share.collect(engine=engine).sort("id"), within_its_share.collect().sort("id")
    )
    assert engine.queries()["name"].to_list() == ["hog"]
    # A driver's ranks each hold only a third of a result.
    beyond = beyond if isinstance(engine, spmd.SPMDEngine) else spmd.repartition(beyond, to=0)
    assert beyond.collect(engine=engine).height == beyond.collect().height
    with pytest.raises(spmd.SPMDError, match=r"'hog' was stopped.*'hog' holds the most"):
        hog.fetch_blocking()
    once(engine, (folder / "open").touch)


@case
def a_query_keeps_to_its_own_memory_limit(engine, folder):
    small, rows = engine.with_options(name="small", memory_limit="1MiB"), filling(0.3)
    with pytest.raises(spmd.SPMDError, match=r"its query's memory_limit is 1.0 MiB"):
        rows.collect(engine=small)
    ends = rows.sort("id", descending=True).select(ID.diff().max())
    assert ends.collect(engine=small).item() == -1
    assert engine.profiles().filter(name="small", status="done")["spilled_bytes"].sum() > 0


@case
def results_of_execute_spill_and_are_freed(engine, folder):
    gc.collect()
    wait_until(lambda: all(each.used == each.open_files == 0 for each in pools(engine)))
    queries = [*(filling(0.6).select(ID + at) for at in range(8)), filling(4)]
    results = [each.execute(engine=engine) for each in queries]
    assert all(0 < each.used <= LIMIT / 2 and each.open_files for each in pools(engine))
    summary = ID.sum().alias("sum"), ID.max()
    for at, query in enumerate(queries):
        total = results[at].lazy().select(summary).collect(engine=engine)
        assert_frame_equal(total, query.select(summary).collect())
    del results
    wait_until(lambda: all(each.used == each.open_files == 0 for each in pools(engine)))


@case
def each_of_80_queries_has_its_true_state_and_a_higher_priority_starts_at_once(engine, folder):
    batch, query = engine.with_options(name="batch"), gated(FEW, folder)
    running = [query.collect(engine=batch, background=True) for _ in range(80)]
    wait_until(lambda: states(engine) == {"running": 32, "queued": 48})
    listed = engine.queries()
    assert listed.columns == ["query", "name", "state", "seconds", "memory_bytes"]
    assert (listed["query"].n_unique(), set(listed["name"])) == (80, {"batch"})

    assert FEW.sum().collect(engine=engine.with_options(priority=1)).item() == 6
    with pytest.raises(spmd.QueryCancelledError, match=r"time_limit of 0.05 s.*still queued"):
        FEW.sum().collect(engine=engine.with_options(time_limit=0.05))
    assert states(engine) == {"running": 32, "queued": 48}
    active = listed.filter(state="running")["query"]
    assert set(active) <= set(engine.profiles().filter(name="batch")["query"])

    once(engine, lambda: [engine.cancel(each) for each in listed["query"][[0, -1]]])
    for cancelled in (running.pop(0), running.pop()):
        with pytest.raises(spmd.QueryCancelledError, match="the query 'batch' was cancelled"):
            cancelled.fetch_blocking()
    once(engine, (folder / "open").touch)
    assert [each.fetch_blocking().height for each in running] == [3] * 78
    assert engine.queries().is_empty()


@case
def of_two_equal_queries_only_the_cancelled_one_fails(engine, folder):
    query, running = gated(FEW, folder), {}

    def start(name):
        running[name] = query.collect(engine=engine.with_options(name=name), background=True)

    for name in ["kept", "dropped"][:: -1 if getattr(engine, "rank", 0) % 2 else 1]:
        (caller := threading.Thread(target=start, args=[name])).start()
        caller.join()
    once(engine, lambda: engine.cancel("dropped"))
    with pytest.raises(spmd.QueryCancelledError, match="'dropped' was cancelled"):
        running["dropped"].fetch_blocking()
    once(engine, (folder / "open").touch)
    assert_frame_equal(running["kept"].fetch_blocking(), FEW.collect())


@case
def a_time_limit_ends_a_sink_and_leaves_no_file(engine, folder):
    limited = engine.with_options(name="slow").with_options(time_limit=0.3)
    with pytest.raises(spmd.QueryCancelledError, match=r"'slow' was cancelled at its time_limit"):
        gated(FEW, folder).sink_parquet(folder / "out.parquet", engine=limited)
    once(engine, (folder / "open").touch)
    assert FEW.sum().collect(engine=engine.with_options(time_limit=60)).item() == 6
    assert not (folder / "out.parquet").exists()


@case
def results_that_are_grouped_alike_are_joined_in_place(engine, folder):
    rows = numbers(200_000)
    sums, tops = rows.group_by("key").agg(ID.sum()), rows.group_by("key").agg(top=ID.max())
    kept = [each.execute(engine=engine).lazy() for each in (sums, tops)]
    in_order = kept[0].join(kept[1].filter(pl.col("key") < 900), on="key", maintain_order="left")
    for name, query in [("ordered", in_order), ("few", kept[0].join(in_order, on="key"))]:
        assert query.collect(engine=engine.with_options(name=name)).height == 900
        assert rows_sent(engine, name) == 0
    for name, how in [("inner", "inner"), ("full", "full")]:
        joined = (
            kept[0].join(kept[1], on="key", how=how).collect(engine=engine.with_options(name=name))
        )
        assert_frame_equal(
            joined, sums.join(tops, on="key", how=how).collect(), check_row_order=False
        )
        assert rows_sent(engine, name) == 0


@case
def a_sorted_result_is_not_sorted_again(engine, folder):
    query = numbers(100_000).sort("key", "id", descending=[True, False])
    kept = query.execute(engine=engine).lazy().rename({"key": "k"}).filter(ID % 3 > 0)
    again = kept.sort("k", descending=True, maintain_order=True)
    expected = query.rename({"key": "k"}).filter(ID % 3 > 0).collect()
    assert_frame_equal(again.collect(engine=engine.with_options(name="again")), expected)
    assert rows_sent(engine, "again") == 0
    for other in (kept.sort("k", "id"), kept.with_columns(-pl.col("k")).sort("k", descending=True)):
        assert "range shuffle" in engine.explain(other)


@case
def repartition_places_rows(engine, folder):
    rows = numbers(30_001)
    expected = rows.collect()
    to = by_rank(spmd.repartition(rows, to=pl.col("key") % 2 * 2), engine)
    assert_frame_equal(
        to, expected.with_columns(rank=(pl.col("key") % 2 * 2).cast(pl.Int32)).sort("rank", "id")
    )
    even = by_rank(spmd.repartition(rows.filter(ID < 100)), engine)
    assert_frame_equal(even.drop("rank"), expected.head(100))
    assert sorted(even["rank"].unique_counts()) == [33, 33, 34]

    keyed = spmd.repartition(rows.with_columns(ID % 1000), "id")
    assert by_rank(keyed, engine).select(pl.col("rank").n_unique().over("id").max()).item() == 1
    kept = keyed.execute(engine=engine).lazy()
    joined = kept.join(kept.group_by("id").agg(most=pl.col("key").max()), on="id")
    assert joined.collect(engine=engine.with_options(name="keyed")).height == 30_001
    assert rows_sent(engine, "keyed") == 0
    with pytest.raises(spmd.SPMDError, match="`to` gives 3 for a row, but the ranks are 0 to 2"):
        spmd.repartition(rows, to=ID // 10_000).collect(engine=engine)


@case
def a_step_is_refused_where_one_process_would_have_to_run_it(engine, folder):
    def step(rows):
        return spmd.map_partitions(rows, lambda df, comm: df, schema={"id": pl.Int64})

    once(engine, lambda: FEW.collect().write_parquet(folder / "few.parquet"))
    together(engine)
    with open(folder / "few.parquet", "rb") as file:
        for query in (step(FEW).sink_csv(io.BytesIO(), lazy=True), step(pl.scan_parquet(file))):
            with pytest.raises(spmd.SPMDError, match="map_partitions has to call"):
                query.collect(engine=engine)


@case
def a_failing_step_is_one_error_and_the_engine_goes_on(engine, folder):
    def step(fault):
        def fn(df, comm):
            if comm.rank == 1:
                return fault(comm) or df
            return df.with_columns(ID + comm.allreduce(df.height))

        return spmd.map_partitions(FEW, fn, schema={"id": pl.Int64}).collect(engine=engine)

    with pytest.raises(ZeroDivisionError, match="Raised on rank 1"):
        step(lambda comm: 1 / 0)
    with pytest.raises(spmd.CollectiveMismatchError, match="rank 1: barrier"):
        step(lambda comm: comm.barrier())
    with pytest.raises(spmd.CollectiveMismatchError, match="rank 1 skipped"):
        step(lambda comm: None)
    assert step(lambda comm: comm.allreduce(0) and None).height == 3
