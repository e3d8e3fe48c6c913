"""Creates communicators: of the launcher's ranks, or as a copy of another."""

import importlib
import itertools
import numbers
import os
import sys
import threading
import warnings
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator, derive, endpoint_of
from polars_spmd.collectives.bootstrap import forks, rank_process
from polars_spmd.collectives.bootstrap.launchers import TORCHRUN, Launch
from polars_spmd.collectives.bootstrap.uncaught import end_job_on_crash_until
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.ids import IdPath, show
from polars_spmd.collectives.transports.threads import connect_threads
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import CollectiveMismatchError, ScopeError, SPMDError
from polars_spmd.common.version import VERSION

if TYPE_CHECKING:
    from mpi4py import MPI

# Private: tests replace this before the first communicator is made.
_settings = ProtocolConfig()

# Imported only when needed, since that initialises MPI.
_MPI_JOB = "polars_spmd.collectives.bootstrap.mpi_job"

if rank_process.is_launched():
    rank_process.claim()
_launch = rank_process.own_launch()
_IS_A_RANK = _launch is not None and _launch.can_join and _launch.may_have_peers
if _IS_A_RANK and _launch and _launch.is_mpi:
    end_job_on_crash_until(lambda: _MPI_JOB in sys.modules and _import_mpi_job().has_connected())


def world(*, timeout: float | None = 1800.0) -> Communicator:
    """The communicator of the ranks that the launcher started, or of one rank without a launcher.

    The first call is collective, and its thread and task own the root scope. Later calls give the
    same communicator until it is closed, each with the `timeout` that it asks for.
    """
    return _launched_ranks.world(valid_timeout(timeout))


def duplicate(
    comm: "Communicator | MPI.Intracomm | None", *, timeout: float | None
) -> Communicator:
    """Collectively make a communicator over the same ranks, with IDs of its own.

    `None` means the launcher's ranks. The caller owns the new root scope.
    """
    timeout = valid_timeout(timeout)
    if comm is None:
        _launched_ranks.claim_for_this_thread()
        return _launched_ranks.new_communicator("job", timeout)
    if isinstance(comm, Communicator):
        parent = endpoint_of(comm)
        return _copy(parent, parent.take("creating an engine"), timeout)
    return _adopt(comm, timeout)


def abandon(comm: Communicator, error: BaseException) -> None:
    """Close `comm` without waiting. The others' pending and later work on it raises `error`."""
    endpoint_of(comm).abandon(error)


class _LaunchedRanks:
    """The connection to the launcher's ranks, made on first use and kept until exit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._base: Endpoint | None = None
        self._world: Communicator | None = None
        self._creator: threading.Thread | None = None

    def claim_for_this_thread(self) -> None:
        """Ranks match their engines by counting them, which only one thread at a time can do."""
        caller = threading.current_thread()
        with self._lock:
            creator = self._creator or caller
            if rank_process.is_launched() and creator is not caller and creator.is_alive():
                raise ScopeError(
                    f"the thread {creator.name!r} creates this process's engines, and ranks could "
                    "pair one from another thread with the wrong engine. Share one engine, or "
                    "create `SPMDEngine(comm)` inside a scope that has the same name on every "
                    'rank: `with polars_spmd.collective_id_scope(comm, name="..."):`'
                )
            self._creator = caller

    def world(self, timeout: float | None) -> Communicator:
        with self._lock:
            if self._world is None or endpoint_of(self._world).tree.root.is_closed:
                self._world = self.new_communicator("world", timeout)
            elif self._world._timeout != timeout:
                self._world = Communicator(endpoint_of(self._world), timeout)
            return self._world

    def new_communicator(self, label: str, timeout: float | None) -> Communicator:
        with self._lock:
            if self._base is None:
                self._base = _join_launched_ranks(timeout)
        # Counted by label, so it takes no ID from any scope of the program's.
        key = self._base.tree.take(self._base.tree.root, label)
        return _copy(self._base, key, timeout, show(key).removeprefix("/"))


_launched_ranks = _LaunchedRanks()
_adoptions = itertools.count()


def _after_fork() -> None:
    """The child is no rank, and the threads that served the rank's communicators are gone."""
    global _launched_ranks
    _launched_ranks = _LaunchedRanks()
    if _IS_A_RANK or _MPI_JOB in sys.modules:
        forks.exit_without_mpi()


os.register_at_fork(after_in_child=_after_fork)


