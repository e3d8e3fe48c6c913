"""What Polars decides, draws or adds up once for the whole table, and a rank must not redo."""

import re
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.dsl.helper_columns import helper_name
from tests.support.ranks import check, cut, on_ranks

c = pl.col
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROWS = pl.DataFrame({"i": range(60)}).with_columns(k=c("i") % 20, l=pl.int_ranges(0, 1000))


def results(queries, parts, **options):
    def work(engine):
        table = engine.partitioned(parts[engine.rank])
        return [query(table).collect(engine=engine) for query in queries]

    return on_ranks(work, **options)[0]


def check_all(queries, parts, **options):
    for query, result in zip(queries, results(queries, parts, **options), strict=True):
        expected = query(pl.concat(parts, rechunk=True).lazy()).collect(engine="in-memory")
        assert_frame_equal(result, expected)


def test_a_series_as_the_key_of_a_window():
    query = pl.LazyFrame({"v": [1, 2, 3, 4]}).select(c("v").sum().over(pl.Series([0, 1, 0, 1])))
    assert check(lambda: query)["v"].to_list() == [4, 6, 4, 6]


def test_bounds_are_single_values():
    types = (pl.Int64, pl.UInt128, pl.Int128, pl.Float32, pl.Int8)
    table = pl.DataFrame([pl.Series(str(each), [2, 3, 1], each) for each in types])
    bounds = (pl.all().lower_bound(), pl.all().upper_bound().name.suffix(" most"))
    assert check(lambda t: t.select(bounds), cut(table, 1, 1), strategies=["shuffle"]).height == 1


SPELLINGS = {
    "to_date": ("2020-01-02", "03/04/2021"),
    "to_datetime": ("02.01.2020 10:00", "2021-04-03 11:00"),
}


