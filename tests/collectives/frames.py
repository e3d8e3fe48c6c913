import datetime as dt
from decimal import Decimal

import polars as pl


def every_dtype() -> pl.DataFrame:
    """Three rows of each dtype, the second of them null."""
    moment = dt.datetime(2024, 3, 31, 1, 30)
    custom = pl.Categorical(pl.Categories("custom", physical=pl.UInt8))
    integers = [pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64]
    columns = [
        *((dtype, 1, 127) for dtype in integers),
        (pl.Int128, -(2**100), 2**126),
        (pl.UInt128, 1, 2**127),
        *((dtype, -0.0, float("nan")) for dtype in (pl.Float16, pl.Float32, pl.Float64)),
        (pl.Decimal(38, 5), Decimal("1.00001"), Decimal(-(10**30))),
        (pl.Boolean, True, False),
        (pl.String, "", "longer than the twelve bytes that a view holds: é"),
        (pl.Binary, b"\0", b"\xff" * 40),
        (pl.Categorical, "b", "a"),
        (custom, "y", "x"),
        (pl.Enum(["z", "unused", "a"]), "a", "z"),
        (pl.Date, moment.date(), dt.date(1, 1, 1)),
        (pl.Time, moment.time(), dt.time(0)),
        (pl.Datetime("ms"), moment, moment),
        (pl.Datetime("ns", "Europe/Berlin"), moment, moment),
        (pl.Duration("us"), dt.timedelta(days=-1), dt.timedelta(0)),
        (pl.Null, None, None),
        (pl.List(pl.Null), [None], []),
        (pl.List(pl.Categorical), ["a", None], []),
        (pl.List(pl.List(pl.Int128)), [[1], None], [[]]),
        (pl.Array(pl.Enum(["p", "q"]), 2), ["q", "p"], [None, "p"]),
        (pl.Array(pl.Float32, (2, 1)), [[1.0], [2.0]], [[None], [0.0]]),
        (
            pl.Struct({"tag": pl.Categorical, "amounts": pl.List(pl.Decimal(9, 2))}),
            {"tag": "t", "amounts": [Decimal("1.50")]},
            {"tag": None, "amounts": None},
        ),
    ]
    return pl.DataFrame(
        pl.Series(f"{position} {dtype}", [first, None, last], dtype=dtype)
        for position, (dtype, first, last) in enumerate(columns)
    )
