"""The program that `on_s3` launches. The data's folder is a bucket of the server."""

from pathlib import Path

import polars as pl

from benchmarks.harness.outcomes import Answer
from benchmarks.harness.serving import serve, worker_options
from benchmarks.lakehouse import data
from benchmarks.object_server import storage_options_for
from benchmarks.sides import open_runner
from benchmarks.tpch.data import TABLE_NAMES, Tables
from benchmarks.tpch.variants import QUERIES_AND_VARIANTS


def main() -> None:
    options = worker_options("endpoint", "format", "tables")
    access = storage_options_for(options.endpoint) | {"aws_access_key_id": options.side}

    def scan(folder: Path) -> Tables:
        if options.format != "parquet":
            return data.scan(Path(options.tables), options.format, options.scale, access)
        urls = {name: f"s3://{folder.name}/{name}.parquet" for name in TABLE_NAMES}
        scans = {name: pl.scan_parquet(url, storage_options=access) for name, url in urls.items()}
        return Tables(options.scale, **scans)

    with open_runner(options.side, options.memory_limit, gpu=options.gpu) as runner:

        def run(name: str, folder: Path) -> Answer:
            query = QUERIES_AND_VARIANTS[name]
            return Answer(*runner.measured(lambda: runner.collect(query(scan(folder)))))

        serve(options, run, runner.rank)


if __name__ == "__main__":
    main()
