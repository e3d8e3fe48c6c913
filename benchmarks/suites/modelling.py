"""Statistics of one long table, a function in each query."""

import warnings
from collections.abc import Callable

import numpy as np
import polars as pl
from polars import col

from benchmarks.suites.generation import amounts, scaled, writer_of
from benchmarks.suites.suite import LargeQuery, SmallQuery, Suite

# At scale factor 1.
ROWS = 50_000_000

_DISTINCT = 1_000_000
_MICROSECONDS_A_YEAR = 365 * 86_400 * 10**6


def _readings(random: np.random.Generator, scale: float) -> pl.DataFrame:
    rows = scaled(ROWS, scale)
    x = pl.Series(random.normal(size=rows))
    steps = random.integers(1, 2 * _MICROSECONDS_A_YEAR // rows, rows)
    return pl.DataFrame(
        {
            "time": pl.Series(steps.cumsum()).cast(pl.Datetime("us")),
            "x": x,
            "y": x + random.normal(size=rows),
            "gaps": x.set(pl.Series(random.random(rows) < 0.1), None),
            "amount": amounts(random, rows),
            "user": random.integers(_DISTINCT, size=rows),
            "state": (random.random(rows) < 0.1).cumsum() % 7,
            "place": random.permutation(rows),
        }
    )


SUITE = Suite("modelling", "Modelling", writer_of(readings=_readings))

x, y, gaps, amount, time = map(col, ["x", "y", "gaps", "amount", "time"])


def _summary(values: pl.Expr) -> pl.Expr:
    """What `describe` asks for."""
    plain = [values.count(), values.null_count(), values.mean(), values.std(), values.min()]
    quartiles = [values.quantile(each) for each in (0.25, 0.5, 0.75)]
    parts = [*plain, *quartiles, values.max()]
    return pl.concat_list(each.cast(pl.Float64) for each in parts).explode(empty_as_null=False)


def _deciles() -> pl.Expr:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return x.qcut(10).cast(pl.String)


# They are functions, as Polars 1.44 does not have them all.
_Functions = dict[str, Callable[[], pl.Expr]]
_SMALL: _Functions = {
    "corr": lambda: pl.corr(x, y),
    "spearman": lambda: pl.corr(x, y, method="spearman"),
    "cov": lambda: pl.cov(x, y),
    "skew": x.skew,
    "kurtosis": x.kurtosis,
    "entropy": amount.entropy,
    "hist": lambda: x.hist(bin_count=50),
    # The estimates differ, so the two are compared by their first digits.
    "approx_n_unique": lambda: col("user").approx_n_unique().log10().round(),
    "approx_n_unique_few": lambda: col("state").approx_n_unique().log10().round(),
    "approx_quantile": lambda: (x.approx_quantile(0.84) * 2).round(),
    "describe": lambda: _summary(gaps),
    "is_sorted": time.is_sorted,
    "search_sorted": lambda: time.search_sorted(pl.datetime(1970, 7, 1)),
    "sample_seeded_few": lambda: x.sample(1000, seed=1),
}
# Of these, each row is compared. Floats may differ by rounding, so the row's time goes with them.
_ROUNDED: _Functions = {
    "rolling_corr": lambda: pl.rolling_corr(x, y, window_size=100).round(5),
    "ewm_mean": lambda: gaps.ewm_mean(span=100),
    "ewm_mean_slow_decay": lambda: gaps.ewm_mean(span=1e6),
    "ewm_sum": lambda: gaps.ewm_sum(span=100),
    "ewm_std": lambda: gaps.ewm_std(span=100),
    "ewm_std_slow_decay": lambda: gaps.ewm_std(span=1e6),
    "ewm_mean_by": lambda: gaps.ewm_mean_by(time, half_life="1d"),
    "ewm_mean_by_unsorted": lambda: gaps.ewm_mean_by("place", half_life="1000i"),
    "interpolate_by": lambda: gaps.interpolate_by(time),
    "interpolate_by_unsorted": lambda: gaps.interpolate_by("place"),
}
_IN_ORDER: _Functions = {
    "qcut": _deciles,
    "bin_quantiles": lambda: x.bin_quantiles(10, labels=False),
    "bin_quantiles_many": lambda: x.bin_quantiles(100, labels=False),
    "bin_ranks": lambda: amount.bin_ranks(10, labels=False),
    "bin_intervals": lambda: x.bin_intervals(10, labels=False),
    "rle": lambda: col("state").rle(),
    "rle_id": lambda: col("state").rle_id(),
    "search_sorted_column": lambda: time.search_sorted((col("place") * 600_000).cast(pl.Datetime)),
    "sample_seeded": lambda: x.sample(fraction=0.1, seed=1),
    "shuffle_seeded": lambda: x.shuffle(1),
}
_IN_ANY_ORDER: _Functions = {
    # The draws differ, so only their sizes are compared.
    "sample": lambda: x.sample(fraction=0.1).is_finite(),
    "shuffle": x.shuffle,
}


def _add(functions: _Functions, kind: type, *beside: str, **options: object) -> None:
    for name, function in functions.items():
        if name.startswith(("bin_", "approx_quantile")) and not hasattr(x, "bin_ranks"):
            continue
        SUITE.queries[name] = kind(
            lambda t, function=function: t.readings.select(*beside, value=function()), **options
        )


_add(_SMALL, SmallQuery)
_add(_ROUNDED, LargeQuery, "time", ordered=("time",), is_rounded=True)
_add(_IN_ORDER, LargeQuery, ordered=("value",))
_add(_IN_ANY_ORDER, LargeQuery)
