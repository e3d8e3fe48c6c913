"""Divides a host's cores among the ranks on it."""

import math
import os
import warnings
from pathlib import Path

import polars as pl

from polars_spmd.collectives.launch import ranks_on_this_host

_VARIABLE = "POLARS_MAX_THREADS"


def share_cores() -> int | None:
    """Size Polars' thread pool for this rank, unless the user has. Call it before Polars works."""
    ranks = ranks_on_this_host()
    if ranks == 1 or _VARIABLE in os.environ:
        return None
    # The launcher's cores are the job's. If it has pinned this rank to fewer, those count.
    shared = min(len(cpus_of(os.getppid())), _cgroup_cores())
    threads = max(1, min(len(cpus_of(0)), int(shared // ranks)))
    use_threads(threads)
    return threads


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
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # No cgroup, or "max".
        return math.inf
