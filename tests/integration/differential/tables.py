"""Generates small tables of every data type, as the source code that builds them."""

from dataclasses import dataclass
from random import Random

# Tables and queries are text, so that a failure can be printed as a script.
IMPORTS = """\
import zoneinfo
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from math import inf, nan

import polars as pl
import polars.selectors as cs
from polars import col

import polars_spmd as spmd
"""


@dataclass(frozen=True)
class ColumnType:
    dtype: str
    # Few, so that there are duplicates and joins find matches.
    values: tuple[str, ...]


def _types(dtypes: str, values: str) -> list[ColumnType]:
    return [ColumnType(dtype, tuple(values.split(" | "))) for dtype in dtypes.split(" | ")]


# Multiples of a quarter add up exactly in any order.
_FLOATS = "0.0 | -0.0 | 0.25 | 1.0 | -1.5 | 2.0 | 7.75"
_WORDS = "'a' | 'b' | '' | '12' | 'é' | 'longer than twelve bytes'"
_ENUM = "pl.Enum(['b', 'é', 'longer than twelve bytes', 'a', '12', '', 'unused'])"
# Around the night on which Berlin's clocks go forward, and around the ends of months.
_INSTANTS = " | ".join(
    f"datetime(2024, {rest})"
    for rest in ("1, 31", "2, 29, 12", "3, 30, 23", "3, 31", "3, 31, 1, 30", "3, 31, 4", "4, 1, 9")
)

_INTEGERS = [
    *_types("pl.Int8 | pl.Int16 | pl.Int32 | pl.Int64 | pl.Int128", "0 | 1 | 2 | 3 | -1 | -7"),
    *_types("pl.UInt8 | pl.UInt16 | pl.UInt32 | pl.UInt64", "0 | 1 | 2 | 3 | 9"),
]
_NUMBERS = [
    *_INTEGERS[2:4],
    *_types("pl.Int8", "0 | 1 | -3 | 100 | 127"),
    *_types("pl.Int64 | pl.UInt32", "0 | 1 | 2 | 3 | 5 | 8 | 13 | 21 | 34"),
    *_types("pl.Float32 | pl.Float64", _FLOATS),
    *_types("pl.Float32 | pl.Float64", f"{_FLOATS} | nan | -nan | inf"),
]
_TIMES = [
    *_types("pl.Int32 | pl.Int64", "-4 | 0 | 1 | 2 | 3 | 5 | 6 | 11 | 20"),
    *_types("pl.Date", " | ".join(f"date(2024, {m}, {d})" for m in (2, 3) for d in (1, 2, 4, 29))),
    *_types("pl.Datetime('us') | pl.Datetime('ms', 'Europe/Berlin')", _INSTANTS),
    *_types("pl.Datetime('ns', 'Asia/Kathmandu')", _INSTANTS),
]
_OTHERS = [
    *_types("pl.Boolean", "True | False"),
    *_types(f"pl.String | pl.String | pl.Categorical | {_ENUM}", _WORDS),
    *_types("pl.Binary", r"b'' | b'a' | b'\x00' | b'\xff\x00 more than twelve'"),
    *_types("pl.Int128", "0 | -1 | 2**100 | -(2**100) | 2**64"),
    *_types("pl.UInt64 | pl.UInt128", "0 | 1 | 2**63 | 2**64 - 1"),
    *_types("pl.Decimal(10, 2) | pl.Decimal(38, 4)", "Decimal(0) | Decimal('1.25') | Decimal(-7)"),
    *_types("pl.Time", "time(0) | time(12, 30) | time(23, 59, 59, 999999)"),
    *_types("pl.Duration('us') | pl.Duration('ns')", "timedelta(0) | timedelta(-1) | timedelta(3)"),
    *_types("pl.Null", "None"),
]
_NESTED = [
    *_types("pl.List(pl.Int64) | pl.List(pl.Int8)", "[] | [1] | [1, 2] | [2, 1] | [None] | [3, 3]"),
    *_types("pl.List(pl.Float64)", "[] | [0.0] | [-0.0] | [nan, 1.0] | [-nan, 1.0]"),
    *_types("pl.List(pl.String) | pl.List(pl.Categorical)", "[] | ['a'] | ['b', 'a'] | [None]"),
    *_types("pl.List(pl.List(pl.Int32))", "[] | [[]] | [[1], None] | [[1], [2, 3]]"),
    *_types("pl.Array(pl.Int32, 2)", "[1, 2] | [2, 1] | [None, 1] | [None, None]"),
    *_types(
        "pl.Struct({'p': pl.Int64, 'q': pl.String})"
        " | pl.Struct({'p': pl.Float64, 'q': pl.Categorical})",
        "{'p': 1, 'q': 'a'} | {'p': 1, 'q': None} | {'p': 0, 'q': 'b'} | {'p': None, 'q': None}",
    ),
    *_types("pl.List(pl.Struct({'p': pl.Int64}))", "[] | [{'p': 1}] | [{'p': None}, None]"),
]
_ALL = [*_INTEGERS[::3], *_NUMBERS[-2:], *_TIMES[2:], *_OTHERS, *_NESTED]
_KINDS = {
    "k": _INTEGERS,
    "key": _ALL,
    "x": _NUMBERS,
    "t": _TIMES,
    "v": _ALL,
    "w": [*_NESTED, *_OTHERS[:5]],
}


def generate_tables(random: Random, count: int, height: int | None = None) -> list[str]:
    """Tables that mostly share their column types, so that they can be joined and stacked."""
    usual = {name: random.choice(types) for name, types in _KINDS.items()}
    tables = []
    for _ in range(count):
        types = {
            name: usual[name] if random.random() < 0.85 else random.choice(_KINDS[name])
            for name in _KINDS
        }
        rows = height or random.choices([0, 1, 3, 7, 12, 24], weights=[1, 1, 4, 12, 12, 3])[0]
        columns = "".join(f"    {_column(random, *each, rows)},\n" for each in types.items())
        # A sort leaves its flag on the column.
        flag = f".sort({random.choice('kxt')!r}, descending={random.random() < 0.3})"
        tables.append(f"pl.DataFrame([\n{columns}])" + flag * (random.random() < 0.15))
    return tables


def _column(random: Random, name: str, column_type: ColumnType, height: int) -> str:
    nulls = random.choices([0, 0.15, 0.6, 1], weights=[12, 12, 3, 1])[0]
    values = (
        "None" if random.random() < nulls else random.choice(column_type.values)
        for _ in range(height)
    )
    return f"pl.Series({name!r}, [{', '.join(values)}], {column_type.dtype})"


def generate_split(random: Random, height: int, ranks: int) -> list[int]:
    """The heights of all ranks' parts but the last: uneven, and often empty."""
    cuts = [0]
    for _ in range(ranks - 1):
        cuts.append(random.choice([*cuts, height] if random.random() < 0.25 else range(height + 1)))
    cuts.sort()
    return [cuts[rank + 1] - cuts[rank] for rank in range(ranks - 1)]
