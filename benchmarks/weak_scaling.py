"""Compare a rank's peak heap among few ranks and many, with as many rows on each."""

import argparse
import os
import sys
from pathlib import Path

import polars as pl

from benchmarks.arguments import count, positive_number
from benchmarks.harness.outcomes import Cost
from benchmarks.heap import HeapLog
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.suites.catalog import SUITES
from benchmarks.tables import mebibytes, print_table

# So high that nothing spills, which would hide a rank's growth.
_MEMORY_LIMIT = "8GiB"


def run_query(runner: Runner, suite: str, name: str, folder: Path) -> tuple[int, Cost]:
    """Runs on each rank."""
    query = SUITES[suite].queries[name].build(SUITES[suite].open(folder))
    return os.getpid(), runner.measured(lambda: runner.collect_local(query))[1]


def largest_heap(options: argparse.Namespace, name: str, ranks: int) -> int:
    """In a job of its own, whose heap no earlier query has grown."""
    folder, heaps = SUITES[options.suite].ensure_data(round(options.scale * ranks, 9)), HeapLog()
    job = Ranks(ranks, options.timeout, _MEMORY_LIMIT)
    runs = job.call(run_query, [options.suite, name, folder], heaps)
    return max(heaps.peak(e.start, e.end).by_process.get(process, 0) for process, e in runs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weak_scaling", description=__doc__)
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("--queries", nargs="+", help="only these (default: all)")
    add("--scale", type=positive_number, default=0.1, help="for each rank (default: 0.1)")
    add("--ranks", type=count, nargs=2, default=[2, 8], help="(default: 2 8)")
    add("--timeout", type=positive_number, default=600, help="seconds (default: 600)")
    options = parser.parse_args()
    known, rows = SUITES[options.suite].queries, []
    if unknown := [name for name in options.queries or () if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    for name in options.queries or known:
        few, many = (largest_heap(options, name, ranks) for ranks in options.ranks)
        rows.append([name, mebibytes(few), mebibytes(many), f"{many / few:.2f}"])
    print(f"Scale factor {options.scale:g} for each rank, Polars {pl.__version__}\n")
    print_table(["query", *(f"{each} ranks, MiB" for each in options.ranks), "ratio"], rows)
    print("\nHeaps are the largest rank's peak RssAnon.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
