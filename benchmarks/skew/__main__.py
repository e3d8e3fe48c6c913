"""Report how evenly the ranks share work with a hot key or a slow rank, and check the answers."""

import argparse
import sys

import polars as pl

from benchmarks.arguments import count, positive_number
from benchmarks.ranks import Ranks
from benchmarks.skew import hot_key, slow_rank
from benchmarks.skew.data import ensure_data


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.skew", description=__doc__)
    add, names = parser.add_argument, [*hot_key.QUERIES, *slow_rank.QUERIES]
    add("--scale", type=positive_number, default=1, help="millions of rows a table (default: 1)")
    add("--ranks", type=count, default=3, help="MPI ranks (default: 3)")
    add("--queries", choices=names, nargs="+", default=names)
    add("--wait", type=positive_number, default=3, help="seconds with no slow rank (default: 3)")
    add("--memory-limit", help="the engine's memory_limit, such as 1GiB (default: none given)")
    add("--timeout", type=positive_number, default=600, help="seconds a job (default: 600)")
    options = parser.parse_args()

    folder = ensure_data(options.scale)
    ranks = Ranks(options.ranks, options.timeout, options.memory_limit)
    print(f"Scale factor {options.scale:g}, {ranks.count} MPI rank(s), Polars {pl.__version__}")
    is_right = True
    if hot := [name for name in options.queries if name in hot_key.QUERIES]:
        is_right &= hot_key.report(ranks, folder, hot)
    if slow := [name for name in options.queries if name in slow_rank.QUERIES]:
        is_right &= slow_rank.report(ranks, folder, slow, options.wait)
    print("\nAll answers equal plain Polars'." if is_right else "\nFAILED")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
