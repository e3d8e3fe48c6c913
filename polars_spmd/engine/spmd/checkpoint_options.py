"""Has an engine's ranks agree on their job, and check that all see its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.query_scope import run_collectively
from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.options import JobSpec


@contextmanager
def joining_job(comm: Communicator, spec: JobSpec) -> Iterator[CheckpointJob]:
    """Collective. Rank 0's job counts, and holds its lease until the block ends."""
    job = CheckpointJob(comm.allgather(spec)[0])
    try:
        is_made = run_collectively(comm, "checkpoint_dir", lambda _: comm.rank > 0 or job.open())
        made, seen = zip(*comm.allgather((is_made, job.is_seen)), strict=True)
        if all(made) and not all(seen):
            raise SPMDError(
                f"rank {seen.index(False)} does not see what rank 0 has written to {job.folder}. "
                "Give a checkpoint_dir that all ranks share, or a URL"
            )
        yield job
    finally:
        job.release()
