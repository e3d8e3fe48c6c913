"""Generates and scans TPC-H data. `python -m benchmarks.tpch.data SCALE` prints its folder."""

import argparse
import subprocess
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from benchmarks.arguments import positive_number
from benchmarks.folders import KEPT, ensure_folder
from benchmarks.programs import find_program

DATA_ROOT = KEPT / "tpch"


@dataclass(frozen=True)
class Tables:
    """What a query is built from: the eight tables, and the scale factor, which q11 needs."""

    scale: float
    customer: pl.LazyFrame
    lineitem: pl.LazyFrame
    nation: pl.LazyFrame
    orders: pl.LazyFrame
    part: pl.LazyFrame
    partsupp: pl.LazyFrame
    region: pl.LazyFrame
    supplier: pl.LazyFrame


TABLE_NAMES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier")


@dataclass(frozen=True)
class Dataset:
    """A folder with one Parquet file for each table, as `tpchgen-cli` writes it."""

    folder: Path
    scale: float

    def path(self, table: str) -> Path:
        return self.folder / f"{table}.parquet"

    def scan(self) -> Tables:
        return Tables(self.scale, **{t: pl.scan_parquet(self.path(t)) for t in TABLE_NAMES})


def ensure_dataset(scale: float, root: Path = DATA_ROOT) -> Dataset:
    """Return the data set of this scale under `root`, and generate it if it is not there."""

    def generate(folder: Path) -> None:
        options = [f"--scale-factor={scale}", f"--output-dir={folder}"]
        subprocess.run([find_program("tpchgen-cli"), "parquet", *options], check=True)

    return Dataset(ensure_folder(root / f"sf{scale:g}", generate), scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scale", type=positive_number)
    print(ensure_dataset(parser.parse_args().scale).folder)
