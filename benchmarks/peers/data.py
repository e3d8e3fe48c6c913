"""A copy of TPC-H for peers that cannot read string views: plain strings, and floats.

`python -m benchmarks.peers.data SCALE` prints its folder.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.arguments import positive_number
from benchmarks.folders import ensure_folder
from benchmarks.tpch.data import TABLE_NAMES, Dataset, ensure_dataset

# Daft hands out whole files to its workers.
_FILES_A_TABLE = 8


def ensure_copy(dataset: Dataset) -> Path:
    """Return a folder with a folder of files for each table, with the original's row groups."""

    def fill(folder: Path) -> None:
        for table in TABLE_NAMES:
            _copy(pq.ParquetFile(dataset.path(table)), folder / table)

    return ensure_folder(dataset.folder.with_name(f"{dataset.folder.name}-floats"), fill)


def _copy(source: pq.ParquetFile, folder: Path) -> None:
    def converted(row_group: int) -> pl.DataFrame:
        rows = pl.DataFrame(source.read_row_group(row_group))
        return rows.cast({pl.selectors.decimal(): pl.Float64})

    folder.mkdir()
    oldest = pl.CompatLevel.oldest()
    schema = converted(0).to_arrow(compat_level=oldest).schema
    files = np.array_split(range(source.num_row_groups), min(source.num_row_groups, _FILES_A_TABLE))
    for number, row_groups in enumerate(files):
        with pq.ParquetWriter(folder / f"{number}.parquet", schema, store_schema=False) as writer:
            for row_group in row_groups:
                writer.write_table(converted(row_group).to_arrow(compat_level=oldest))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scale", type=positive_number)
    print(ensure_copy(ensure_dataset(parser.parse_args().scale)))
