"""Time a query on tables of many small files, of which its filter leaves one."""

import argparse
import statistics
import tempfile
from pathlib import Path

import deltalake
import polars as pl
from pyiceberg.catalog.sql import SqlCatalog

from benchmarks.arguments import count
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner

_ROWS_PER_FILE = 10
_ROUNDS = 3


def make_tables(folder: Path, files: int) -> str:
    """Returns where the Iceberg table's metadata are."""
    rows = pl.select(id=pl.int_range(files * _ROWS_PER_FILE)).with_columns(value=pl.col("id") * 2)
    rows.lazy().sink_parquet(pl.PartitionBy(folder, max_rows_per_file=_ROWS_PER_FILE), mkdir=True)
    paths = sorted(map(str, folder.glob("*.parquet")))
    deltalake.convert_to_deltalake(folder)
    catalog = SqlCatalog("many", uri="sqlite://", warehouse=folder.as_uri())
    catalog.create_namespace("many")
    table = catalog.create_table("many.files", rows.to_arrow().schema)
    table.add_files(paths)
    return table.metadata_location


def measure(runner: Runner, folder: Path, metadata: str) -> list[float]:
    scans = lambda: pl.scan_delta(folder), lambda: pl.scan_iceberg(metadata)
    medians = []
    for scan in scans:
        runs = [runner.timed(lambda s=scan: s().filter(pl.col("id") == 77)) for _ in range(_ROUNDS)]
        assert all(answer.rows() == [(77, 154)] for answer, _ in runs)
        medians.append(statistics.median(seconds for _, seconds in runs))
    return medians


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lakehouse.planning", description=__doc__)
    parser.add_argument("--files", type=count, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    options = parser.parse_args()
    print(f"{'files':>8}{'Delta, s':>12}{'Iceberg, s':>12}")
    for files in options.files:
        with tempfile.TemporaryDirectory() as scratch:
            metadata = make_tables(folder := Path(scratch, "table"), files)
            delta, iceberg = Ranks(options.ranks, 600).call(measure, [folder, metadata])[0]
        print(f"{files:>8}{delta:>12.3f}{iceberg:>12.3f}")


if __name__ == "__main__":
    main()
