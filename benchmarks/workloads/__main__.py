"""Time a group-by, a sort, a window and an as-of join beside plain Polars, and check them."""

import sys

from benchmarks.harness.command import both_sides, compare_and_report, comparison_parser
from benchmarks.harness.results import check_shares
from benchmarks.workloads.data import ensure_data
from benchmarks.workloads.queries import ORIGINALS, WORKLOADS


def main() -> int:
    parser = comparison_parser("benchmarks.workloads", __doc__)
    parser.add_argument("--queries", choices=WORKLOADS, nargs="+", default=ORIGINALS)
    options = parser.parse_args()
    queries = options.queries
    if options.variants:
        queries = [n for n in WORKLOADS if n not in ORIGINALS and n.startswith(tuple(queries))]

    data = ensure_data(options.scale)
    contenders = both_sides(options, "benchmarks.workloads.worker", data, check_shares)
    return compare_and_report("Workloads", queries, contenders, options)


if __name__ == "__main__":
    sys.exit(main())
