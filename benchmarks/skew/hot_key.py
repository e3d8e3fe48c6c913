"""Joins, sorts and aggregations with 90% of the rows on one key."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from polars import col

from benchmarks.digests import Digest, digest
from benchmarks.harness.outcomes import Cost
from benchmarks.harness.results import check_shares
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.skew.data import HOT_SHARE, Tables, scan
from benchmarks.tables import mebibytes, print_table

_AS_TEXT = col("page").cast(pl.String)

QUERIES: dict[str, Callable[[Tables], pl.LazyFrame]] = {
    "join": lambda t: t.visits.join(t.pages, on="page"),
    "join_swapped": lambda t: t.pages.join(t.visits, on="page"),
    "join_left": lambda t: t.visits.join(t.pages, on="page", how="left"),
    # Neither side of this one can be all-gathered, or pruned by the other's keys.
    "join_full": lambda t: t.visits.join(t.pages, on="page", how="full"),
    "join_string": lambda t: t.visits.with_columns(_AS_TEXT).join(
        t.pages.with_columns(_AS_TEXT), on="page"
    ),
    "sort": lambda t: t.visits.sort("page"),
    "sort_stable": lambda t: t.visits.sort("page", maintain_order=True),
    "groups": lambda t: t.visits.group_by("page").agg(pl.len(), col("seconds").sum()),
    "groups_distinct": lambda t: t.visits.group_by("page").agg(col("visitor").n_unique()),
    "groups_median": lambda t: t.visits.group_by("page").agg(col("seconds").median()),
}
_ORDERED = {"sort": ["page"], "sort_stable": ["page", "visitor", "seconds"]}


@dataclass(frozen=True)
class Work:
    """One rank's part in one query."""

    share: Digest
    cost: Cost
    processor_seconds: float


def measure(runner: Runner, folder: Path, names: Sequence[str]) -> list[Work]:
    def run(name: str) -> Work:
        started = time.process_time()
        share, cost = runner.measured(lambda: runner.collect_local(QUERIES[name](scan(folder))))
        used = time.process_time() - started
        runner.barrier()
        work = Work(digest(share, _ORDERED.get(name, ())), cost, used)
        runner.barrier()
        return work

    run(names[0])  # Loads what the first query would otherwise pay for.
    return [run(name) for name in names]


def report(ranks: Ranks, folder: Path, names: Sequence[str]) -> bool:
    """Print the figures, and return whether every answer is right."""
    rows, is_right = [], True
    for name, *works in zip(names, *ranks.call(measure, [folder, names]), strict=True):
        expected = QUERIES[name](scan(folder)).collect(engine="streaming")
        try:
            check_shares([work.share for work in works], digest(expected, _ORDERED.get(name, ())))
        except AssertionError as difference:
            print(f"{name} is WRONG: {difference}")
            is_right = False
            continue
        heights = [work.share.rows for work in works]
        rows.append(
            [
                name,
                " ".join(map(str, heights)),
                _imbalance(heights),
                _imbalance([work.processor_seconds for work in works]),
                f"{max(work.cost.seconds for work in works):.2f}",
                mebibytes(sum(work.cost.bytes_sent for work in works)),
            ]
        )
    print(f"\n{HOT_SHARE:.0%} of the rows on one key")
    header = ["query", "result rows by rank", "max/mean: rows", "CPU time", "time, s", "sent, MiB"]
    print_table(header, rows)
    return is_right


def _imbalance(amounts: Sequence[float]) -> str:
    return f"{max(amounts) / statistics.fmean(amounts):.2f}"
