"""Time writing TPC-H's lineitem as a table partitioned by month, and an upsert of 1% of its rows.

Each contender runs in processes of its own, with all the cores.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import deltalake
import polars as pl
from pyiceberg.catalog.sql import SqlCatalog

from benchmarks.arguments import count, positive_number
from benchmarks.folders import KEPT, REPOSITORY
from benchmarks.sides import open_runner, python_for
from benchmarks.tpch.data import ensure_dataset

KEYS = ["l_orderkey", "l_linenumber"]
MONTH = (pl.col("l_shipdate").dt.year() * 100 + pl.col("l_shipdate").dt.month()).alias("month")
IS_CHANGED = pl.struct(KEYS).hash() % 100 == 0
CHANGE = pl.col("l_quantity") + 1
LIMIT = "512MiB"

# What is timed, the format, and who does it. An upsert starts from the table that we have written.
CONTENDERS = [
    ("write", "delta", "spmd"),
    ("write", "delta", "polars"),
    ("write", "delta", "deltalake"),
    ("write", "iceberg", "spmd"),
    ("write", "iceberg", "polars"),
    ("upsert", "delta", "spmd"),
    ("upsert", "delta", f"spmd in {LIMIT}"),
    ("upsert", "delta", "deltalake"),
    ("upsert", "iceberg", "spmd"),
]


def catalog_in(folder: Path) -> SqlCatalog:
    return SqlCatalog("tpch", uri=f"sqlite:///{folder}/catalog", warehouse=folder.as_uri())


def prepare(folder: Path, table_format: str, rows: pl.LazyFrame) -> None:
    """An empty table, since Polars' own writers partition only one that exists."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    empty = rows.clear().collect()
    if table_format == "delta":
        deltalake.write_deltalake(folder, empty, partition_by="month")
        return
    (catalog := catalog_in(folder)).create_namespace("tpch")
    with catalog.create_table("tpch.lineitem", empty.to_arrow().schema).update_spec() as spec:
        spec.add_identity("month")


def work_of(what: str, table_format: str, who: str, folder: Path, source: Path) -> Callable:
    rows = pl.scan_parquet(source).with_columns(MONTH)
    changes = pl.scan_parquet(folder.parent / "changes.parquet")
    table = folder if table_format == "delta" else catalog_in(folder).load_table("tpch.lineitem")

    def merge(_engine: object) -> None:
        on = " AND ".join(f"t.{key} = s.{key}" for key in KEYS)
        aliases = {"source_alias": "s", "target_alias": "t"}
        merger = deltalake.DeltaTable(table).merge(changes.collect(), on, **aliases)
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    if what == "upsert":
        return merge if who == "deltalake" else lambda e: e.upsert(changes, table, on=KEYS)
    if table_format == "iceberg":
        return lambda engine: rows.sink_iceberg(table, mode="append", engine=engine)
    if who == "spmd":
        return lambda engine: engine.sink_delta(rows, table, mode="append")
    options = {"partition_by": "month"} if who == "deltalake" else None
    return lambda _: rows.sink_delta(table, mode="append", delta_write_options=options)


def run_one(what: str, table_format: str, who: str, folder: str, source: str) -> None:
    """In the contender's processes. Rank 0 prints the seconds, and its peak memory in MiB."""
    side = "spmd" if who.startswith("spmd") else "plain"
    with open_runner(side, LIMIT if who.endswith(LIMIT) else None) as runner:
        work = work_of(what, table_format, who, Path(folder), Path(source))
        _, cost = runner.measured(lambda: work(runner.engine))
        if runner.rank == 0:
            print(cost.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)


def summary(rows: pl.LazyFrame) -> pl.DataFrame:
    checked = pl.struct(*KEYS, "l_quantity", "month").hash().sum()
    return rows.select(pl.len(), checked).collect(engine="streaming")


def compare(scale: float, ranks: int, rounds: int, contenders: list[tuple[str, str, str]]) -> None:
    source = ensure_dataset(scale).path("lineitem")
    rows = pl.scan_parquet(source).with_columns(MONTH)
    dtype = rows.collect_schema()["l_quantity"]
    after = rows.with_columns(pl.when(IS_CHANGED).then(CHANGE.cast(dtype)).otherwise("l_quantity"))
    expected = {"write": summary(rows), "upsert": summary(after)}
    found = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=KEPT) as scratch:
        folder = Path(scratch, "table")
        after.filter(IS_CHANGED).sink_parquet(Path(scratch, "changes.parquet"))

        def run(what: str, table_format: str, who: str) -> list[float]:
            python = python_for("spmd" if who.startswith("spmd") else "plain", ranks)
            arguments = ["--worker", what, table_format, who, str(folder), str(source)]
            os.sync()
            time.sleep(1)
            output = subprocess.check_output(
                [*python, "-m", __spec__.name, *arguments], cwd=REPOSITORY
            )
            return [*map(float, output.split())]

        for turn in range(rounds):
            for what, table_format, who in contenders[:: -1 if turn % 2 else 1]:
                prepare(folder, table_format, rows)
                if what == "upsert":
                    run("write", table_format, "spmd")
                found[what, table_format, who].append(run(what, table_format, who))
                if table_format == "delta":
                    written = pl.scan_delta(folder)
                else:
                    written = pl.scan_iceberg(catalog_in(folder).load_table("tpch.lineitem"))
                if not summary(written).equals(expected[what]):
                    sys.exit(f"The {what} of {who} has left other rows in {table_format}.")

    medians = {
        key: [*map(statistics.median, zip(*each, strict=True))] for key, each in found.items()
    }
    print(f"lineitem by month, scale factor {scale:g}, {ranks} ranks, medians of {rounds} rounds")
    print(f"{'':<32}{'seconds':>8}{'to the fastest other':>22}{'MiB a process':>15}")
    for (what, table_format, who), (seconds, memory) in medians.items():
        others = (m[0] for (w, _, by), m in medians.items() if w == what and "spmd" not in by)
        ratio = seconds / min(others, default=seconds)
        print(f"{what:<8}{table_format:<9}{who:<15}{seconds:8.2f}{ratio:22.2f}{memory:15.0f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lakehouse.writes", description=__doc__)
    parser.add_argument("--scale", type=positive_number, default=3, help="default: 3")
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=count, default=3, help="default: 3")
    parser.add_argument("--only", nargs="+", default=[], help="such as: write delta")
    parser.add_argument("--worker", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_one(*options.worker)
        return
    chosen = [each for each in CONTENDERS if {*options.only} <= {*each}]
    compare(options.scale, options.ranks, options.rounds, chosen)


if __name__ == "__main__":
    main()
