"""Join, sort and write more than the ranks may hold, and report each rank's peak heap."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import polars as pl

from benchmarks.arguments import count, positive_number
from benchmarks.digests import Digest, assert_same_digest, digest, joined
from benchmarks.harness.outcomes import Cost
from benchmarks.heap import HeapLog
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.tables import mebibytes, print_table
from benchmarks.tpch.data import Dataset, ensure_dataset

SORT_KEY = "l_partkey"


def items_with_orders(dataset: Dataset) -> pl.LazyFrame:
    tables = dataset.scan()
    return tables.lineitem.join(tables.orders, left_on="l_orderkey", right_on="o_orderkey")


def write_sorted(runner: Runner, dataset: Dataset, output: Path) -> tuple[int, Cost]:
    """Runs on each rank, and returns its process ID and what the query cost it."""
    query = items_with_orders(dataset).sort(SORT_KEY)
    parts = pl.PartitionBy(output, max_rows_per_file=1_000_000)
    _, cost = runner.measured(lambda: query.sink_parquet(parts, engine=runner.engine))
    return os.getpid(), cost


def check_output(dataset: Dataset, output: Path) -> int:
    """Return the number of rows, or raise AssertionError. Neither table is ever held whole."""
    parts = sorted(output.glob("*.parquet"))
    if not parts:
        raise AssertionError("There are no parts.")
    last_key = None

    def check_order(batch: pl.DataFrame) -> None:
        nonlocal last_key
        keys = batch[SORT_KEY].to_numpy()
        if (keys[1:] < keys[:-1]).any() or (last_key is not None and keys[0] < last_key):
            raise AssertionError(f"The rows are not sorted by {SORT_KEY}.")
        last_key = keys[-1]

    written = _streamed_digest(pl.scan_parquet(parts), check_order)
    # The checksum of the values ignores their order, so plain Polars need not sort.
    assert_same_digest(written, _streamed_digest(items_with_orders(dataset), lambda _: None))
    return written.rows


def _streamed_digest(table: pl.LazyFrame, inspect: Callable[[pl.DataFrame], None]) -> Digest:
    pieces = [digest(table.clear().collect())]
    objections: list[AssertionError] = []

    def take(batch: pl.DataFrame) -> bool:
        """True stops the query. An error raised here would reach the caller as Polars' own."""
        try:
            if batch.height:
                inspect(batch)
        except AssertionError as objection:
            objections.append(objection)
        pieces.append(digest(batch))
        return bool(objections)

    table.sink_batches(take, engine="streaming")
    if objections:
        raise objections[0]
    return joined(pieces)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    add = parser.add_argument
    add("--scale", type=positive_number, default=1, help="TPC-H scale factor (default: 1)")
    add("--ranks", type=count, default=2, help="MPI ranks (default: 2)")
    add("--memory-limit", default="1GiB", help="the engine's, or none (default: 1GiB)")
    add("--timeout", type=positive_number, default=1800, help="seconds (default: 1800)")
    options = parser.parse_args()
    limit = None if options.memory_limit == "none" else options.memory_limit
    dataset, heaps = ensure_dataset(options.scale), HeapLog()

    # Beside the data, as the temporary directory may be in memory.
    with tempfile.TemporaryDirectory(dir=dataset.folder.parent, prefix="output-") as scratch:
        output = Path(scratch, "parts")
        ranks = Ranks(options.ranks, options.timeout, limit)
        runs = ranks.call(write_sorted, [dataset, output], heaps)
        print(f"lineitem joined to orders, sorted by {SORT_KEY} and written in parts")
        print(f"Scale factor {options.scale:g}, memory_limit {limit}, Polars {pl.__version__}\n")
        rows = []
        for rank, (process, cost) in enumerate(runs):
            heap = mebibytes(heaps.peak(cost.start, cost.end).by_process.get(process, 0))
            rows.append([str(rank), f"{cost.seconds:.1f}", heap, mebibytes(cost.bytes_sent)])
        print_table(["rank", "time, s", "peak heap (RssAnon), MiB", "sent, MiB"], rows)
        try:
            print(f"\nAll {check_output(dataset, output)} rows are right and in order.")
        except AssertionError as difference:
            print(f"\nWRONG: {difference}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
