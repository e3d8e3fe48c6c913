"""Hot keys and slow ranks."""

import threading
from collections import Counter

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.runtime.context import ExecutionContext
from tests.support.ranks import on_ranks

c = pl.col
ROWS = 30_000
SHUFFLED = {"join_strategy": "shuffle", "batch_rows": 500, "hot_key_rows": 100}


def skewed(hot):
    """Nine rows in ten have the hot key."""
    key = pl.when(c("x") % 10 > 0).then(pl.lit(hot, pl.Int64)).otherwise("x")
    return pl.select(x=pl.int_range(ROWS)).with_columns(k=key).lazy()


def assert_balanced(query, settings):
    shares = on_ranks(lambda engine: engine.collect_local(query), 3, "by size", settings)
    assert_frame_equal(pl.concat(shares), query.collect(), check_row_order=False)
    assert max(map(len, shares)) <= 1.3 * sum(map(len, shares)) / 3


@pytest.mark.parametrize("hot_side", ["left", "right"])
@pytest.mark.parametrize("how", ["inner", "left", "right", "full"])
def test_a_join_spreads_a_hot_key(how, hot_side):
    unique = pl.select(k=pl.int_range(0, 4000, 4), y=1).lazy()
    left, right = (skewed(8), unique) if hot_side == "left" else (unique, skewed(8))
    assert_balanced(left.join(right, on="k", how=how), SHUFFLED)


@pytest.mark.parametrize(("how", "hot"), [("semi", 8), ("anti", 9), ("left", None), ("full", None)])
def test_a_join_spreads_hot_rows_that_need_no_partner(how, hot):
    others = pl.LazyFrame({"k": [*range(0, 4000, 4), 8, None]})
    assert_balanced(skewed(hot).join(others, on="k", how=how), SHUFFLED)


def test_a_udf_runs_once_on_a_side_that_stays_in_place():
    seen = []
    totals = pl.select(k=pl.int_range(300)).lazy().group_by("k").len()
    totals = totals.with_columns(c("k").map_elements(lambda k: seen.append(k), pl.Int8).alias("y"))
    query = totals.join(skewed(8), on="k", how="full")
    on_ranks(lambda engine: engine.collect_local(query), 3, "by size", SHUFFLED)
    assert sorted(seen) == list(range(300))


def test_an_aggregation_sends_a_hot_key_once_from_each_rank(sent):
    rows = skewed(8).with_columns(k=pl.when(c("x") % 2 == 0).then("x").otherwise(-1)).collect()
    query = rows.lazy().group_by("k").agg(total=c("x").sum()).select(c("total").max())
    on_ranks(lambda engine: query.collect(engine=engine), 3, "sampled", {"sample_rows": 1000})
    assert sum((frame["k"] == -1).sum() for frame in sent if "k" in frame.columns) == 3


AGGREGATIONS = {
    "global": lambda rows: rows.select(c("y").sum(), pl.len()),
    "grouped": lambda rows: rows.group_by(c("x") % 3).agg(c("y").mean()).sort("x"),
    "unique": lambda rows: rows.select(c("y") % 5).unique().sort("y"),
}


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_idle_ranks_take_the_unread_rows_of_a_slow_one(name, tmp_path):
    """Rank 1 is held in its first portions until the others have read every other row."""
    table = pl.select(x=pl.int_range(3600))
    table.write_parquet(tmp_path / "table", row_group_size=100)
    seen, lock, rest_is_read = Counter(), threading.Lock(), threading.Event()

    def work(engine):
        @spmd.rank_local
        def slow_on_rank_1(values):
            with lock:
                seen.update((engine.rank, value) for value in values)
                if sum(rank != 1 for rank, _ in seen) >= 3400:
                    rest_is_read.set()
            return values

        query = pl.scan_parquet(tmp_path / "table")
        query = query.with_columns(
            y=c("x").map_batches(slow_on_rank_1, pl.Int64, is_elementwise=True)
        )
        return AGGREGATIONS[name](query).collect(engine=engine)

    collect = ExecutionContext.collect

    def held(context, frame):
        # Here, and not in the function, where it would take a thread of Polars from all ranks.
        assert context.rank != 1 or rest_is_read.wait(30)
        return collect(context, frame)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExecutionContext, "collect", held)
        results = on_ranks(work, 3, "stealing")
    assert_frame_equal(results[1], AGGREGATIONS[name](table.lazy().with_columns(y="x")).collect())
    assert sorted(value for _, value in seen.elements()) == list(range(3600))
    assert sum(rank == 1 for rank, _ in seen) <= 200
