"""Statistics of a whole table on several ranks, without a fallback, against plain Polars."""

import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import polars_spmd as spmd
from polars_spmd.streaming.operators.ewm import Ewm
from polars_spmd.streaming.operators.ewm_blocks import EwmBlocks
from tests.streaming.operators.modelling import ALONE, NAMES, TOGETHER, table
from tests.support.ranks import check, cut, on_ranks

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.timeout(120)]


def named(expressions):
    return [each.alias(f"{at} {each}") for at, each in enumerate(expressions)]


QUERIES = {name: [named(its)] for name, its in TOGETHER.items()}
QUERIES |= {name: [[each] for each in named(its)] for name, its in ALONE.items()}


def compare(queries, rows, heights, strategy):
    parts = cut(rows, *heights)

    def work(engine):
        shared = engine.partitioned(parts[engine.rank])
        return [shared.select(each).collect(engine=engine) for each in queries]

    results = on_ranks(work, len(parts), strategy)[-1]
    for query, result in zip(queries, results, strict=True):
        for values, expected in zip(result, rows.select(query), strict=True):
            tolerance = 1e-4 if expected.dtype == pl.Float32 else 1e-7
            assert_series_equal(values, expected, rel_tol=tolerance, abs_tol=tolerance)


@pytest.mark.parametrize(
    ("heights", "strategy"),
    [((), "spill"), ((1, 0), "by size"), ((0, 9, 1, 0, 20, 7), "statistics")],
    ids=["1 rank", "3 ranks", "7 ranks"],
)
@pytest.mark.parametrize("name", QUERIES)
def test_functions_equal_plain_polars(name, heights, strategy):
    compare(QUERIES[name], table(60, seed=len(heights)), heights, strategy)


x, y = pl.col("x"), pl.col("y")


def on_parts(expression, parts, strategy="statistics", **options):
    def work(engine):
        return engine.partitioned(parts[engine.rank]).select(expression).collect(engine=engine)

    first, *others = on_ranks(work, len(parts), strategy, **options)
    assert all(each.equals(first) for each in others)
    return first.to_series()


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize("heights", [(1, 0), (3, 1, 0, 0, 1, 1)])
def test_correlation_leaves_out_a_row_with_a_null(method, heights):
    rows = pl.DataFrame({"x": [1, 2, 1e9, 4, 8, 3, 5], "y": [1, 2, None, 4, 8, 3, 5]}, strict=False)
    parts = cut(rows, *heights)
    assert on_parts(pl.corr(x, y, method=method), parts).item() == pytest.approx(1)
    assert math.isnan(on_parts(pl.corr(x * 0 + 7, y, method=method), parts).item())


@pytest.mark.parametrize(
    "moment",
    [pl.Expr.var, pl.Expr.skew, pl.Expr.kurtosis, lambda x: x.ewm_var(span=200).last()],
    ids=["var", "skew", "kurtosis", "ewm_var"],
)
def test_moments_far_from_zero_have_as_many_digits_as_in_plain_polars(moment):
    rows = pl.DataFrame({"x": 1e9 + np.random.default_rng(1).exponential(size=3000)})
    exact = rows.select(moment(x - 1e9)).item()
    plain = [rows.lazy().select(moment(x)).collect(engine=e) for e in ("in-memory", "streaming")]
    error = max(1e-7 * abs(exact), *(abs(each.item() - exact) for each in plain))
    assert abs(on_parts(moment(x), cut(rows, 1, 0, 2900)).item() - exact) <= 10 * error


def test_ewm_over_shares_that_are_empty_or_begin_with_nulls_or_have_nothing_else():
    shares = [[None, None], [], [None, 1.0, None], [None], [], [None, None, 4.0, 2.0], [8.0]]
    parts = [pl.DataFrame({"x": each}, {"x": pl.Float64}) for each in shares]
    rows = pl.concat(parts).with_columns(x.alias(NAMES["odd"]), k=x.cast(pl.Int64))
    compare(QUERIES["ewm"], rows.with_columns(y=x), [*map(len, parts[:-1])], "by size")


def test_ewm_keeps_what_has_not_decayed_after_many_rows():
    """The weights underflow within a share, but an outlier shows for long, and NaN for ever."""
    noise = pl.Series(np.random.default_rng(2).normal(size=6000))
    columns = {"x": noise.clone().scatter(1990, 1e100), "y": noise.clone().scatter(5, math.nan)}
    functions = (pl.Expr.ewm_mean, pl.Expr.ewm_sum, pl.Expr.ewm_std)
    query = named(each(values, alpha=0.5) for each in functions for values in (x, y))
    compare([query], pl.DataFrame(columns), (2000, 2000), "by size")


