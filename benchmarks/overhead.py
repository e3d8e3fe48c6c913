"""The fixed cost of a query: the median time of trivial ones, on MPI ranks and in plain Polars."""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import polars as pl

from benchmarks.arguments import count
from benchmarks.sides import SIDES, Side, launch, open_runner

ROWS = 100
WARM_UP_RUNS = 10
TABLE_FILE = "tiny.parquet"
TIMES_FILE = "times.json"


def filter_and_sum(source: pl.LazyFrame) -> pl.LazyFrame:
    return source.filter(pl.col("x") % 2 == 0).select(pl.col("x").sum())


def measure(side: Side, folder: Path, repeats: int) -> None:
    """Runs in the launched processes, and leaves each query's times in `folder`."""
    with open_runner(side) as runner:
        frame = pl.read_parquet(folder / TABLE_FILE)
        queries: dict[str, Callable[[], pl.LazyFrame]] = {
            "in-memory frame": lambda: filter_and_sum(frame.lazy()),
            "Parquet file": lambda: filter_and_sum(pl.scan_parquet(folder / TABLE_FILE)),
        }
        times = {}
        for name, build in queries.items():
            runs = [runner.timed(build) for _ in range(WARM_UP_RUNS + repeats)]
            if any(answer.item() != sum(range(0, ROWS, 2)) for answer, _ in runs):
                raise AssertionError(f"The sum over the {name} is wrong.")
            times[name] = [seconds for _, seconds in runs[WARM_UP_RUNS:]]
        if runner.rank == 0:
            (folder / TIMES_FILE).write_text(json.dumps(times))


def compare(ranks: int, rounds: int, repeats: int) -> None:
    times: dict[Side, dict[str, list[float]]] = {side: defaultdict(list) for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pl.DataFrame({"x": range(ROWS)}).write_parquet(folder / TABLE_FILE)
        for side in SIDES * rounds:
            arguments = ["--worker", side, scratch, f"--repeats={repeats}"]
            if status := launch(side, ranks, "benchmarks.overhead", arguments):
                sys.exit(f"The {side} side exited with status {status}.")
            for name, seconds in json.loads((folder / TIMES_FILE).read_text()).items():
                times[side][name] += seconds

    print(f"Filter and sum of {ROWS} rows, Polars {pl.__version__}, ranks: {ranks}")
    print(f"{'median, ms':<18}{'plain':>8}{'spmd':>8}{'difference':>12}")
    for name in times["plain"]:
        plain, spmd = (1000 * statistics.median(times[side][name]) for side in SIDES)
        print(f"{name:<18}{plain:>8.2f}{spmd:>8.2f}{spmd - plain:>+12.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=count, default=3, help="turns of each side (default: 3)")
    parser.add_argument("--repeats", type=count, default=100, help="runs a turn (default: 100)")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        side, folder = options.worker
        measure(side, Path(folder), options.repeats)
    else:
        compare(options.ranks, options.rounds, options.repeats)


if __name__ == "__main__":
    main()
