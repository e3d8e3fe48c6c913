"""A UDF's work reaches all ranks, in order, however small or uneven its input is."""

import os
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.exchange import balancing

RANKS = 3
ROWS = pl.select(id=pl.int_range(600)).with_columns(text=pl.col("id").cast(pl.String))


@pytest.fixture(autouse=True)
def steals_at_once(monkeypatch):
    monkeypatch.setattr(balancing, "_QUICK_WORK", 0)


def on_ranks(build, **options):
    def work(comm):
        with spmd.SPMDEngine(comm, fallback="raise", **options) as engine:
            return build(engine).collect(engine=engine)

    return spmd.run_threads(work, RANKS)[0]


def rank_of(engine):
    rank = engine.rank
    return pl.col("id").map_elements(spmd.rank_local(lambda _: rank), pl.Int64).alias("rank")


@pytest.mark.parametrize(
    "source",
    [
        lambda path: ROWS.head(RANKS).lazy(),
        lambda path: pl.scan_parquet(path / "one row group"),
        lambda path: pl.scan_csv(path / "text"),
        lambda path: pl.scan_parquet(path / "one row group").head(9),
        lambda path: pl.scan_parquet(path / "one row group").filter(pl.col("id") >= 590),
        lambda path: ROWS.lazy().group_by(pl.col("id") % 7).len().sort("id"),
    ],
)
def test_few_rows_reach_every_rank_and_keep_their_order(tmp_path, source):
    ROWS.write_parquet(tmp_path / "one row group")
    ROWS.write_csv(tmp_path / "text")
    result = on_ranks(lambda engine: source(tmp_path).with_columns(rank_of(engine)))
    assert set(result["rank"]) == {*range(RANKS)}
    assert_frame_equal(result.drop("rank"), source(tmp_path).collect())


@pytest.mark.parametrize("step", ["with_columns", "filter", "batches"])
@pytest.mark.parametrize("memory_limit", [None, "1MiB"])
def test_others_take_the_rows_of_a_rank_that_is_held_up(step, memory_limit, monkeypatch):
    """Rank 0 does not begin until the last of its rows has been computed."""
    last, compute = threading.Event(), balancing._BalancedRun.compute

    def held_up(run, send):
        assert run._context.rank or last.wait(30)
        compute(run, send)

    def is_odd(value):
        if value == ROWS.height // RANKS - 1:
            last.set()
        return value % 2 == 1

    odd = pl.col("id").map_elements(is_odd, pl.Boolean)
    if step == "batches":
        each = lambda ids: pl.Series([is_odd(value) for value in ids])  # noqa: E731
        odd = pl.col("id").map_batches(each, pl.Boolean, is_elementwise=True)
    query = ROWS.lazy().filter(odd) if step == "filter" else ROWS.lazy().with_columns(odd=odd)
    monkeypatch.setattr(balancing._BalancedRun, "compute", held_up)
    assert_frame_equal(on_ranks(lambda _: query, memory_limit=memory_limit), query.collect())


def test_each_row_is_computed_once():
    seen = []
    logged = pl.col("id").map_elements(lambda value: seen.append(value) or value, pl.Int64)
    on_ranks(lambda _: ROWS.lazy().filter(pl.col("id") % 5 > 0).select(logged.sum()))
    assert sorted(seen) == [each for each in range(600) if each % 5]


def test_rows_that_the_user_has_placed_stay_with_a_rank_local_function():
    def build(engine):
        own = ROWS if engine.rank == 1 else ROWS.clear()
        return engine.partitioned(own).select(rank_of(engine))

    assert set(on_ranks(build)["rank"]) == {1}


def test_results_return_to_the_rank_on_which_the_user_has_placed_the_rows():
    def work(comm):
        own = ROWS if comm.rank == 1 else ROWS.head(2)
        digits = pl.col("id").map_elements(lambda value: len(str(value)), pl.Int64)
        with spmd.SPMDEngine(comm) as engine:
            result = engine.collect_local(engine.partitioned(own).with_columns(digits=digits))
        assert_frame_equal(result, own.with_columns(digits=digits))

    spmd.run_threads(work, RANKS)


@pytest.mark.skipif(IS_POLARS_1, reason="it calls the function on all rows")
def test_a_function_is_spared_the_rows_that_when_rules_out():
    texts = pl.LazyFrame({"text": ["12"] * 30 + ["n/a"] * 2970})
    parsed = pl.col("text").map_elements(lambda text: int(text.strip()), pl.Int64)
    query = texts.select(pl.when(pl.col("text") != "n/a").then(parsed).sum())
    assert on_ranks(lambda _: query).item() == query.collect().item() == 360


def test_rows_behind_a_head_need_not_be_computed():
    def work(comm):
        udf = pl.col("id").map_elements(lambda value: bool(value + os.getpid()), pl.Boolean)
        queries = [ROWS.lazy().filter(udf).head(3), ROWS.lazy().filter(udf).sort("text").head(3)]
        with spmd.SPMDEngine(comm) as engine:
            return ["balancing" in engine.explain(each) for each in queries]

    assert spmd.run_threads(work, 1) == [[False, True]]
