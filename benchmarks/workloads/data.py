"""Generates and scans the workloads' data.

Every float is a multiple of 1/64, so sums are exact in any order and results can be checksummed.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.folders import KEPT, ensure_folder

DATA_ROOT = KEPT / "workloads"

# At scale factor 1.
SALES, CUSTOMERS, PRODUCTS = 2_000_000, 500_000, 10_000
TRADES, QUOTES = 1_000_000, 2_000_000
SYMBOLS = 2_000

_ROW_GROUP_ROWS = 1 << 17
_YEAR_START, _MICROSECONDS_A_YEAR = 1_767_225_600 * 10**6, 365 * 86_400 * 10**6


@dataclass(frozen=True)
class Tables:
    # In random order.
    sales: pl.LazyFrame
    # Sorted by time, as an as-of join needs, with their symbols in random order.
    trades: pl.LazyFrame
    quotes: pl.LazyFrame


def scan(folder: Path) -> Tables:
    return Tables(*(pl.scan_parquet(folder / f"{name}.parquet") for name in _GENERATORS))


def ensure_data(scale: float, root: Path = DATA_ROOT) -> Path:
    """Return the folder of this scale under `root`, and generate it if it is not there."""

    def generate(folder: Path) -> None:
        for seed, (name, table) in enumerate(_GENERATORS.items()):
            write_table(table(np.random.default_rng(seed), scale), folder / f"{name}.parquet")

    return ensure_folder(root / f"sf{scale:g}", generate)


def write_table(table: pl.DataFrame, path: Path, least_row_groups: int = 24) -> None:
    """In enough row groups for a scan to split evenly, however small the table."""
    rows = math.ceil(len(table) / least_row_groups)
    table.write_parquet(path, row_group_size=min(_ROW_GROUP_ROWS, rows))


def amounts(random: np.random.Generator, rows: int) -> np.ndarray:
    return random.integers(1, 64_000, rows) / 64


def _sales(random: np.random.Generator, scale: float) -> pl.DataFrame:
    rows = scaled(SALES, scale)
    return pl.DataFrame(
        {
            "customer": random.integers(scaled(CUSTOMERS, scale), size=rows),
            "product": _labels(random, rows, "product-", scaled(PRODUCTS, scale)),
            "time": _times(random, rows).gather(random.permutation(rows)),
            "quantity": random.integers(1, 20, rows, dtype=np.int32),
            "amount": amounts(random, rows),
        }
    )


def _trades(random: np.random.Generator, scale: float) -> pl.DataFrame:
    rows = scaled(TRADES, scale)
    return _ticks(random, rows).with_columns(
        price=amounts(random, rows), shares=random.integers(1, 1000, rows, dtype=np.int32)
    )


def _quotes(random: np.random.Generator, scale: float) -> pl.DataFrame:
    rows = scaled(QUOTES, scale)
    bids = amounts(random, rows)
    return _ticks(random, rows).with_columns(bid=bids, ask=bids + random.integers(1, 64, rows) / 64)


def _ticks(random: np.random.Generator, rows: int) -> pl.DataFrame:
    return pl.DataFrame(
        {"time": _times(random, rows), "symbol": _labels(random, rows, "S", SYMBOLS)}
    )


def _times(random: np.random.Generator, rows: int) -> pl.Series:
    """Rising through about a year, without ties."""
    steps = random.integers(1, 2 * _MICROSECONDS_A_YEAR // rows, rows)
    return pl.Series(_YEAR_START + steps.cumsum()).cast(pl.Datetime("us"))


def _labels(random: np.random.Generator, rows: int, prefix: str, distinct: int) -> pl.Series:
    names = pl.Series([f"{prefix}{number:06}" for number in range(distinct)])
    return names.gather(random.integers(distinct, size=rows))


def scaled(rows: int, scale: float) -> int:
    return max(1, round(rows * scale))


_GENERATORS = {"sales": _sales, "trades": _trades, "quotes": _quotes}
