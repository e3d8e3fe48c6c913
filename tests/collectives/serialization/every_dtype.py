"""Columns of every dtype that Polars has, with degenerate parameters, nested in every way."""

import datetime as dt
from decimal import Decimal

import polars as pl

# No column has the one, and the other is refused.
NOT_SENT = {pl.Unknown, pl.Object}
_MOMENT = dt.datetime(2024, 3, 31, 1, 30)


def public_kinds():
    found = (each for each in vars(pl).values() if isinstance(each, type))
    return {each for each in found if issubclass(each, pl.DataType)} - {
        pl.DataType,
        pl.BaseExtension,
    }


def flat_columns():
    """Three rows each, the second of them null."""
    integers = [kind for kind in public_kinds() if kind.is_integer()]
    small = pl.Categorical(pl.Categories("é;,", "a;b", pl.UInt8))
    values = [
        *((kind, *_bounds(kind)) for kind in sorted(integers, key=str)),
        *((kind, -0.0, float("nan")) for kind in (pl.Float16, pl.Float32, pl.Float64)),
        (pl.Decimal(38, 0), Decimal("9" * 38), Decimal("-" + "9" * 38)),
        (pl.Decimal(38, 38), Decimal("0." + "9" * 38), Decimal(0)),
        (pl.Decimal(1, 0), Decimal(9), Decimal(-9)),
        (pl.Boolean, True, False),
        (pl.String, "", "longer than the twelve bytes that a view holds: é\0"),
        (pl.Binary, b"", b"\xff" * 40),
        (pl.Categorical, "b", ""),
        (small, "y", "x"),
        (pl.Categorical(pl.Categories.random(physical=pl.UInt16)), "y", "x"),
        (pl.Enum([]), None, None),
        (pl.Enum([""]), "", ""),
        (pl.Enum(["1;", "a\0", "é"]), "é", "1;"),
        (pl.Enum([str(number) for number in range(257)]), "256", "0"),
        (pl.Date, _MOMENT.date(), dt.date(1, 1, 1)),
        (pl.Time, dt.time.max, dt.time(0)),
        (pl.Datetime("ms"), _MOMENT, dt.datetime(1, 1, 1)),
        (pl.Datetime("us", "UTC"), _MOMENT, _MOMENT),
        (pl.Datetime("ns", "Europe/Berlin"), _MOMENT, _MOMENT),
        (pl.Duration("ms"), dt.timedelta(days=-1), dt.timedelta(0)),
        (pl.Null, None, None),
        (pl.Struct([]), {}, {}),
    ]
    return [pl.Series("v", [first, None, last], dtype) for dtype, first, last in values]


def _bounds(kind):
    return pl.select(low=kind.min(), high=kind.max()).row(0)


def nested_in_every_way(values):
    """Columns of three rows, one level deeper than `values`."""

    def with_null(column):
        return column.gather(pl.Series([0, None, 2]))

    lists = pl.concat([values.implode(), values.implode(), values.clear().implode()])
    yield with_null(lists)
    for width in (0, 1, 3):
        yield with_null(pl.concat([values.head(width).implode()] * 3).list.to_array(width))
    yield with_null(values.to_frame("").to_struct("v"))
    yield with_null(values.to_frame("a").with_columns(b=pl.int_range(3)).to_struct("v"))
    if not isinstance(values.dtype, pl.BaseExtension):
        yield values.ext.to(pl.Extension("not.registered", values.dtype, "é"))
    if hasattr(pl, "Map"):
        entries = pl.DataFrame({"key": ["a", "b", "c"], "value": values}).to_struct("v")
        maps = pl.concat([entries.implode()] * 2 + [entries.clear().implode()])
        yield with_null(maps).cast(pl.Map(pl.String, values.dtype))