@pytest.mark.parametrize("method", SPELLINGS)
@pytest.mark.parametrize(("unusable", "strategy"), [(25_000, "unforced"), (7, "spill")])
def test_a_format_is_inferred_from_the_first_usable_value(method, unusable, strategy):
    first, later = SPELLINGS[method]
    values = [None, *(f"n/a {at % 5}" for at in range(unusable)), first, *[later, first] * unusable]
    table, parsed = pl.DataFrame({"s": values}), getattr(c("s").str, method)(strict=False)
    # In the first, rank 0 has nothing usable. In the second, rank 2 begins in the other spelling.
    for heights in ((unusable // 2, unusable), (0, unusable + 2)):
        check_all([lambda t: t.select(parsed)], cut(table, *heights), strategy=strategy)


def test_a_value_can_settle_the_format_although_it_is_not_read():
    table = pl.DataFrame({"s": ["n/a", "01/02/21", "2020-01-02", "03/04/2021"]})
    queries = [lambda t: t.select(c("s").str.to_date(strict=False))]
    check_all(queries, cut(table, 2, 1))
    check_all([lambda _: queries[0](table.lazy())], cut(table, 2, 1), strategy="unforced")


def drawn():
    return pl.int_range(1, 10**6).sample(1).first()


def test_a_random_argument_is_drawn_once():
    table = pl.DataFrame({"i": range(6000)})
    distance = c("i") - c("i").shift(pl.int_range(1, 1000).shuffle().first())
    (result,) = results([lambda t: t.select(distance)], cut(table, 2000, 2000), fallback="silent")
    assert result["i"].drop_nulls().n_unique() == 1
    assert result["i"].null_count() == result["i"][-1]


def test_a_single_value_is_computed_once():
    def fresh(values):
        return pl.Series([time.perf_counter_ns()] * len(values))

    calls = [
        each.map_batches(fresh, pl.Int64, is_elementwise=True) for each in (pl.lit(1), pl.len())
    ]
    values = [
        drawn(),
        pl.lit(list(range(1000))).list.sample(1).list.first(),
        c("i").implode().list.sample(9).hash(),
        c("l").head(1).list.eval(pl.element().shuffle()).list.first(),
        *calls,
    ]
    queries = [
        lambda t: t.select("i", *(e.alias(str(at)) for at, e in enumerate(values))).drop("i")
    ]
    (distributed,) = results(queries, cut(ROWS, 20, 20))
    assert (distributed.height, distributed.n_unique()) == (60, 1)

    def filled(t):
        return t.select(c("i").shift(60, fill_value=drawn()))

    assert results([filled], cut(ROWS, 20, 20), fallback="silent")[0].n_unique() == 1
    with pytest.raises(spmd.FallbackError, match="must be evaluated once"):
        results([lambda t: t.group_by("k").agg(c("i").sum() + drawn())], cut(ROWS, 20, 20))


def test_each_random_function_has_its_own_draw():
    shuffled = c("i").shuffle().over(c("i") // 30)
    sampled = c("l").list.sample(1).list.first()
    pairs = [drawn(), shuffled, sampled.cum_sum(), sampled.hash().sum()]
    queries = [lambda t, each=each: t.select(a=each, b=each) for each in pairs]
    for result in results(queries, cut(ROWS, 20, 20)):
        assert result["a"].to_list() != result["b"].to_list()


@pytest.mark.parametrize("strategy", ["shuffle", "prune", "bloom filter"])
def test_a_random_column_keeps_its_values(strategy):
    key = c("l").list.head(5).list.sample(1).list.first().alias("key")
    keys = pl.LazyFrame({"key": range(5)})
    queries = [
        lambda t: t.select(key).join(keys, on="key"),
        lambda t: keys.join(t.select(key), on="key"),
        lambda t: t.select(key).sort("key"),
        lambda t: t.group_by(key).len(),
    ]
    joined, mirrored, ordered, counts = results(queries, cut(ROWS, 20, 20), strategy=strategy)
    assert joined.height == mirrored.height == ordered.height == counts["len"].sum() == 60
    assert ordered["key"].is_sorted()
    assert counts["key"].is_unique().all()


def test_a_row_in_several_windows_is_not_drawn_for_twice():
    total = c("l").list.sample(1).list.first().sum()
    for query in (
        lambda t: t.select(total.rolling("i", period="3i")),
        lambda t: t.rolling("i", period="3i").agg(total),
    ):
        with pytest.raises(spmd.FallbackError, match="a row is in several windows"):
            results([query], cut(ROWS, 20, 20))


def test_gathered_rows_reach_polars_in_one_chunk():
    parts = cut(pl.DataFrame({"r": np.arange(6000) // 7}), 2000, 2000)
    queries = [
        lambda t: t.select(c("r").rle()),
        lambda t: t.slice(1990, 20).select(c("r").rle()),
        lambda t: t.group_by(k=c("r") // 300, maintain_order=True).agg(c("r").rle()),
    ]
    check_all(queries, parts, strategy="unforced", fallback="silent")


def test_columns_may_have_names_that_look_like_helpers():
    purposes = ["0", "1", "position", "partial_0", "probe", "part", "left_position", "destination"]
    names = [f"__spmd_{each}" for each in purposes]
    table = ROWS.drop("l").with_columns((c("i") + at).alias(n) for at, n in enumerate(names))
    queries = [
        lambda t: t.with_columns(c("i").sum().over("k")),
        lambda t: t.group_by("k", maintain_order=True).mean(),
        lambda t: pl.concat([t, t]).unique("k", keep="last", maintain_order=True),
        lambda t: t.join(t, on="k", maintain_order="left_right"),
    ]
    check_all(queries, cut(table, 20, 20), strategy="shuffle")


def test_the_prefix_of_helper_columns_is_refused():
    name = helper_name(0)
    with pytest.raises(spmd.SPMDError, match=f"{name}.*give it another name"):
        results([lambda t: t.with_columns(c("i").alias(name))], cut(ROWS, 20, 20))


def test_all_helper_columns_have_that_prefix():
    streaming = Path(spmd.__file__).parent / "streaming"
    spelled = [
        (path.name, name)
        for path in streaming.rglob("*.py")
        for name in re.findall(r'"(__spmd\w*)', path.read_text())
    ]
    # The second names a table in SQL.
    assert sorted(name for _, name in spelled) == ["__spmd_query", helper_name("")], spelled


@pytest.mark.parametrize("level", [1e12, 2.0**40 - 3, -1e15])
def test_a_variance_loses_no_more_digits_than_in_polars(level):
    # Each rank has other values, so the variance comes from the differences between the means.
    table = pl.DataFrame({"i": range(90_000)}).select(k=c("i") % 2, d=c("i") // 30_000 * 3.0 + 1)
    parts = cut(table.with_columns(x=c("d") + level), 30_000, 30_000)
    queries = [
        lambda t: t.group_by("k").agg(c("x", "d").var()),
        lambda t: t.select(c("x", "d").std()),
    ]
    for query, result in zip(queries, results(queries, parts), strict=True):
        # A rank's own variance is Polars', which for these equal values should be zero.
        noise = max(query(part.lazy()).collect(engine="streaming")["x"].max() for part in parts)
        exact = pytest.approx(result["d"].to_list(), abs=1e-9 + noise)
        assert result["x"].to_list() == exact


def test_the_variance_of_large_values_that_repeat():
    table = pl.DataFrame({"i": range(600_000)}).select(k=c("i") % 3, d=c("i") % 7)
    parts = cut(table.with_columns(x=c("d") + 1e12), 200_001, 150_000)
    (result,) = results([lambda t: t.group_by("k").agg(c("x", "d").var())], parts)
    assert result["x"].to_list() == pytest.approx(result["d"].to_list(), rel=1e-6)


@pytest.mark.parametrize("strategy", ["by size", "spill"])
def test_parts_that_overflow_where_the_whole_does_not(strategy):
    table = pl.DataFrame(
        {
            "k": 1,
            "zero": [0.0, 2.0, 1e200, 1e200, 3.0, None],
            "tiny": [1e-200, None, 1e200, 1e200, 1e-200, 5.0],
            "sticky": [1e200, 1.0, 1e200, 1e-200, 1e-200, 1.0],
            "equal": [1e150] * 6,
            "half": pl.Series([-6e4, 0, 6e4, 6e4, -6e4, 8], dtype=pl.Float16),
        }
    )
    floats = c("zero", "tiny", "sticky")
    queries = [
        lambda t: t.select(floats.product(), c("half").sum(), c("equal").var()),
        lambda t: t.group_by("k").agg(floats.product(), c("half").sum()),
        lambda t: t.select(floats.cum_prod(), c("half").cum_sum()),
        lambda t: t.select(floats.reverse().cum_prod(reverse=True)),
    ]
    check_all(queries, cut(table, 2, 2), strategy=strategy)
    check_all(queries[2:], cut(table, 0, 3, 0), strategy=strategy, ranks=4)


def test_a_return_type_that_is_taken_from_another_column():
    def query(t):
        same = c("i").map_batches(lambda s: s / 2, pl.dtype_of("f"), is_elementwise=True)
        return t.with_columns(f=0.5).sort("i").select(same)

    check_all([query], cut(ROWS, 20, 20), fallback="silent")


@pytest.mark.parametrize("rows", [7, 5000])
@pytest.mark.parametrize("strategy", ["unforced", "by size"])
def test_a_result_without_columns_has_each_row_once(rows, strategy):
    frame = pl.select(a=pl.int_range(rows))
    for query in (frame.lazy().drop("a"), frame.drop("a").lazy(), frame.lazy().drop("a").head(3)):
        results = on_ranks(lambda e, lf=query: lf.collect(engine=e), 3, strategy, fallback="silent")
        assert [each.shape for each in results] == [query.collect().shape] * 3
