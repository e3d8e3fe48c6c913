"""Divides a host's cores among the ranks on it."""

import math
import os
import warnings

import polars as pl

from polars_spmd.collectives.bootstrap.launcher_environment import own_launch, ranks_on_this_host
from polars_spmd.collectives.bootstrap.launchers import SRUN, first_count
from polars_spmd.collectives.bootstrap.rank_process import launcher_process
from polars_spmd.common.cgroups import cpu_quotas
from polars_spmd.engine.host.memory import divide_memory

_VARIABLE = "POLARS_MAX_THREADS"


def divide_cores() -> int | None:
    """Size Polars' thread pool for this rank, unless the user has. Call it before Polars works."""
    ranks, granted = ranks_on_this_host(), _granted_by_srun()
    divide_memory(ranks)
    if (ranks == 1 and granted is None) or _VARIABLE in os.environ:
        return None
    # The launcher's cores are the job's. If it has pinned this rank to fewer, those count.
    per_rank = granted or len(cpus_of(launcher_process())) / ranks
    threads = max(1, int(min(len(cpus_of(0)), per_rank, _cgroup_cores() / ranks)))
    use_threads(threads)
    return threads


def _granted_by_srun() -> float | None:
    """Under an mpirun in a Slurm job these variables describe other tasks than the ranks."""
    launch = own_launch()
    if launch is None or launch.launcher is not SRUN or not launch.may_have_peers:
        return None
    on_node = first_count(os.environ, "SLURM_CPUS_ON_NODE")
    per_rank = on_node / ranks_on_this_host() if on_node else None
    return first_count(os.environ, "SLURM_CPUS_PER_TASK") or per_rank


def use_threads(threads: int) -> None:
    """Size Polars' thread pool, unless that has been done."""
    os.environ.setdefault(_VARIABLE, str(threads))
    pl.Config.reload_env_vars()


def usable_cores() -> int:
    """Those that this process may run on, within its cgroup's quota."""
    return max(1, int(min(len(cpus_of(0)), _cgroup_cores())))


def warn_if_too_late(threads: int | None) -> None:
    if threads is not None and pl.thread_pool_size() > threads:
        warnings.warn(
            f"Polars started {pl.thread_pool_size()} threads before polars_spmd was imported, but "
            f"this rank's share of the host is {threads}; import polars_spmd before using Polars, "
            f"or set {_VARIABLE}",
            RuntimeWarning,
            stacklevel=3,
        )


def cpus_of(process: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # Not Linux, or the parent has gone.
        return frozenset(range(os.cpu_count() or 1))


def _cgroup_cores() -> float:
    return min(cpu_quotas(), default=math.inf)
