"""Time TPC-H from Delta and Iceberg tables, beside the same Parquet files, in one job."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from polars.testing import assert_frame_equal

from benchmarks.arguments import count, positive_number
from benchmarks.folders import KEPT, fill_page_cache
from benchmarks.lakehouse.data import FORMATS, make_tables, scan
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.tpch.queries import QUERIES


def measure(runner: Runner, folder: Path, scale: float, rounds: int, names: list[str]) -> dict:
    times = defaultdict(list)
    for turn in range(rounds + 1):
        for name in names:
            answers = []
            for kind in FORMATS[turn % 3 :] + FORMATS[: turn % 3]:
                answer, seconds = runner.timed(lambda: QUERIES[name](scan(folder, kind, scale)))  # noqa: B023
                answers.append(answer)
                if turn:  # The first fills the caches.
                    times[name, kind].append(seconds)
            for answer in answers[1:]:
                assert_frame_equal(answer, answers[0])
    return {key: statistics.median(each) for key, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lakehouse.scans", description=__doc__)
    parser.add_argument("--scale", type=positive_number, default=3, help="default: 3")
    parser.add_argument("--files", type=count, default=1, help="of each table (default: 1)")
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=count, default=3, help="default: 3")
    parser.add_argument("--queries", nargs="+", choices=QUERIES, default=[*QUERIES], metavar="q01")
    options = parser.parse_args()
    KEPT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KEPT) as scratch:
        make_tables(folder := Path(scratch), options.scale, options.files)
        fill_page_cache(folder)
        arguments = folder, options.scale, options.rounds, options.queries
        times = Ranks(options.ranks, 3000).call(measure, arguments)[0]
    print(f"TPC-H, scale factor {options.scale:g}, {options.ranks} ranks, median seconds")
    print("     ", *(f"{kind:>8}" for kind in FORMATS))
    for name in options.queries:
        print(f"{name:<5}", *(f"{times[name, kind]:8.3f}" for kind in FORMATS))
    totals = [sum(times[name, kind] for name in options.queries) for kind in FORMATS]
    print("total", *(f"{each:8.3f}" for each in totals))
    print("ratio", *(f"{each / totals[0]:8.2f}" for each in totals))


if __name__ == "__main__":
    main()
