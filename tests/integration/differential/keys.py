"""The types of the key of a large table, each with values that lie where a footer can mislead."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
import pyarrow

from polars_spmd.streaming.runtime.partitioning import can_place_by_range


@dataclass(frozen=True)
class KeyType:
    # From whole numbers around zero to keys, in the same order.
    of: Callable[[pl.Expr], pl.Expr]
    # What other writers than Polars store it as, if that is a type that Polars lacks.
    stored: pyarrow.DataType | None = None
    most_values: int = 20_000
    only_polars: bool = False

    @functools.cached_property
    def has_ranges(self) -> bool:
        """Whether the engine would place a table by ranges of it."""
        return can_place_by_range(pl.select(self.of(pl.lit(0, pl.Int64))).dtypes[0])


def _integers(dtype, middle=0, step=1, **options) -> KeyType:
    return KeyType(lambda i: (i.cast(pl.Int128) * step + middle).cast(dtype), **options)


def _ticks(dtype, middle, step, **options) -> KeyType:
    return KeyType(lambda i: (i * step + middle).cast(dtype), **options)


def _floats(dtype, **options) -> KeyType:
    """Several numbers around zero become zeros of both signs."""

    def of(i):
        zero = pl.when(i % 2 == 0).then(0.0).otherwise(-0.0)
        return pl.when(i.abs() < 3).then(zero).otherwise(i / 4).cast(dtype)

    return KeyType(of, **options)


def _with_nans(dtype) -> KeyType:
    finite = _floats(dtype).of
    return KeyType(
        lambda i: pl.when(i % 7 == 3).then(float("nan")).otherwise(finite(i)).cast(dtype)
    )


def _text(prefix="", dtype=pl.String, **options) -> KeyType:
    """The bytes of the larger half are negative to a writer that takes them as signed."""

    def of(i):
        initial = pl.when(i < 0).then(pl.lit("a")).otherwise(pl.lit("é"))
        return pl.concat_str(pl.lit(prefix), initial, (i + 200_000).cast(pl.String)).cast(dtype)

    return KeyType(of, **options)


def _decimals(precision, scale, step=1) -> KeyType:
    whole, dtype = pl.Decimal(precision, 0), pl.Decimal(precision, scale)
    return KeyType(lambda i: ((i * step).cast(whole).cast(dtype) / 4).cast(dtype))


# In another order than that of its strings.
_ENUM = pl.Enum([str(number) for number in range(200, -201, -1)])
# Seconds up to the night on which Berlin's clocks go forward.
_SPRING = 1_711_846_800
_NOON = 43_200 * 10**9
_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}

KEY_TYPES = {
    "Int8": _integers(pl.Int8, most_values=200),
    "Int16": _integers(pl.Int16),
    "Int32": _integers(pl.Int32),
    "Int64": _integers(pl.Int64),
    "Int64 beyond floats": _integers(pl.Int64, 2**62),
    "Int128": _integers(pl.Int128, step=2**62, only_polars=True),
    # Around the value at which the signed type that stores them turns negative.
    "UInt8": _integers(pl.UInt8, 2**7, most_values=200),
    "UInt16": _integers(pl.UInt16, 2**15),
    "UInt32": _integers(pl.UInt32, 2**31),
    "UInt64": _integers(pl.UInt64, 2**63),
    "UInt128": _integers(pl.UInt128, 2**64, only_polars=True),
    "Float16": _floats(pl.Float16, most_values=200),
    "Float32": _floats(pl.Float32),
    "Float64": _floats(pl.Float64),
    "Float32 with NaN": _with_nans(pl.Float32),
    "Float64 with NaN": _with_nans(pl.Float64),
    "Boolean": KeyType(lambda i: i >= 0),
    "Decimal(9, 2)": _decimals(9, 2),
    "Decimal(18, 3)": _decimals(18, 3, step=10**9),
    "Decimal(38, 10)": _decimals(38, 10, step=10**14),
    "String": _text(),
    "String, 32-bit offsets": _text(stored=pyarrow.string()),
    # Writers cut bounds short at 64 bytes, here inside the digits or before them.
    "String of 68 bytes": _text("é" * 30),
    "String of 300 bytes": _text("z" * 292),
    "Binary": _text(dtype=pl.Binary),
    "Categorical": _text(dtype=pl.Categorical),
    "Enum": KeyType(lambda i: (-i).cast(pl.String).cast(_ENUM), most_values=200),
    "Date": _ticks(pl.Date, 0, 1),
    "date64": _ticks(pl.Date, 0, 1, stored=pyarrow.date64()),
    "timestamp[s]": _ticks(pl.Datetime("ms"), _SPRING * 1000, 1000, stored=pyarrow.timestamp("s")),
    "timestamp[s] with a zone": _ticks(
        pl.Datetime("ms", "Europe/Berlin"),
        0,
        60_000,
        stored=pyarrow.timestamp("s", "Europe/Berlin"),
    ),
    **{f"Datetime({unit})": _ticks(pl.Datetime(unit), 0, 1) for unit in _PER_SECOND},
    **{
        f"Datetime({unit}) with a zone": _ticks(
            pl.Datetime(unit, "Europe/Berlin"), _SPRING * ticks, 600 * ticks + 1
        )
        for unit, ticks in _PER_SECOND.items()
    },
    "duration[s]": _ticks(pl.Duration("ms"), 0, 1000, stored=pyarrow.duration("s")),
    **{f"Duration({unit})": _ticks(pl.Duration(unit), 0, 7) for unit in _PER_SECOND},
    "time32[s]": _ticks(pl.Time, _NOON, 10**9, stored=pyarrow.time32("s")),
    "time32[ms]": _ticks(pl.Time, _NOON, 10**6, stored=pyarrow.time32("ms")),
    "time64[us]": _ticks(pl.Time, _NOON, 10**3, stored=pyarrow.time64("us")),
    "Time": _ticks(pl.Time, _NOON, 1),
}

# Of the key of hive partitions. Their paths sort as text, so that 10 comes before 9.
PARTITION_TYPES = {
    "integer": lambda i: i + 9,
    "negative integer": lambda i: i,
    "float": lambda i: i / 2,
    "boolean": lambda i: i >= 0,
    "date": lambda i: i.cast(pl.Date),
    "datetime": lambda i: (i * 90_000_000).cast(pl.Datetime("us")),
    "text": lambda i: pl.concat_str(pl.lit("é a/b=%"), (i + 9).cast(pl.String)),
}
