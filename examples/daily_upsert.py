"""A daily job: joins a day's payments to a Delta table of accounts, and upserts the new balances.

polars-spmd run -n 3 examples/daily_upsert.py FOLDER 2027-01-01

It needs the extra `delta`, and makes up its data. Running a day again changes nothing.
"""

import sys
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

import polars_spmd as spmd

ACCOUNTS, PAYMENTS, REGIONS = 100_000, 20_000, 4


def payments_of(day: date) -> pl.LazyFrame:
    """Some are from new accounts, and some close theirs."""
    random = np.random.default_rng(day.toordinal())
    accounts = random.integers(ACCOUNTS + 1000, size=PAYMENTS)
    amounts, closes = random.integers(-500, 500, PAYMENTS), random.random(PAYMENTS) < 0.01
    return pl.LazyFrame({"account": accounts, "amount": amounts, "closes": closes})


def first_accounts() -> pl.LazyFrame:
    accounts = pl.LazyFrame({"account": np.arange(ACCOUNTS), "balance": 1000, "day": date.min})
    return accounts.cast({"balance": pl.Int64}).with_columns(region=pl.col("account") % REGIONS)


def changes(accounts: pl.LazyFrame, day: date) -> pl.LazyFrame:
    """Plain Polars."""
    totals = payments_of(day).group_by("account").agg(pl.sum("amount"), pl.any("closes"))
    return (
        totals.join(accounts, on="account", how="left")
        .filter(pl.col("day").ne_missing(day))
        .select(
            "account",
            "closes",
            balance=pl.col("balance").fill_null(0) + pl.col("amount"),
            day=day,
            region=pl.col("account") % REGIONS,
        )
    )


if __name__ == "__main__":
    table, day = Path(sys.argv[1], "accounts"), date.fromisoformat(sys.argv[2])
    with spmd.SPMDEngine(fallback="raise") as engine:
        engine.sink_delta(first_accounts(), table, mode="ignore", partition_by="region")
        engine.upsert(changes(pl.scan_delta(table), day), table, on="account", delete="closes")

        by_region = pl.scan_delta(table).group_by("region").agg(pl.len(), pl.sum("balance"))
        summary = by_region.sort("region").collect(engine=engine)
        if engine.rank == 0:
            print(summary)
