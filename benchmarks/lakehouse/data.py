"""Makes TPC-H's own Parquet files a Delta and an Iceberg table each, without copying them."""

import os
import subprocess
from pathlib import Path

import deltalake
import polars as pl
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO

from benchmarks.folders import ensure_folder
from benchmarks.programs import find_program
from benchmarks.tpch.data import DATA_ROOT, TABLE_NAMES, Tables, ensure_dataset

FORMATS = ("parquet", "delta", "iceberg")
_ROOT = "benchmark.root"


class FolderAsBucket(PyArrowFileIO):
    """Writes a table with the addresses that it will have once its folder is served by S3."""

    def _local(self, location: str) -> str:
        return location.replace("s3://", f"{self.properties[_ROOT]}/")

    def new_input(self, location: str):
        return super().new_input(self._local(location))

    def new_output(self, location: str):
        file = super().new_output(self._local(location))
        Path(file.location).parent.mkdir(parents=True, exist_ok=True)
        file._location = location
        return file


def parquet_files(scale: float, parts: int) -> dict[str, list[Path]]:
    if parts == 1:
        return {name: [ensure_dataset(scale).path(name)] for name in TABLE_NAMES}

    def generate(folder: Path) -> None:
        options = [f"--scale-factor={scale}", f"--parts={parts}", f"--output-dir={folder}"]
        subprocess.run([find_program("tpchgen-cli"), "parquet", *options], check=True)

    folder = ensure_folder(DATA_ROOT / f"sf{scale:g}-in-{parts}", generate)
    found = {name: [*folder.glob(f"{name}/*.parquet")] for name in TABLE_NAMES}
    return {n: sorted(files, key=lambda p: (len(p.name), p.name)) for n, files in found.items()}


def make_tables(folder: Path, scale: float, parts: int, *, is_bucket: bool = False) -> None:
    """`folder` must be on the data's disk, since the files are linked."""
    base = f"s3://{folder.name}" if is_bucket else str(folder)
    io = {"py-io-impl": f"{__name__}.FolderAsBucket", _ROOT: str(folder.parent)}
    catalog = SqlCatalog("tpch", uri="sqlite://", warehouse=f"{base}/iceberg", **io)
    catalog.create_namespace("tpch")
    for name, files in parquet_files(scale, parts).items():
        (folder / name).mkdir()
        links = [f"{name}/{at:04}.parquet" for at in range(len(files))]
        for file, link in zip(files, links, strict=True):
            os.link(file, folder / link)
        deltalake.convert_to_deltalake(folder / name)
        table = catalog.create_table(f"tpch.{name}", pq.read_schema(files[0]))
        table.add_files([f"{base}/{link}" for link in links])
        (folder / f"{name}.iceberg").write_text(table.metadata_location)


def _for_iceberg(access: dict) -> dict:
    return {
        "s3.endpoint": access["aws_endpoint_url"],
        "s3.region": access["aws_region"],
        "s3.access-key-id": access["aws_access_key_id"],
        "s3.secret-access-key": access["aws_secret_access_key"],
    }


def scan(folder: Path, table_format: str, scale: float, access: dict | None = None) -> Tables:
    """From the server if there is `access` to one. Each call loads the tables anew."""
    base = f"s3://{folder.name}" if access else str(folder)

    def one(name: str) -> pl.LazyFrame:
        if table_format == "delta":
            options = access and access | {"allow_http": "true"}
            return pl.scan_delta(f"{base}/{name}", storage_options=options)
        if table_format == "iceberg":
            location = (folder / f"{name}.iceberg").read_text()
            return pl.scan_iceberg(location, storage_options=access and _for_iceberg(access))
        files = sorted(each.name for each in (folder / name).glob("*.parquet"))
        return pl.scan_parquet([f"{base}/{name}/{e}" for e in files], storage_options=access)

    return Tables(scale, **{name: one(name) for name in TABLE_NAMES})
