"""Converts Polars' calendar durations to distances in a column's physical values."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from polars_spmd.streaming.dsl.unsupported import Unsupported

_DAY = 86_400 * 10**9
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6}


def tick(dtype: Any) -> int:
    """The nanoseconds that a temporal type counts in."""
    return _DAY if dtype == pl.Date else _NANOSECONDS[dtype.time_unit]


def ticks_a_day(dtype: Any) -> int:
    return _DAY // tick(dtype)


def reach(durations: Iterable[Mapping[str, Any]], dtype: pl.DataType) -> int:
    """No less than the durations together can span, whatever the month or time zone."""
    nanoseconds = 0
    for duration in durations:
        days = 31 * duration["months"] + 7 * duration["weeks"] + duration["days"]
        # A clock change can lengthen a span of calendar days by up to a day.
        nanoseconds += (days + bool(days)) * _DAY + duration["nsecs"]
    if dtype.is_integer():
        return nanoseconds  # Polars keeps the count of "3i" in this field.
    if isinstance(dtype, pl.Date | pl.Datetime):
        return nanoseconds // tick(dtype) + 1
    raise Unsupported(f"its index column has the type {dtype}")
