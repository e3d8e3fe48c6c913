"""Statistics and other whole-table functions in their many forms, and random tables for them."""

import math
import warnings
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import frame_of
from polars_spmd.streaming.dsl.expression import column

# `x` has nulls, `odd` also NaN and infinity, and `k` many ties. `t` and `up` are sorted.
# Polars takes some of the names for patterns, unless they are given in this way.
NAMES = {
    "x": "x",
    "y": "y",
    "odd": "^odd$",
    "k": "k",
    "s": "*",
    "t": "^t$",
    "up": "",
    "when": "when",
}
x, y, odd, k, s, t, up, when = map(column, NAMES.values())
it = pl.element()


def table(height, seed):
    random = np.random.default_rng(seed)

    def with_gaps(values, fills=(None,)):
        """Some gaps are longer than a rank's share."""
        values = list(values)
        for length in random.choice([1, 1, 2, max(1, height // 3)], 3):
            start, fill = random.integers(-1, height + 1), random.choice(fills)
            for at in range(max(0, start), min(height, start + (length if fill is None else 1))):
                values[at] = fill
        return values

    hours = np.sort(random.integers(0, 3 * height + 1, height))
    times = [datetime(2026, 1, 1) + timedelta(hours=int(each)) for each in hours]
    runs = np.repeat(random.integers(0, 4, height), random.geometric(0.4, height))[:height]
    columns = {
        "x": (with_gaps(random.normal(size=height)), pl.Float64),
        "y": (with_gaps(random.uniform(1, 9, height)), pl.Float64),
        "odd": (
            with_gaps(random.normal(size=height), [None, math.nan, math.inf, -math.inf]),
            pl.Float64,
        ),
        "k": (with_gaps(runs.tolist()), pl.Int64),
        "s": (with_gaps([f"s{each}" for each in runs]), pl.String),
        "t": (times, pl.Datetime),
        "up": (hours, pl.Int64),
        "when": (random.integers(0, height + 1, height), pl.Int32),
    }
    return frame_of(pl.Series(NAMES[name], *each) for name, each in columns.items())


def _ewm():
    for values, alpha in ((x, 0.3), (odd, 0.999999), (x + 1e6, 1e-4), (k, 1.0)):
        for ignore_nulls in (False, True):
            options = {"alpha": alpha, "ignore_nulls": ignore_nulls}
            yield values.ewm_sum(**options)
            for adjust in (False, True):
                yield values.ewm_mean(**options, adjust=adjust, min_samples=1 + 4 * adjust)
                yield values.ewm_var(**options, adjust=adjust, bias=True)
                if not (IS_POLARS_1 and alpha == 0.999999):  # Its correction is all rounding there.
                    yield values.ewm_std(**options, adjust=adjust)
    yield y.cast(pl.Float32).ewm_var(span=5)
    yield (y * 1e307).ewm_mean(span=900)
    yield (k > 1).ewm_mean(span=5)


def _by_time():
    for values in (x, odd, k):
        yield values.ewm_mean_by(t, half_life="7h")
        yield values.ewm_sum_by(t, half_life="1s")
        yield values.ewm_mean_by(when, half_life="3i")
        yield values.ewm_sum_by(k, half_life="2i")
        yield values.interpolate_by(t)
        yield values.interpolate_by(when)
    yield x.reverse().interpolate_by(t)
    yield x.ewm_mean_by(up.cast(pl.UInt64) + (2**63 - 40), half_life="9i")
    yield y.cast(pl.Float32).ewm_mean_by(t.dt.date(), half_life="1d")


def _bins():
    with warnings.catch_warnings(action="ignore"):
        yield x.qcut(4, allow_duplicates=True)
        yield k.qcut([0.9, 0, 0.2, 1], allow_duplicates=True, left_closed=True, include_breaks=True)
        yield odd.clip(-9, 9).qcut(3, labels=["a", "b", "c"], allow_duplicates=True)
    if IS_POLARS_1:
        return
    for values in (odd, k):
        yield values.bin_intervals(3, labels=False, include_intervals=True)
        yield values.bin_quantiles(5, labels=False, include_intervals=True)
        yield values.bin_quantiles([0, 0.5], labels=["a", "b", "c"], right_closed=True)
    yield x.bin_quantiles(1, labels=False)
    yield x.bin_quantiles(100, labels=False)
    for values in (odd, k, s, s.cast(pl.Categorical), k > 1):
        yield values.bin_ranks(5, labels=False)
        yield values.bin_ranks([0, 0.5, 1], labels=[*"abcd"], include_intervals=True)


def _cumulative():
    for values in (odd, k):
        yield values.cumulative_eval(it.first() - it.last() ** 2)
        if values is k or not IS_POLARS_1:
            yield values.cumulative_eval(it.max() - it.abs().min(), min_samples=3)
        yield values.cumulative_eval(it.sum() / it.len() + it.mean(), min_samples=int(IS_POLARS_1))
    yield s.cumulative_eval(it.n_unique() + it.null_count() * it.count())


def _reductions():
    for values in (x, odd, k):
        yield pl.corr(values, y)
        yield pl.cov(values, y)
        yield values.skew()
        yield values.kurtosis()
        yield pl.corr(values, y, method="spearman")
        if not IS_POLARS_1:
            yield values.quantile([0.1, 0.25, 0.5, 1], "linear")
    yield pl.corr(odd, k, method="spearman", propagate_nans=True)
    yield pl.corr(up, odd.fill_null(math.nan), method="spearman", propagate_nans=True)
    yield pl.corr(up + 2**60, t, method="spearman")
    yield pl.corr(up + 2**56, y, method="spearman")
    yield pl.corr(x.filter(x > 99), y.filter(x > 99), method="spearman")
    yield pl.corr(x.shuffle(1), y)
    yield pl.corr(up.filter(k > 0), y.filter(k > 0), method="spearman")
    yield x.quantile(k.max().fill_null(0) / 4)
    for values in (x, y, k, odd.abs()):
        yield values.entropy()
        yield values.entropy(2, normalize=False)
    for values in (up, k, odd, s, k.sort(nulls_last=True), x.sort(descending=True)):
        yield values.is_sorted(nulls_last=values is not k)
        yield values.is_sorted(descending=None, nulls_last=None)
    yield s.str.join("-")
    yield s.str.join("", ignore_nulls=False)
    if not IS_POLARS_1:
        yield odd.approx_quantile([0, 0.3, 0.5])
        yield s.approx_quantile(0.5)


# Each list can share a `select`.
TOGETHER = {
    "ewm": [*_ewm()],
    "by time": [*_by_time()],
    "bins": [*_bins()],
    "cumulative_eval": [*_cumulative()],
    "reductions": [*_reductions()],
    "neighbours": [
        *(each.rle_id() for each in (k, odd, s.cast(pl.Categorical), pl.struct(k, s), k.is_null())),
        pl.rolling_corr(x, y, window_size=4),
        pl.rolling_cov(x, up, window_size=5, min_samples=2),
        odd.interpolate() + odd.rank() + up.rolling_sum_by(t, "5h"),
        x.shift(k.max()),
        s.shift(-2, fill_value=s.min()),
        k.diff(pl.len().cast(pl.Int64) // -3),
        pl.struct(x, k).struct.with_fields(pl.field("k").cum_sum(), n=pl.field("x") - y.max()),
        k.cast(pl.dtype_of("x")) + pl.dtype_of("k").default_value(),
        x.shuffle(1),
        s.shuffle(1),
        k.shuffle(2),
    ],
}

# They have lengths of their own.
ALONE = {
    "rle": [each.rle() for each in (k, odd, pl.concat_list(s), up > 9)],
    "hist": [
        x.hist(),
        odd.clip(-9, 9).hist(bin_count=3, include_breakpoint=True, include_category=True),
        k.hist([0.0, 1.0, 2.5], include_category=True),
    ],
    "search_sorted": [
        up.search_sorted(when),
        up.search_sorted(5),
        up.search_sorted(x * 9, "right"),
        odd.sort().search_sorted(odd, "left"),
        k.sort(nulls_last=True).search_sorted(k, "right"),
        s.sort(descending=True).search_sorted(s, descending=True),
        (k / 10).cast(pl.Float32).sort().search_sorted(0.1, "right"),
        pl.lit(pl.Series([-1.0, 0, 1])).search_sorted(x),
    ],
    "sample": [
        s.sample(fraction=0.4, seed=3),
        x.sample(fraction=0.01, shuffle=True, seed=3),
        k.sample(fraction=2.5, with_replacement=True, shuffle=False, seed=4),
        x.sample(pl.len() // 2, seed=5),
    ],
    "others": [
        k.diff(2, "drop"),
        x.diff(-1, "drop"),
        k.extend_constant(7, 2),
        x.extend_constant(1, 2),
        k.cast(pl.Int8).extend_constant(300, 2),
        x.drop_nulls().shift(k.max()),
        x.extend_constant(x.max(), pl.len()),
        pl.concat([k, up]),
        up.top_k_by([k, up], 4, reverse=[True, False]).sort(),
        x.head(pl.len() // 2),
        s.slice(k.min().fill_null(1), k.max()),
        k.reshape((-1, 1)),
        pl.concat_arr(k, up, k).reshape((-1, 3, 1)),
        x.head(pl.len() // 6 * 6).reshape((-1, 2, 3)),
        x.cum_sum().over(k, mapping_strategy="explode"),
        x.max().over(k, s, mapping_strategy="explode"),
        x.drop_nulls().head(2).over(k, order_by=when, mapping_strategy="explode"),
    ],
}
