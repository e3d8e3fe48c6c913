"""Divides a host's cores and memory among its ranks."""

import os
import warnings
from collections.abc import Mapping

import polars as pl

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.collectives.bootstrap.launchers import SRUN, TORCHRUN, first_count
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.engine.host.capacity import cpus_of, usable_bytes, usable_cores

_THREADS = "POLARS_MAX_THREADS"
# Polars sizes its buffers for reads and uploads by this. Polars 2 reads it when it is imported.
_TOTAL = "POLARS_OVERRIDE_TOTAL_MEMORY" if IS_POLARS_1 else "POLARS_OVERRIDE_TOTAL_MEMORY_MB"
# Above this Polars 2 spills by itself. Polars 1 would start to if it were set.
_SPILL_LIMIT = "POLARS_OOC_MEMORY_BUDGET_MB"
_DEFAULT_FRACTION = 0.8
_MB = 10**6


def divide_cores() -> int | None:
    """Size Polars' thread pool for this rank, unless the user has. Call it before Polars works."""
    ranks, granted = rank_process.ranks_on_this_host(), _granted_by_srun()
    divide_memory(ranks)
    if (ranks == 1 and granted is None) or _THREADS in os.environ:
        return None
    # The launcher's cores are the job's. If it has pinned this rank to fewer, those count.
    per_rank = granted or len(cpus_of(rank_process.launcher_process())) / ranks
    threads = max(1, int(min(per_rank, usable_cores(ranks))))
    use_threads(threads)
    return threads


def _granted_by_srun() -> float | None:
    """Under an mpirun in a Slurm job these variables describe other tasks than the ranks."""
    launch = rank_process.own_launch()
    if launch is None or not launch.may_have_peers:
        return None
    if launch.launcher is TORCHRUN and SRUN.is_in(os.environ):  # It is itself the task.
        per_task = first_count(os.environ, "SLURM_CPUS_PER_TASK")
        return per_task and per_task / rank_process.ranks_on_this_host()
    if launch.launcher is not SRUN:
        return None
    on_node = first_count(os.environ, "SLURM_CPUS_ON_NODE")
    per_rank = on_node / rank_process.ranks_on_this_host() if on_node else None
    return first_count(os.environ, "SLURM_CPUS_PER_TASK") or per_rank


def use_threads(threads: int) -> None:
    """Size Polars' thread pool, unless that has been done."""
    os.environ.setdefault(_THREADS, str(threads))
    pl.Config.reload_env_vars()


def warn_if_too_late(threads: int | None) -> None:
    if threads is not None and pl.thread_pool_size() > threads:
        warnings.warn(
            f"Polars started {pl.thread_pool_size()} threads before polars_spmd was imported, but "
            f"this rank's share of the host is {threads}; import polars_spmd before using Polars, "
            f"or set {_THREADS}",
            RuntimeWarning,
            stacklevel=3,
        )


def divide_memory(processes: int) -> None:
    if settings := memory_settings(processes, os.environ):
        os.environ.update(settings)
        pl.Config.reload_env_vars()


def memory_settings(processes: int, environment: Mapping[str, str]) -> dict[str, str]:
    """For each of the `processes` on this host. None where `environment` has such a setting."""
    if processes == 1 or _TOTAL in environment or _SPILL_LIMIT in environment:
        return {}
    per_rank = usable_bytes() // processes
    if IS_POLARS_1:
        return {_TOTAL: str(per_rank)}
    try:
        spill_limit = int(per_rank * float(environment["POLARS_OOC_MEMORY_BUDGET_FRACTION"]))
    except (KeyError, ValueError, OverflowError):
        spill_limit = int(per_rank * _DEFAULT_FRACTION)
    return {_TOTAL: str(max(1, per_rank // _MB)), _SPILL_LIMIT: str(max(1, spill_limit // _MB))}
