"""Wrong answers that users of other engines have met. `a | b | c` are the rows on three ranks."""

import math

import polars as pl
import pytest

from tests.support.ranks import check, cut, on_ranks

c = pl.col


def parts(dtype=pl.Int64, **columns):
    by_rank = zip(*columns.values(), strict=True)
    schema = dict.fromkeys(columns, dtype)
    return [pl.DataFrame(dict(zip(columns, values, strict=True)), schema) for values in by_rank]


NUMBERS = pl.DataFrame(
    {
        "k": [2, 1, None, 2, 1, 3, None, 2, 3, 1, 2, 2],
        "x": [5, None, 7, -1, 4, None, 9, 9, None, 0, 3, None],
        "row": range(12),
    }
)
SPLITS = [(4, 4), (5, 0), (0, 0), (0, 12), (1, 10)]


def test_int32_keys_match_int64_keys():
    left = parts(pl.Int32, k=[[-1, 2], [-3], [4, -(2**31)]])
    right = parts(k=[[4, -(2**31)], [-1, 2**40], [-3, 2]])
    assert check(lambda a, b: a.join(b, on="k"), left, right, ordered=False).height == 5


def test_zeros_and_nans_are_two_groups():
    table = parts(pl.Float64, k=[[0.0, math.nan], [-0.0], [-math.nan, 0.0]])
    result = check(lambda t: t.group_by("k").len().select(c("len").sort()), table)
    assert result["len"].to_list() == [2, 3]


@pytest.mark.parametrize(
    ("how", "nulls_equal", "rows"),
    [("inner", False, 1), ("left", False, 3), ("full", False, 4), ("inner", True, 3)],
)
def test_null_keys(how, nulls_equal, rows):
    left, right = parts(k=[[1], [None], [None]]), parts(k=[[None], [], [1]])

    def join(a, b):
        return a.join(b, on="k", how=how, nulls_equal=nulls_equal)

    assert check(join, left, right, ordered=False).height == rows


def test_a_replaced_key_is_shuffled_again():
    def query(t):
        counts = t.group_by("k").len().with_columns(c("k") % 3)
        return counts.group_by("k").agg(c("len").sum())

    assert check(query, cut(pl.DataFrame({"k": range(30)}), 10, 10), ordered=False).height == 3


@pytest.mark.parametrize("extra", [[], [c("x").n_unique().alias("distinct")]])
def test_grouped_statistics_keep_values_and_types(extra):
    values = {
        "mean": c("x").mean(),
        "std": c("x").std(),
        "count": c("x").count(),
        "small_sum": (c("x") * 14).cast(pl.Int8).sum(),
        "single_mean": c("x").cast(pl.Float32).mean(),
    }
    check(lambda t: t.group_by("k").agg(*extra, **values), cut(NUMBERS, 4, 4), ordered=False)


QUERIES = {
    "concat": lambda t: pl.concat([t, t.with_columns(c("row") + 100)]),
    "slice": lambda t: t.slice(3, 6),
    "negative slice": lambda t: t.slice(-9, 6),
    "slice from before the start": lambda t: t.slice(-15, 6),
    "tail": lambda t: t.tail(7),
    "slice of a concat": lambda t: pl.concat([t, t]).slice(10, 5),
    "tail of a concat": lambda t: pl.concat([t, t.head(2)]).tail(5),
    "unique keeps the last": lambda t: t.unique("k", keep="last").sort("row"),
    "first and last": lambda t: t.group_by("k").agg(a=c("x").first(), b=c("x").last()).sort("k"),
    "lists": lambda t: t.group_by("k").agg("x").sort("k"),
    "cum_sum": lambda t: t.with_columns(c("x").cum_sum()),
    "shift": lambda t: t.with_columns(c("x").shift(6), c("k").shift(-2)),
    "diff": lambda t: t.with_columns(c("x").diff()),
    "forward_fill": lambda t: t.with_columns(c("x").forward_fill()),
    "rolling_mean": lambda t: t.with_columns(c("x").rolling_mean(3, min_samples=1)),
    "centring": lambda t: t.with_columns(c("x") - c("x").mean()),
    "sort": lambda t: t.sort(
        "k", "x", descending=[True, False], nulls_last=[False, True], maintain_order=True
    ),
    "count after a join": lambda t: t.join(t, on="k").select(pl.len()),
}


@pytest.mark.parametrize("heights", SPLITS)
@pytest.mark.parametrize("name", QUERIES)
def test_rank_boundaries_and_empty_ranks(name, heights):
    check(QUERIES[name], cut(NUMBERS, *heights))


@pytest.mark.parametrize("name", QUERIES)
def test_no_rank_has_rows(name):
    check(QUERIES[name], cut(NUMBERS.clear(), 0, 0))


def test_merge_sorted_keeps_nulls_last():
    left, right = pl.LazyFrame({"a": [1, 4, 6]}), pl.LazyFrame({"a": [2, 5, None]})
    for merged in on_ranks(lambda engine: left.merge_sorted(right, "a").collect(engine=engine)):
        assert merged["a"].to_list() == [1, 2, 4, 5, 6, None]