def _join_launched_ranks(timeout: float | None) -> Endpoint:
    launch = rank_process.own_launch()
    if launch is None or not launch.may_have_peers:
        _warn_if_below_a_wrapper()
        return Endpoint(ProgressThread(connect_threads(1)[0], _settings, "alone"))
    if launch.launcher is TORCHRUN:
        from polars_spmd.collectives.bootstrap import torchrun_job  # It imports this module.

        base = torchrun_job.connect(launch, timeout, _settings)
    else:
        _check_that_mpi_can_join(launch)
        mpi_job = _import_mpi_job()
        base = mpi_job.connect(mpi_job.launched_world(), timeout, _settings)
    compare_versions(base, timeout)
    return base


def _warn_if_below_a_wrapper() -> None:
    rank = rank_process.rank_above()
    if rank is not None and not rank.has_joined and not rank_process.is_told_to_be_alone():
        warnings.warn(
            f"this process works alone, as rank 0 of 1: the launcher's rank is process {rank.pid} "
            "above it, which imported polars_spmd first, or torch under torchrun. If that is only "
            f"a wrapper, leave out its import. {rank_process.WAY_TO_BE_ALONE}",
            RuntimeWarning,
            stacklevel=1,
        )


def _check_that_mpi_can_join(launch: Launch) -> None:
    if not launch.is_mpi:
        raise SPMDError(
            f"this process is one of {launch.size or 'several'} that were started by "
            f"{launch.launcher.name}, and polars_spmd cannot join those into ranks. Start the job "
            f"with `polars-spmd run`, mpirun, srun or torchrun. {rank_process.WAY_TO_BE_ALONE}"
        )
    needs_socket = "PMI_FD" in os.environ and "PMIX_RANK" not in os.environ
    if needs_socket and "mpi4py.MPI" not in sys.modules and not rank_process.launcher_socket():
        raise SPMDError(
            f"this process cannot join the ranks of {launch.launcher.name}, because a program "
            "between them has closed the socket that PMI_FD names. Have that program use `exec`, "
            f"or give `subprocess` close_fds=False. {rank_process.WAY_TO_BE_ALONE}"
        )


def _adopt(comm: "MPI.Intracomm", timeout: float | None) -> Communicator:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(
            f"comm must be a Communicator, an mpi4py intracommunicator or None, not {comm!r}"
        )
    mpi_job = _import_mpi_job()
    # No other group has this one's first process together with that process's count.
    proposal = f"mpi{mpi_job.launched_world().Get_rank()}#{next(_adoptions)}"
    base: Endpoint = mpi_job.connect(comm, timeout, _settings)
    try:
        compare_versions(base, timeout)
        name = Communicator(base, timeout).broadcast(proposal)
        return _copy(base, base.take("joining"), timeout, name)
    finally:
        base.progress.post(base.progress.node.depart_when_unused)


def _import_mpi_job() -> ModuleType:
    try:
        return importlib.import_module(_MPI_JOB)
    except (ImportError, RuntimeError, OSError) as error:
        by = f" by {launch.launcher.name}" if (launch := rank_process.own_launch()) else ""
        raise SPMDError(
            f"this process was started{by} as one of several ranks, but cannot load MPI to join "
            "them. Install 'polars-spmd[mpi]' to use the cluster's own MPI, or "
            f"'polars-spmd[mpich]' to get one as well ({error})"
        ) from error


def _copy(
    parent: Endpoint, key: IdPath, timeout: float | None, name: str | None = None
) -> Communicator:
    operation = Operation(parent.progress, parent.channel, key, timeout)
    endpoint = derive(parent, operation, "creating a communicator", name=name)
    assert endpoint is not None
    return Communicator(endpoint.owned_like(parent, is_copy=True), timeout)


def compare_versions(base: Endpoint, timeout: float | None) -> None:
    """Hashes and serialised plans differ between versions, and row counts between runtimes."""
    versions = Communicator(base, timeout).allgather(_versions())
    for rank, theirs in enumerate(versions):
        if theirs != versions[0]:
            raise CollectiveMismatchError(
                f"all ranks must run the same versions and the same Polars runtime, but rank 0 "
                f"has {versions[0]} and rank {rank} has {theirs}"
            )


@cache
def _versions() -> str:
    return (
        f"polars {pl.__version__} with polars-spmd {VERSION} on {polars_compat.get_runtime_repr()}"
    )


def valid_timeout(timeout: float | None, name: str = "timeout") -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise ValueError(f"{name} must be a positive number of seconds or None, not {timeout!r}")
    return None if timeout is None or timeout > threading.TIMEOUT_MAX else float(timeout)
