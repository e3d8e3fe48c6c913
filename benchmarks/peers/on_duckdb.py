"""TPC-H on DuckDB, in the SQL that the tests run through Polars."""

import functools
import re
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.folders import REPOSITORY
from benchmarks.harness.serving import worker_options
from benchmarks.peers.serving import cores_for_each, serve_peer


def read_queries(scale: float) -> dict[str, str]:
    _, *parts = re.split(
        r"-- (q\d\d)\n", (REPOSITORY / "tests/integration/tpch/tpch.sql").read_text()
    )
    queries = dict(zip(parts[::2], parts[1::2], strict=True))
    # The file's fraction is for the tests' scale factor.
    queries["q11"] = queries["q11"].replace("0.003", f"(0.0001 / {scale})")
    return queries


def main() -> None:
    options = worker_options()
    queries, threads = read_queries(options.scale), cores_for_each(1)

    @functools.cache
    def database(folder: Path) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config={"threads": threads})
        connection.execute("SET enable_progress_bar = false")
        for path in folder.glob("*.parquet"):
            connection.read_parquet(str(path)).create_view(path.stem)
        return connection

    def query(name: str, folder: Path) -> pa.Table:
        return database(folder).sql(queries[name]).to_arrow_table()

    database(options.data)
    serve_peer(options, query, threads)


if __name__ == "__main__":
    main()
