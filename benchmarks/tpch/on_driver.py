"""TPC-H from one driver, on `ProcessEngine` or on `RayEngine` with a Ray cluster on this host.

Start it only through `isolation`.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.harness.job import Contender
from benchmarks.harness.outcomes import Answer, Cost
from benchmarks.harness.serving import serve, worker_options
from benchmarks.peers.isolation import loopback_only
from benchmarks.tpch.data import Dataset
from benchmarks.tpch.variants import QUERIES_AND_VARIANTS

DRIVERS = {"process": "process(es)", "ray": "Ray actor(s)"}


@contextmanager
def driver_contender(
    name: str, mpi: Contender, dataset: Dataset, options: argparse.Namespace
) -> Iterator[Contender]:
    """With as many ranks and rounds as `mpi`. Ray is not idle enough to stay through its turns."""
    program = [sys.executable, "-m", __name__, f"--workers={options.ranks}"]
    program += [f"--data={dataset.folder}", f"--scale={dataset.scale}"]
    if name == "ray" and not options.check_only:
        program.append(f"--warm-up={dataset.folder}")
    if options.memory_limit:
        program.append(f"--memory-limit={options.memory_limit}")
    ranks = f"{options.ranks} {DRIVERS[name]}"
    if options.gpu:
        program.append("--gpu")
        ranks += " on GPUs"
    with loopback_only() as isolated:
        command, stays = [*isolated, *program], name != "ray"
        yield replace(mpi, name=name, description=ranks, command=command, ranks=1, stays=stays)


def main() -> None:
    import polars_spmd as spmd

    options = worker_options()
    settings = {"fallback": "raise", "memory_limit": options.memory_limit}
    settings |= {"local_engine": "gpu"} if options.gpu else {}
    with ExitStack() as stack:
        if options.side == "ray":
            import ray

            ray.init(
                "local", num_cpus=options.workers, include_dashboard=False, logging_level="error"
            )
            stack.callback(ray.shutdown)
        kind = spmd.RayEngine if options.side == "ray" else spmd.ProcessEngine
        engine = stack.enter_context(kind(options.workers, **settings))
        threads = engine.run(lambda _: pl.thread_pool_size())[0]

        def run(name: str, folder: Path) -> Answer:
            start = time.monotonic()
            query = QUERIES_AND_VARIANTS[name](Dataset(folder, options.scale).scan())
            answer = query.collect(engine=engine)
            return Answer(answer, Cost(start, time.monotonic(), threads))

        serve(options, run)


if __name__ == "__main__":
    main()