@pytest.mark.parametrize("adjust", [True, False])
def test_a_slowly_decaying_ewm_is_computed_in_stretches_that_fit(monkeypatch, adjust):
    heights, states = [], Ewm._states
    monkeypatch.setattr(Ewm, "_states", lambda f, x: heights.append(len(x)) or states(f, x))
    rows = pl.DataFrame({"x": np.random.default_rng(3).normal(size=400_000)})
    check(
        lambda t: t.select(x.ewm_std(span=1e6, adjust=adjust)),
        cut(rows, 200_000),
        memory_limit="16MiB",
        strategies=["by size"],
    )
    assert 0 < max(heights) < 100_000


def long_series():
    """Shares of 70,000 rows, in the second of which something happens."""
    random, at = np.random.default_rng(4), pl.int_range(pl.len())
    noise = pl.Series("x", random.normal(size=210_000))
    sparse = pl.when(pl.Series(random.random(len(noise)) < 0.7)).then(x)

    def with_one(value):
        return pl.when(at == 110_000).then(value).otherwise(sparse)

    return noise.to_frame().select(
        x,
        nulls=sparse,
        constant=sparse * 0 + 0.1,
        step=sparse + 1e6 * (at > 100_000),
        late=pl.when(at > 69_990).then(sparse),
        gap=pl.when(~at.is_between(60_000, 125_000)).then(sparse),
        ending=pl.when(at < 100_000).then(sparse),
        thin=pl.when(at % 9000 == 0).then(x),
        **{str(each): with_one(each) for each in (1e12, 1e200, math.inf, math.nan)},
    )


@pytest.mark.parametrize("ignore_nulls", [False, True])
@pytest.mark.parametrize(("span", "least"), [(25_000, 1), (1e6, 1), (1e6, 60_000), (1e18, 1)])
def test_a_slowly_decaying_ewm_is_continued_in_blocks(monkeypatch, span, least, ignore_nulls):
    taken, advance = [], EwmBlocks.advance
    monkeypatch.setattr(EwmBlocks, "advance", lambda *a: taken.append(advance(*a)) or taken[-1])
    options = {"span": span, "min_samples": least, "ignore_nulls": ignore_nulls}
    rows, every = long_series(), pl.all()
    queries = [each(**options) for each in (every.ewm_mean, every.ewm_sum, every.ewm_std)]
    compare([*queries, every.ewm_var(**options, bias=True)], rows, (70_000, 0, 70_000), "by size")
    assert max(done for done, _ in taken) == 70_000


@pytest.mark.parametrize(
    ("dtype", "span"), [(pl.Float32, 2e4), (pl.Float32, 1e6), (pl.Float64, 1e15)]
)
def test_an_unadjusted_ewm_with_an_outlier_in_a_ranks_first_row(dtype, span):
    values = pl.Series("x", 1 + np.random.default_rng(0).random(200_000), dtype)
    rows = values.scatter(100_000, 1e4).to_frame()
    for function in (x.ewm_mean, x.ewm_std):
        query = function(span=span, adjust=False)
        result = on_parts(query, cut(rows, 100_000), fallback="silent" if span > 1e9 else "raise")
        # Polars' own Float32 result drifts by over half a percent.
        assert_series_equal(result, rows.select(query).to_series(), rel_tol=1e-2)


def test_the_ewm_of_a_constant_is_exactly_that():
    rows = pl.DataFrame({"x": [0.1] * 50, "y": range(50)})
    for function in (x.ewm_mean(span=7), x.ewm_mean_by(y, half_life="3i"), x.ewm_var(span=7) + 0.1):
        assert set(on_parts(function, cut(rows, 20, 20)).drop_nulls()) == {0.1}


@pytest.mark.parametrize("distinct", [0, 12, 5000, 300_000])
def test_approx_n_unique_counts_a_value_once_that_several_ranks_have(distinct):
    rows = pl.DataFrame({"x": np.arange(distinct) / 8})
    counts = {on_parts(x.approx_n_unique(), [rows] * n + [rows.clear()]).item() for n in (1, 2, 6)}
    (count,) = counts | {on_parts(x.approx_n_unique(), [rows]).item()}
    assert count == pytest.approx(distinct, rel=0.016 * (distinct > 5000))


def test_approx_n_unique_takes_equal_values_for_one():
    values = pl.Series([0.0, -0.0, math.nan, -math.nan, None, None, 1.0])
    parts = cut(pl.DataFrame({"x": values}), 1, 2, 2)
    assert on_parts(x.approx_n_unique(), parts).item() == 4
    texts = x.abs().cast(pl.String).cast(pl.Categorical)
    assert on_parts(texts.approx_n_unique(), parts).item() == 4


NUMBERS = pl.DataFrame({"x": range(200_000)})


