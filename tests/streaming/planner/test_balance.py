"""Queries that could leave all the work to one rank without falling back."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support.ranks import on_ranks

c = pl.col
TABLE = pl.select(x=pl.int_range(6000)).with_columns(k=c("x") % 30).lazy()
SMALL = pl.LazyFrame({"x": range(0, 6000, 10)})

QUERIES = {
    "rolling by key": TABLE.rolling("x", period="90i", group_by="k").agg(n=pl.len()),
    "map_groups": TABLE.group_by("k", maintain_order=True).map_groups(lambda rows: rows, None),
    "cross join": SMALL.join(SMALL, how="cross"),
}


@pytest.mark.parametrize("name", QUERIES)
def test_the_result_is_spread(name):
    shares = on_ranks(lambda engine: engine.collect_local(QUERIES[name]), strategy="unforced")
    assert_frame_equal(pl.concat(shares), QUERIES[name].collect(), check_row_order=False)
    assert max(map(len, shares)) < 1.5 * sum(map(len, shares)) / 3


FEW_ROWS_MOVE = {
    "row numbers": (
        TABLE.with_columns(n=pl.int_range(1, pl.len() + 1), k=pl.repeat(1, pl.len())),
        0,
    ),
    "as-of from a few rows": (SMALL.gather_every(200).join_asof(TABLE, on="x"), 20),
    "filtered as-of": (TABLE.join_asof(SMALL, on="x").filter(c("x") < 5).select("k"), 20),
    "unsorted index": (TABLE.select(c("k").rolling_sum_by(c("x") * 7 % 6000, "3i")), 3 * 6000 + 50),
}


@pytest.mark.parametrize("name", FEW_ROWS_MOVE)
def test_no_rank_is_sent_a_whole_table(name, sent):
    query, most_rows = FEW_ROWS_MOVE[name]
    shares = on_ranks(lambda engine: engine.collect_local(query), strategy="unforced")
    assert_frame_equal(pl.concat(shares), query.collect())
    head_of_result = 3 * 5
    rows = [frame for frame in sent if "weight" not in frame.columns]  # Not a sort's samples.
    assert sum(map(len, rows)) <= most_rows + head_of_result
