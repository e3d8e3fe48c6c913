"""Planning work is counted in function calls, which unlike time does not vary between runs."""

import cProfile
import os
import pstats

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.support.ranks import on_ranks

c = pl.col
# More than Python's recursion limit. The long check takes 5,000.
COLUMNS = int(os.environ.get("SPMD_TEST_COLUMNS", 1200))


def chain(size):
    query = pl.LazyFrame({"a": range(10), "b": range(10)})
    for step in range(size // 2):
        query = query.with_columns(c("a") + 1).filter(c("b") > -step)
    return query


def concat(size):
    return pl.concat([pl.LazyFrame({"a": [part, part]}) for part in range(size)])


def wide(size):
    table = pl.LazyFrame({f"c{column}": [1, column, 3] for column in range(size)})
    return table.with_columns(pl.all().cum_sum()).select((pl.all() - pl.all().mean()).abs().max())


LARGE = [(chain, 2000), (concat, 2000), (wide, COLUMNS)]


@pytest.mark.parametrize("build", [build for build, _ in LARGE])
def test_planning_grows_in_proportion(build):
    def calls(size):
        query = build(size)
        with spmd.SPMDEngine() as engine, cProfile.Profile() as profile:
            engine.explain(query)
        return pstats.Stats(profile).total_calls

    assert calls(600) < 4.4 * calls(150)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("build", "size"), LARGE)
def test_large_plans_run(build, size):
    query = build(size)
    for result in on_ranks(
        lambda engine: query.collect(engine=engine), 2, local_engine="in-memory"
    ):
        assert_frame_equal(result, query.collect(engine="in-memory"))