@pytest.mark.parametrize(
    "draw", [x.sample(50, seed=7), x.sample(fraction=0.5, seed=7), x.shuffle(7)]
)
def test_a_seeded_draw_from_many_rows_gives_plain_polars_rows(draw):
    check(lambda t: t.select(draw), cut(NUMBERS, 70_000, 0), strategies=["statistics", "spill"])


@pytest.mark.parametrize(
    "settings", [{"drawn_rows": 0}, {"drawn_rows": 0, "always_spill": True}, {}]
)
def test_an_unseeded_draw_is_one_for_the_whole_table(settings):
    total, first = 20_000, 2_000
    parts = cut(NUMBERS.head(total), first, 0)

    def drawn(expression):
        return on_parts(expression, parts, "by size", settings=settings)

    shuffled = drawn(x.shuffle())
    assert shuffled.sort().to_list() == [*range(total)]
    # Each bound is beyond six standard deviations.
    assert 110 < (shuffled.head(first) < first).sum() < 290
    assert not shuffled.equals(drawn(x.shuffle()))
    for replaces in (False, True):
        sample = drawn(x.sample(5000, with_replacement=replaces, shuffle=True))
        assert len(sample) == 5000
        assert (sample.n_unique() < 5000) == replaces
        assert 360 < (sample < first).sum() < 640
        assert 15 < (sample.head(1000) < first).sum() < 165
    assert drawn(x.sample(fraction=0.1, shuffle=False)).is_sorted()
    assert len(drawn(x.sample(1))) == 1
    with pytest.raises(pl.exceptions.ShapeError, match="larger sample"):
        drawn(x.sample(total + 1))


def test_a_seeded_shuffle_beyond_the_memory_limit_names_the_remedy():
    many = pl.DataFrame({"x": pl.repeat(True, 4_000_000, eager=True)})
    with pytest.raises(spmd.SPMDError, match="leave out the seed"):
        on_parts(x.shuffle(1).first(), [many] * 2, memory_limit="64MiB")


def test_a_draw_beside_other_work_under_a_low_memory_limit():
    rows = pl.DataFrame({"x": np.arange(150_000.0), "y": np.arange(150_000) % 7})

    def query(table):
        running = x.cum_sum().over(y, mapping_strategy="explode")
        return table.sort(y, x).select(x.shuffle(3), y=running, z=x.shuffle().sum())

    check(query, cut(rows, 50_000, 50_000), strategies=["unforced"], memory_limit="8MiB")


def test_search_sorted_in_a_column_that_is_not_sorted_is_a_fallback():
    parts = cut(pl.DataFrame({"x": [1, 5, 9, 2, 3, 4]}), 3)
    with pytest.raises(spmd.FallbackError, match="not sorted"):
        on_parts(x.search_sorted(x), parts)
    check(lambda t: t.select(x.search_sorted(x)), parts, fallback="silent")


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (x.interpolate_by(y), pl.exceptions.InvalidOperationError),
        (x.interpolate_by(y.head(1)), pl.exceptions.PolarsError),
        (x.reshape((-1, 4)), pl.exceptions.InvalidOperationError),
        (x.quantile(x.max()), pl.exceptions.ComputeError),
        (x.hist([2.0, 1.0]), pl.exceptions.ComputeError),
    ],
    ids=str,
)
def test_bad_input_raises_what_it_does_in_plain_polars(function, error):
    rows = pl.DataFrame({"x": [1, None, 3, 4, 5, 6], "y": [1, 2, 3, 4, 5, None]})
    with pytest.raises(error):
        rows.select(function)
    with pytest.raises(error):
        on_parts(function, cut(rows, 3, 0))


@pytest.mark.parametrize("heights", [(), (1, 0), (0, 9, 1, 0, 20, 7)])
def test_describe_with_the_engine_as_the_default(heights):
    rows = table(60, seed=1).rename(dict(zip(NAMES.values(), NAMES, strict=True)))
    parts = cut(rows, *heights)

    def work(engine):
        with engine.as_default():
            return engine.partitioned(parts[engine.rank]).describe()

    for result in on_ranks(work, len(parts), "statistics"):
        assert_frame_equal(result, rows.describe())


@pytest.mark.parametrize("kept", [[], ["y"], ["x", "y"]])
def test_rle_id_of_rows_that_were_shuffled_by_a_column_that_it_drops(kept):
    rows = pl.select(x=pl.int_range(90) // 7, y=pl.int_range(90) % 4)

    def query(t):
        groups = t.group_by("x").agg(y.sum()).sort("x")
        numbered = groups.select(*kept, run=(x // 5).rle_id(), own=x.rle_id())
        return numbered.group_by("run").agg(pl.all().sum()).sort("run")

    check(query, cut(rows, 0, 31, 0, 2), strategies=["shuffle", "spill", "by range"])
