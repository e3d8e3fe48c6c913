"""Time TPC-H from an S3 server on loopback, under mpirun beside plain Polars from that server."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness.command import both_sides, compare_and_report, comparison_parser
from benchmarks.harness.results import check_copies
from benchmarks.lakehouse.data import FORMATS, make_tables
from benchmarks.object_server import serving
from benchmarks.tpch.__main__ import query_name
from benchmarks.tpch.data import ensure_dataset
from benchmarks.tpch.queries import QUERIES


def main() -> int:
    parser = comparison_parser("benchmarks.tpch.on_s3", __doc__)
    add = parser.add_argument
    add("--queries", type=query_name, nargs="+", help="such as: 3 q09 (default: all 22)")
    add("--delay", type=float, default=20, help="milliseconds added to a request (default: 20)")
    add("--format", choices=FORMATS, default="parquet", help="default: parquet")
    options = parser.parse_args()
    dataset = ensure_dataset(options.scale)
    with (
        serving(dataset.folder.parent, options.delay / 1000) as server,
        tempfile.TemporaryDirectory(dir=dataset.folder.parent) as tables,
    ):
        if options.format != "parquet":
            make_tables(Path(tables), options.scale, 1, is_bucket=True)
        worker = ["benchmarks.tpch.s3_worker", server.endpoint, options.format, tables]
        # The server tells the sides apart by their keys.
        sides = both_sides(options, worker, dataset.folder, check_copies)
        title = f"TPC-H from {options.format} on S3 with {options.delay:g} ms a request"
        title += f", scale factor {options.scale:g}"
        status = compare_and_report(title, options.queries or list(QUERIES), sides, options)
        requests = server.take_requests()
    for side in sides:
        own = [each for each in requests if each.access_key == side.name]
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(e.kind for e in own).items())
        print(f"In all, {side.name} made {counts}, for {sum(e.length for e in own) >> 20} MiB.")
    return status


if __name__ == "__main__":
    sys.exit(main())
