"""A scan and aggregation with one slow rank.

A row costs a wait, not computation, so a rank's speed does not depend on there being a core for it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from polars import col

import polars_spmd as spmd
from benchmarks.digests import Digest, digest
from benchmarks.harness.results import check_shares
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.skew.data import scan
from benchmarks.tables import print_table

SLOWDOWN = 8

# Each takes the table, and its column `seconds` at a price.
QUERIES: dict[str, Callable[[pl.LazyFrame, pl.Expr], pl.LazyFrame]] = {
    "slow_groups": lambda visits, seconds: (
        visits.with_columns(seconds).group_by(col("visitor") % 100).agg(col("seconds").sum())
    ),
    "slow_total": lambda visits, seconds: visits.filter(seconds > 100).select(
        pl.len(), col("seconds").sum()
    ),
}


@dataclass(frozen=True)
class Work:
    """One rank's part in one run."""

    share: Digest
    seconds: float
    rows_read: int


def measure(
    runner: Runner, folder: Path, name: str, seconds_a_row: float, slow_ranks: Sequence[int | None]
) -> list[Work]:
    """One run for each choice of the slow rank."""
    one_at_a_time = threading.Lock()  # Or a rank with more threads would be faster.

    def run(wait: float) -> Work:
        heights = []

        @spmd.rank_local
        def pay(batch: pl.Series) -> pl.Series:
            with one_at_a_time:
                heights.append(len(batch))
                time.sleep(len(batch) * wait)
            return batch

        priced = col("seconds").map_batches(pay, pl.Float64, is_elementwise=True)
        query = QUERIES[name](scan(folder).visits, priced)
        share, cost = runner.measured(lambda: runner.collect_local(query))
        return Work(digest(share), cost.seconds, sum(heights))

    run(0)  # Loads what the first run would otherwise pay for.
    return [run(seconds_a_row * (SLOWDOWN if slow == runner.rank else 1)) for slow in slow_ranks]


def report(ranks: Ranks, folder: Path, names: Sequence[str], even_seconds: float) -> bool:
    """Print the figures, and return whether every answer is right."""
    visits = scan(folder).visits
    seconds_a_row = even_seconds * ranks.count / visits.select(pl.len()).collect().item()
    # Rank 0 also coordinates, so it may matter which rank is the slow one.
    slow_ranks = [None, *sorted({0, ranks.count - 1})]
    total_speed = ranks.count - 1 + 1 / SLOWDOWN
    rows, is_right = [], True
    for name in names:
        runs = [*zip(*ranks.call(measure, [folder, name, seconds_a_row, slow_ranks]), strict=True)]
        expected = digest(QUERIES[name](visits, col("seconds")).collect(engine="streaming"))
        try:
            for works in runs:
                check_shares([work.share for work in works], expected)
        except AssertionError as difference:
            print(f"{name} is WRONG: {difference}")
            is_right = False
            continue
        times = [max(work.seconds for work in works) for works in runs]
        ideal = times[0] * ranks.count / total_speed
        for slow, works, seconds in zip(slow_ranks, runs, times, strict=True):
            read = " ".join(str(work.rows_read) for work in works)
            against = ["-", "-"] if slow is None else [f"{ideal:.2f}", f"{seconds / ideal:.2f}"]
            rows.append([name, str(slow).lower(), read, f"{seconds:.2f}", *against])
    print(f"\nOne rank {SLOWDOWN} times slower")
    print_table(["query", "slow rank", "rows read by rank", "time, s", "ideal, s", "ratio"], rows)
    return is_right
