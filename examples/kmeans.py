"""k-means inside an mpi4py program: cached points, and an operator that calls collectives.

polars-spmd run -n 3 examples/kmeans.py
"""

import json
from functools import partial

import numpy as np
import polars as pl
from mpi4py import MPI

import polars_spmd as spmd

POINTS, CLUSTERS, MOST_ROUNDS = 30_000, 4, 100
LABELLED = pl.Schema({"x": pl.Float64(), "y": pl.Float64(), "cluster": pl.Int64()})


def simulate() -> pl.DataFrame:
    """Made-up measurements around four places, one in ten of them faulty."""
    random = np.random.default_rng(0)
    places = np.array([[0, 0], [5, 1], [1, 6], [7, 7]])
    points = random.choice(places, POINTS) + random.normal(size=(POINTS, 2))
    return pl.DataFrame(points, ["x", "y"]).with_columns(is_valid=random.random(POINTS) > 0.1)


def kmeans(rows: pl.DataFrame, comm: spmd.Communicator, centres: np.ndarray) -> pl.DataFrame:
    """This rank's rows, each with its cluster, by Lloyd's algorithm on the rows of all ranks."""
    points = rows.select("x", "y").to_numpy()
    for _ in range(MOST_ROUNDS):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        is_member = nearest == np.arange(len(centres))[:, None]
        sums = comm.allreduce(is_member @ points)
        counts = comm.allreduce(is_member.sum(axis=1, keepdims=True))
        previous, centres = centres, np.where(counts > 0, sums / counts.clip(1), centres)
        # All ranks get the same bits from allreduce, so they stop in the same round.
        if np.array_equal(centres, previous):
            break
    return rows.with_columns(cluster=nearest)


if __name__ == "__main__":
    # The program's own part: rank 0 has the measurements, and hands them out with mpi4py.
    world = MPI.COMM_WORLD
    parts = np.array_split(simulate().to_numpy(), world.size) if world.rank == 0 else None
    mine = pl.DataFrame(world.scatter(parts), ["x", "y", "is_valid"], orient="row")

    with spmd.SPMDEngine(world) as engine:
        valid = engine.partitioned(mine).filter(pl.col("is_valid") == 1).select("x", "y")
        # Filtered and balanced once, and kept on the ranks for the two queries below.
        points = spmd.repartition(valid).execute(engine=engine).lazy()
        first = points.head(CLUSTERS).collect(engine=engine).to_numpy()
        labelled = spmd.map_partitions(points, partial(kmeans, centres=first), schema=LABELLED)
        clusters = labelled.group_by("cluster").agg(pl.mean("x", "y"), points=pl.len())
        summary = clusters.sort("cluster").collect(engine=engine)

    # The engine has worked on a duplicate, so the communicator is still the program's.
    read = world.reduce(mine.height)
    if world.rank == 0:
        rounded = summary.with_columns(pl.col("x", "y").round(6))
        print(json.dumps({"read": read, "clusters": rounded.to_dicts()}, indent=2))
