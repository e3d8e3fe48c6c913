"""Time TPC-H under mpirun beside plain Polars on the same cores, and check the answers."""

import argparse
import contextlib
import subprocess
import sys

from benchmarks.arguments import count
from benchmarks.harness.command import both_sides, compare_and_report, comparison_parser
from benchmarks.harness.results import check_copies
from benchmarks.peers.contenders import PEERS, peer_contender
from benchmarks.tpch.data import ensure_dataset
from benchmarks.tpch.on_driver import DRIVERS, driver_contender
from benchmarks.tpch.queries import QUERIES
from benchmarks.tpch.variants import QUERIES_AND_VARIANTS, VARIANTS


def query_name(text: str) -> str:
    """Accept 3, q3 or q03, and the name of a variant."""
    number = text.removeprefix("q")
    name = f"q{int(number):02}" if number.isdecimal() else text
    if name not in QUERIES_AND_VARIANTS:
        raise argparse.ArgumentTypeError(f"{text} is not 1 to 22 or one of {', '.join(VARIANTS)}")
    return name


def parse_options() -> argparse.Namespace:
    parser = comparison_parser("benchmarks.tpch", __doc__)
    add = parser.add_argument
    add("--queries", type=query_name, nargs="+", help="such as: 3 q09 q04_unique (default: all 22)")
    add("--process", action="store_true", help="time ProcessEngine as well, with as many ranks")
    add("--ray", action="store_true", help="time RayEngine as well, with as many actors as ranks")
    add("--peers", choices=PEERS, nargs="+", default=[], help="other engines to time as well")
    add("--peer-rounds", type=count, default=1, help="turns of each peer (default: 1)")
    options = parser.parse_args()
    for name in options.peers:
        if options.scale > (most := PEERS[name].largest_scale):
            parser.error(f"{name} runs at scale factor {most:g} at most, as it may exhaust memory")
    return options


def main() -> int:
    options = parse_options()
    queries = options.queries or list(QUERIES)
    if options.variants:
        queries = [name for name in VARIANTS if name.startswith(tuple(queries))]
        if not queries:
            sys.exit("None of these queries has a variant.")
    if options.peers and not QUERIES.keys() >= set(queries):
        sys.exit("Peers run only the 22 queries, not their variants.")

    dataset = ensure_dataset(options.scale)
    contenders = both_sides(options, ["benchmarks.tpch.worker"], dataset.folder, check_copies)
    with contextlib.ExitStack() as stack:
        for name in filter(vars(options).get, DRIVERS):
            driver = driver_contender(name, contenders[1], dataset, options)
            contenders.append(stack.enter_context(driver))
        for name in dict.fromkeys(options.peers):
            try:
                contenders.append(stack.enter_context(peer_contender(name, dataset, options)))
            except subprocess.CalledProcessError as error:
                print(f"{name} is left out, as it could not be set up: {error}")
        return compare_and_report(
            f"TPC-H, scale factor {options.scale:g}", queries, contenders, options
        )


if __name__ == "__main__":
    sys.exit(main())
