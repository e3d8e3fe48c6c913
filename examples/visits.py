"""Visits from click logs: windows, an as-of join and a partitioned sink.

polars-spmd run -n 3 examples/visits.py OUTPUT_FOLDER
"""

import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import polars_spmd as spmd

CLICKS, USERS = 200_000, 2_000
START = datetime(2026, 1, 1)
PAUSE = timedelta(minutes=30)


def write_logs(folder: Path) -> None:
    """Made-up clicks of a week, and the campaigns that each user was shown."""
    random = np.random.default_rng(0)

    def events(count: int, **columns: np.ndarray) -> pl.DataFrame:
        seconds = np.sort(random.choice(7 * 86_400, count, replace=False))
        table = pl.DataFrame({"time": seconds, "user": random.integers(USERS, size=count)})
        return table.with_columns(time=START + pl.duration(seconds="time"), **columns)

    folder.mkdir(parents=True, exist_ok=True)
    pages = random.choice(["home", "search", "item", "checkout"], CLICKS, p=[0.4, 0.3, 0.28, 0.02])
    events(CLICKS, page=pages).write_csv(folder / "clicks.csv")
    shown = random.choice(["mail", "search ad", "video"], 3 * USERS)
    events(3 * USERS, campaign=shown).write_parquet(folder / "campaigns.parquet")


def visits(folder: Path) -> pl.LazyFrame:
    """One row for each run of a user's clicks without a long pause. Plain Polars."""
    clicks = pl.scan_csv(folder / "clicks.csv", try_parse_dates=True)
    campaigns = pl.scan_parquet(folder / "campaigns.parquet")
    begins_visit = (pl.col("time").diff() > PAUSE).fill_null(True)
    return (
        clicks.with_columns(visit=begins_visit.cum_sum().over("user"))
        .group_by("user", "visit")
        .agg(pl.col("time").min(), clicks=pl.len(), bought=(pl.col("page") == "checkout").any())
        .sort("time")
        .join_asof(campaigns, on="time", by="user", tolerance="1d", check_sortedness=False)
        .with_columns(day=pl.col("time").dt.date())
    )


def by_campaign(visits: pl.LazyFrame) -> pl.LazyFrame:
    totals = visits.group_by("campaign").agg(visits=pl.len(), purchases=pl.col("bought").sum())
    return totals.sort("campaign")


if __name__ == "__main__":
    output = Path(sys.argv[1])
    with spmd.SPMDEngine() as engine:
        if engine.rank == 0:
            write_logs(output)
        engine.comm.barrier()  # The other ranks wait for the files.

        # Computed once, and left spread over the ranks for the two queries below.
        table = visits(output).execute(engine=engine).lazy()
        table.sink_parquet(pl.PartitionBy(output / "visits", key="day"), engine=engine)
        summary = by_campaign(table).collect(engine=engine)
        if engine.rank == 0:
            print(summary)
