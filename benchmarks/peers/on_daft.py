"""TPC-H on Daft, with a Ray cluster on this host. Start it only through `isolation`."""

import os
from pathlib import Path

import daft
import pyarrow as pa
import ray
from ray.cluster_utils import Cluster

from benchmarks.harness.serving import worker_options
from benchmarks.peers import daft_queries
from benchmarks.peers.serving import cores_for_each, serve_peer
from benchmarks.peers.tables import Tables

# What Ray gives a real node. `Cluster` would give 150 MB, and shuffles would spill.
_OBJECT_STORE_SHARE = 0.3


def main() -> None:
    options = worker_options()
    cores = cores_for_each(options.workers)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // options.workers

    def query(name: str, folder: Path) -> pa.Table:
        tables = Tables(daft.read_parquet, folder, options.scale)
        return getattr(daft_queries, name)(tables).to_arrow()

    os.environ["DAFT_PROGRESS_BAR"] = "0"
    # Daft starts one worker on each node.
    cluster = Cluster()
    try:
        for _ in range(options.workers):
            store = int(_OBJECT_STORE_SHARE * memory)
            cluster.add_node(num_cpus=cores, object_store_memory=store, include_dashboard=False)
        ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
        daft.set_runner_ray()
        serve_peer(options, query, cores)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
