"""`ProcessEngine`, which starts its own ranks."""

import os
from collections.abc import Sequence
from typing import Any

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.collectives.bootstrap.launchers import first_count
from polars_spmd.common.errors import CommandError, SPMDError
from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.launcher.placement import Placement, names_only_this_host, place
from polars_spmd.engine.process.backend import ProcessBackend
from polars_spmd.engine.process.hosts import LauncherStarter
from polars_spmd.engine.process.local import LocalStarter
from polars_spmd.engine.remote.engine import RemoteEngine, check_ranks


class ProcessEngine(RemoteEngine):
    """Runs Polars queries in processes that it starts: pass it as `engine=` to `collect` and kin.

    On one machine it needs neither MPI nor Ray. Any number of threads may use it. A rank that dies
    is replaced, and the queries whose inputs still exist run again. The ranks end with the driver.

    Args:
        ranks: How many to start. By default one for each usable core, for each of `hosts`, or for
            each task of a Slurm allocation of several nodes.
        hosts: As for `polars-spmd run --hosts`, such as `"a:4,b:2"`, or a list. It needs MPI.
        threads: For each rank. By default, its share of its host's cores.
        address: Where the driver listens for other hosts. By default, on the way to them.
        ports: The ports to choose from, for the driver and the ranks. By default, any free one.
        start_timeout: Seconds that the ranks get to start, or `None`.
        options: Those of `SPMDEngine`.
    """

    def __init__(
        self,
        ranks: int | None = None,
        *,
        hosts: str | Sequence[str] | None = None,
        threads: int | None = None,
        address: str | None = None,
        ports: range | None = None,
        start_timeout: float | None = 120.0,
        **options: Any,
    ) -> None:
        _refuse_inside_a_rank()
        for name, count in (("ranks", ranks), ("threads", threads)):
            if count is not None:
                check_ranks(count, name)
        placement, is_local = _placement(ranks, hosts)

        def open_backend(_needs_gpu: bool) -> ProcessBackend:
            if is_local:
                return ProcessBackend(LocalStarter(placement.ranks, threads))
            try:
                return ProcessBackend(LauncherStarter(placement, threads, address, ports))
            except CommandError as error:
                raise SPMDError(f"several hosts need MPI's launcher, but {error}") from None

        super().__init__(placement.ranks, open_backend, None, ports, start_timeout, options)


def _placement(ranks: int | None, hosts: str | Sequence[str] | None) -> tuple[Placement, bool]:
    """And whether all ranks are on this host."""
    if hosts is None and (first_count(os.environ, "SLURM_JOB_NUM_NODES") or 1) == 1:
        return Placement(int(ranks or usable_cores()), {}), True
    if not isinstance(hosts, str | None):
        if not isinstance(hosts, Sequence) or not all(isinstance(each, str) for each in hosts):
            raise TypeError(
                f"hosts must be text such as 'a:4,b:2', or a list of such, not {hosts!r}"
            )
        hosts = ",".join(hosts)
    try:
        placement = place(ranks and int(ranks), hosts)
    except CommandError as error:
        raise ValueError(str(error)) from None
    return placement, bool(placement.hosts) and names_only_this_host(placement.hosts)


def _refuse_inside_a_rank() -> None:
    if rank_process.is_told_to_be_alone():
        return
    if rank_process.is_a_worker():
        raise SPMDError(
            "this process is itself a rank of a driver, and each would start ranks of its own. "
            "If a module creates the engine when it is imported, move that into a function. "
            f"If it is meant, set {rank_process.ALONE}=1"
        )
    if rank_process.is_launched():
        raise SPMDError(
            "this process is already one of several ranks, and each would start ranks of its own. "
            "Start the script with plain `python`, or use SPMDEngine. "
            f"If it is meant, set {rank_process.ALONE}=1"
        )
