"""TPC-H on Bodo, whose driver spawns its ranks."""

import os
import warnings
from pathlib import Path

import pandas
import pyarrow as pa

from benchmarks.harness.serving import worker_options
from benchmarks.peers.serving import serve_peer
from benchmarks.peers.tables import Tables


def main() -> None:
    options = worker_options()
    os.environ["BODO_NUM_WORKERS"] = str(options.workers)  # Read at import.
    # The ranks would say at every scan of `nation` that it is too small to split.
    os.environ["PYTHONWARNINGS"] = "ignore:Total number of row groups"
    import bodo.pandas
    from bodo.pandas.utils import BodoLibFallbackWarning

    from benchmarks.peers import bodo_queries

    # A query that fell back would be timed on pandas, in one process.
    warnings.simplefilter("error", BodoLibFallbackWarning)

    def query(name: str, folder: Path) -> pa.Table:
        result = getattr(bodo_queries, name)(
            Tables(bodo.pandas.read_parquet, folder, options.scale)
        )
        if isinstance(result, bodo.pandas.DataFrame):
            result.execute_plan()
        return pa.Table.from_pandas(pandas.DataFrame(result), preserve_index=False)

    serve_peer(options, query, threads=1)


if __name__ == "__main__":
    main()
