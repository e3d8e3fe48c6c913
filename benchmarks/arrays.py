"""All-reduce against mpi4py's own, and the other array collectives beside theirs.

mpirun -n 2 python -m benchmarks.arrays
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

import polars_spmd as spmd
from benchmarks.tables import print_table


def median_seconds_in_turns(
    comm: spmd.Communicator, actions: Mapping[str, Callable[[], object]], runs: int
) -> dict[str, float]:
    """Each run counts the slowest rank. Taking turns exposes all actions to the same noise."""
    seconds = np.zeros((1 + runs, len(actions)))
    for row in seconds:
        for column, action in enumerate(actions.values()):
            comm.barrier()
            started = time.perf_counter()
            action()
            row[column] = time.perf_counter() - started
    slowest = comm.allreduce(seconds[1:], "max")
    return dict(zip(actions, map(statistics.median, slowest.T), strict=True))


def compare(comm: spmd.Communicator, name: str, nbytes: int, runs: int) -> list[str]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rows = max(1, nbytes // 8 // comm.size)
    mine = np.random.default_rng(comm.rank).integers(100, size=(comm.size, rows)).astype(float)
    # MPI writes into memory that it has used before, whereas each result of ours is a new array.
    out = mine.copy()
    ours, theirs = {
        "allreduce": (lambda: comm.allreduce(mine), lambda: world.Allreduce(mine, out)),
        "reduce": (lambda: comm.reduce(mine), lambda: world.Reduce(mine, out)),
        "reducescatter": (
            lambda: comm.reducescatter(mine),
            lambda: world.Reduce_scatter_block(mine, out[0]),
        ),
        "allgather": (lambda: comm.allgather(mine[0]), lambda: world.Allgather(mine[0], out)),
        "broadcast": (lambda: comm.broadcast(mine), lambda: world.Bcast(out)),
    }[name]
    result = ours()
    theirs()
    if result is not None and not np.array_equal(result, out[: len(result)]):
        raise AssertionError(f"{name} differs from MPI's on rank {comm.rank}")
    seconds = median_seconds_in_turns(comm, {"ours": ours, "theirs": theirs}, runs)
    times = [f"{each * 1e3:.2f}" for each in seconds.values()]
    return [name, f"{nbytes >> 10}", *times, f"{seconds['ours'] / seconds['theirs']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=64, help="the largest size")
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    comm, largest = spmd.world(), options.mebibytes << 20
    cases = [("allreduce", size) for size in (1 << 10, largest // 64, largest // 8, largest)]
    cases += [(name, largest) for name in ("reduce", "reducescatter", "allgather", "broadcast")]
    rows = [compare(comm, name, size, options.runs) for name, size in cases]
    if comm.rank == 0:
        print_table(["", "KiB", "ours, ms", "mpi4py, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
