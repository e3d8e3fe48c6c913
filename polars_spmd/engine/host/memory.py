"""Divides a host's memory among the ranks on it, for Polars, which would count on all of it."""

import os
from collections.abc import Mapping

import polars as pl

from polars_spmd.common.cgroups import memory_limits
from polars_spmd.common.polars_compat import IS_POLARS_1

# Polars sizes its buffers for reads and uploads by this. Polars 2 reads it when it is imported.
_TOTAL = "POLARS_OVERRIDE_TOTAL_MEMORY" if IS_POLARS_1 else "POLARS_OVERRIDE_TOTAL_MEMORY_MB"
# Above this Polars 2 spills by itself. Polars 1 would start to if it were set.
_SPILL_LIMIT = "POLARS_OOC_MEMORY_BUDGET_MB"
_DEFAULT_FRACTION = 0.8
_MB = 10**6


def usable_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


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
