"""Each listed expression, on each type: what the real translator makes of it means the same.

`kernels` runs the translated plan, so this checks the translation, not libcudf.
"""

import math
from datetime import date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.gpu import equivalence
from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.device import CudfDevice
from tests.integration.differential.query import POLARS_ERRORS

E = pl.Expr
TIMES = [datetime(2024, 2, 29, 1, 2, 3, 4000), datetime(1960, 1, 1, 5), datetime(2024, 1, 1)]
VALUES = [
    pl.Series([3, -128, 127], dtype=pl.Int8),
    pl.Series([3, 0, 2**32 - 1], dtype=pl.UInt32),
    pl.Series([3, -7, 0], dtype=pl.Int64),
    pl.Series([0.5, -2.5, 0.0], dtype=pl.Float32),
    pl.Series([0.5, -2.5, 1e30]),
    pl.Series([0.5, math.nan, -math.inf]),
    pl.Series([True, False, True]),
    pl.Series(["ab", "", "Bab"]),
    pl.Series([Decimal("1.25"), Decimal("-0.35"), Decimal(0)], dtype=pl.Decimal(9, 2)),
    pl.Series([date(2024, 2, 29), date(1960, 1, 1), date(2024, 1, 1)]),
    pl.Series(TIMES),
    pl.Series(TIMES, dtype=pl.Datetime("ms", "Asia/Tokyo")),
    pl.Series([timedelta(1, 5), timedelta(-1, 5), timedelta(0)]),
]
TYPES = [*dict.fromkeys(each.dtype for each in VALUES), pl.Decimal(20, 4), pl.Duration("ms")]


def methods(names, *arguments, namespace=None):
    def call(name):
        return lambda x, _: getattr(getattr(x, namespace) if namespace else x, name)(*arguments)

    return [*map(call, names.split())]


def with_other(names):
    return [getattr(E, name) for name in names.split()]


ON_ROWS = [
    *with_other("eq ne eq_missing ne_missing lt le gt ge and_ or_ xor add sub mul truediv"),
    *with_other("floordiv mod fill_null"),
    *methods("is_null is_not_null is_nan is_not_nan is_finite is_infinite not_ to_physical abs"),
    *methods("neg sign floor ceil round sqrt cbrt exp log sin cos tan arcsin arccos arctan sinh"),
    *methods("cosh tanh degrees radians drop_nulls drop_nans reverse sort has_nulls any all"),
    *methods("is_unique is_duplicated is_first_distinct is_last_distinct cum_min cum_max"),
    *methods("cum_count rechunk"),
    *methods("gt lt pow floordiv mod", 2),
    *methods("clip is_between", 0, 2),
    *methods("len_bytes len_chars to_lowercase to_uppercase", namespace="str"),
    *methods("starts_with ends_with strip_prefix strip_suffix contains", "a", namespace="str"),
    *methods("strip_chars strip_chars_start strip_chars_end", "a", namespace="str"),
    *methods("slice head tail", 1, namespace="str"),
    *methods("year quarter month day weekday ordinal_day days_in_month", namespace="dt"),
    *methods("is_leap_year date hour minute second millisecond microsecond", namespace="dt"),
    *methods("nanosecond total_days total_hours total_minutes total_seconds", namespace="dt"),
    *methods("total_milliseconds", namespace="dt"),
    *(lambda x, _, to=to: x.cast(to, strict=False) for to in TYPES),
    *(pl.coalesce, pl.min_horizontal, pl.max_horizontal, pl.sum_horizontal, pl.concat_str),
    lambda x, y: x * y + x,
    lambda x, y: pl.when(y.is_null()).then(x).otherwise(y),
    lambda x, y: pl.struct(x, y).struct.field("y"),
    lambda x, y: x.filter(y.is_not_null()),
    lambda x, y: x.sort_by(y, maintain_order=True),
    lambda x, _: x.last(ignore_nulls=True),
    lambda x, _: x.str.replace("a", "b", literal=True),
    lambda x, _: x.dt.truncate("1h"),
    lambda x, _: x.dt.cast_time_unit("ns"),
    lambda x, _: x.dt.convert_time_zone("UTC"),
]
IN_WINDOWS = [
    *methods("cum_sum shift diff rank forward_fill backward_fill"),
    lambda x, _: x.shift(fill_value=1),
]
REDUCTIONS = [
    *methods("count len null_count first last n_unique min max sum mean std var median"),
    lambda x, _: x.first(ignore_nulls=True),
    lambda x, _: x.quantile(0.3, "linear"),
    lambda x, _: x.sum().is_null(),
]


def queries(values):
    x, y, k = pl.col("x"), pl.col("y"), pl.col("k")
    rows = pl.LazyFrame(
        {
            "k": [1, 1, 1, 2, 2, 3],
            "x": values.gather([0, 1, 2, None, None, 1]),
            "y": values.gather([2, 1, None, 0, None, 0]),
        }
    )
    yield rows.select(x.is_in(values[:2].implode()))
    yield rows.group_by(k, maintain_order=True).agg(x, pl.len())
    for function in [*ON_ROWS, *IN_WINDOWS, *REDUCTIONS]:
        yield rows.select(z=function(x, y))
    for function in [*IN_WINDOWS, *REDUCTIONS]:
        yield rows.select(z=function(x, y).over(k))
    for function in REDUCTIONS:
        yield rows.group_by(k, maintain_order=True).agg(z=function(x, y))
        yield rows.clear().select(z=function(x, y))


@pytest.mark.filterwarnings("ignore")  # Polars deprecates some of the casts.
@pytest.mark.parametrize("values", VALUES, ids=lambda values: str(values.dtype))
def test_what_is_accepted_gives_polars_answer(gpus, values):
    device = CudfDevice(pl.GPUEngine(device=0, executor="in-memory", raise_on_fail=True), 1 << 30)
    compared, wrong = 0, []
    for query in queries(values):
        try:
            expected = query.collect(engine="in-memory")
        except POLARS_ERRORS:
            continue
        # Where Polars declares one type and gives another, it has no one answer.
        if expected.schema != query.collect_schema() or device.refusal(query._ldf.visit()):
            continue
        try:
            assert_frame_equal(device.collect(query, pl.QueryOptFlags(), lambda: None), expected)
            compared += 1
        except Differs as error:
            if "other columns or types" in str(error):
                wrong.append(f"{query.explain()}\n{error!r}")
        except POLARS_ERRORS as error:
            wrong.append(f"{query.explain()}\n{error!r}")
    assert not wrong, "\n".join(wrong)
    assert compared > 50


@pytest.mark.parametrize(
    ("pattern", "is_plain"),
    [
        *[(each, True) for each in ("green", "special.*requests", "^a[0-9]+|b\\.c?")],
        *[(each, False) for each in ("a$", "\\d", "\\w+", "(?i)a", "a*", "a|", "é", "a{2}")],
    ],
)
def test_plain_patterns(pattern, is_plain):
    assert bool(equivalence._PLAIN_REGEX.fullmatch(pattern)) == is_plain
