"""The environment variables of a rank: what its launcher says, and what we set. Needs no MPI."""

import os
import secrets
import sys
from collections.abc import Mapping

from polars_spmd.collectives.bootstrap.launchers import PMIX, Launch, find_launch, on_this_host
from polars_spmd.collectives.bootstrap.rank_process import rank_above

# Set by users, for processes that are meant to work separately.
ALONE = "POLARS_SPMD_ALONE"
WAY_TO_BE_ALONE = f"If each process is meant to work alone, as rank 0 of 1, set {ALONE}=1"
# Set by `polars-spmd run`, which looks for this tag on the message of a rank that ends the job.
ABORT_TAG = "_POLARS_SPMD_ABORT_TAG"
SUPERVISED = "_POLARS_SPMD_SUPERVISED"

_PID = os.getpid()
_HASH_SEED = "PYTHONHASHSEED"
_DRAWN_SEED = str(1 + secrets.randbelow(2**32 - 1))


def own_launch() -> Launch | None:
    """`None` if no launcher has started this process as a rank."""
    if is_told_to_be_alone() or _is_a_ray_rank() or rank_above() is not None:
        return None
    launch = find_launch(os.environ, only_mpi=is_supervised())
    if launch is not None and launch.is_mpi and launch.may_have_peers:
        return launch
    return _launch_that_mpi_knows() or launch


def _launch_that_mpi_knows() -> Launch | None:
    """Covers every other launcher, if the program has started MPI itself."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _PID or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    world = mpi.COMM_WORLD
    return Launch(PMIX, world.Get_rank(), world.Get_size()) if world.Get_size() > 1 else None


def is_supervised() -> bool:
    """Whether `polars-spmd run` has started this very process as a rank."""
    return os.environ.get(SUPERVISED) == str(os.getpid())


def is_told_to_be_alone() -> bool:
    return os.environ.get(ALONE) == "1"


def _is_a_ray_rank() -> bool:
    """Its variables describe whatever started Ray on its host."""
    return "POLARS_SPMD_RAY_RANK" in os.environ


def launched_rank() -> int | None:
    launch = own_launch()
    return None if launch is None else launch.rank


def is_launched() -> bool:
    """Whether this process may be one of several ranks."""
    launch = own_launch()
    return launch is not None and launch.may_have_peers


def ranks_on_this_host() -> int:
    """How many of the job's ranks share this host; 1 without a launcher."""
    return 1 if _is_a_ray_rank() else on_this_host(os.environ)[1]


def rank_on_this_host() -> int | None:
    return None if _is_a_ray_rank() else on_this_host(os.environ)[0]


def drop_mpi_settings() -> None:
    """Those that kept MPI on loopback. Once it runs, they would only confine other users of UCX."""
    for name in os.environ.pop("_POLARS_SPMD_ONLY_FOR_MPI", "").split():
        os.environ.pop(name, None)


def shared_hash_seed(*environments: Mapping[str, str]) -> dict[str, str]:
    """One seed for all ranks, since a UDF may call `hash`: the first that is set, or a new one."""
    given = (each.get(_HASH_SEED) for each in (*environments, os.environ))
    return {_HASH_SEED: next((seed for seed in given if seed and seed != "random"), _DRAWN_SEED)}
