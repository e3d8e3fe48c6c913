"""What the launcher says about the job through environment variables. Needs no MPI."""

import os
import re

# An MPI launcher's own variables come first: one that runs inside a Slurm job inherits Slurm's.
# `SLURM_NTASKS` is not among them, as it is also set for a batch script that launched nothing.
_WORLD_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Set by launchers that do not say how many ranks there are.
_RANK = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_LOCAL_RANK = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)

# Set by `polars-spmd run`, which looks for this tag on the message of a rank that ends the job.
ABORT_TAG = "_POLARS_SPMD_ABORT_TAG"


def launched_ranks() -> int | None:
    """How many ranks the launcher started; `None` if it does not say, or there is none."""
    return _first_count(_WORLD_SIZE)


def launched_rank() -> int | None:
    return _first_count(_RANK)


def is_launched() -> bool:
    """Whether this process may be one of several ranks."""
    ranks = launched_ranks()
    return launched_rank() is not None if ranks is None else ranks > 1


def ranks_on_this_host() -> int:
    """How many of the job's ranks share this host; 1 without a launcher."""
    return _first_count(_LOCAL_SIZE) or _slurm_tasks_on_this_node() or 1


def rank_on_this_host() -> int | None:
    return _first_count(_LOCAL_RANK)


def drop_mpi_settings() -> None:
    """Those that kept MPI on loopback. Once it runs, they would only confine other users of UCX."""
    for name in os.environ.pop("_POLARS_SPMD_ONLY_FOR_MPI", "").split():
        os.environ.pop(name, None)


def _first_count(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _slurm_tasks_on_this_node() -> int | None:
    # The format is "4(x2),3": four tasks on each of the first two nodes, three on the third.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    node = _first_count(("SLURM_NODEID",)) or 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None
