"""Where communicators come from."""

import importlib.metadata
import itertools
import numbers
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import polars as pl

from polars_spmd.collectives.communicator import Communicator, derive, endpoint_of
from polars_spmd.collectives.driver import Driver
from polars_spmd.collectives.endpoint import Endpoint
from polars_spmd.collectives.errors import CollectiveMismatchError, ScopeError, SPMDError
from polars_spmd.collectives.failure import capture
from polars_spmd.collectives.ids import Path, show
from polars_spmd.collectives.launcher_environment import is_launched, ranks_on_this_host
from polars_spmd.collectives.operation import Operation
from polars_spmd.collectives.protocol.settings import Settings
from polars_spmd.collectives.thread_ranks import run_thread_ranks
from polars_spmd.collectives.transports.threads import connect_threads
from polars_spmd.collectives.uncaught import end_job_on_crash_until

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["abandon", "duplicate", "ranks_on_this_host", "run_threads", "world"]

T = TypeVar("T")

# Private: tests replace this before the first communicator is made.
_settings = Settings()

# Imported only when needed, since that initialises MPI.
_MPI_JOB = "polars_spmd.collectives.mpi_job"

if is_launched():
    end_job_on_crash_until(lambda: _MPI_JOB in sys.modules and _import_mpi_job().has_connected())


def run_threads(
    fn: Callable[[Communicator], T], ranks: int, *, timeout: float | None = 60.0
) -> list[T]:
    """Run `fn(comm)` on `ranks` threads, and return the results in rank order.

    If a rank raises, so do the others' pending and later operations, and the first error is raised
    here. `timeout` is how many seconds an operation waits for a rank that has not entered it.
    """
    return run_thread_ranks(fn, ranks, valid_timeout(timeout), _settings)


def world(*, timeout: float | None = 1800.0) -> Communicator:
    """The communicator of the ranks that the launcher started, or of one rank without a launcher.

    The first call is collective, and its thread and task own the root scope. Later calls give the
    same communicator until it is closed, each with the `timeout` that it asks for.
    """
    return _launcher.world(valid_timeout(timeout))


def duplicate(
    comm: "Communicator | MPI.Intracomm | None", *, timeout: float | None
) -> Communicator:
    """Collectively make a communicator over the same ranks, with IDs of its own.

    `None` means the launcher's ranks. The caller owns the new root scope.
    """
    timeout = valid_timeout(timeout)
    if comm is None:
        _launcher.claim_for_this_thread()
        return _launcher.new_communicator("job", timeout)
    if isinstance(comm, Communicator):
        parent = endpoint_of(comm)
        return _copy(parent, parent.take("creating an engine"), timeout)
    return _adopt(comm, timeout)


def abandon(comm: Communicator, error: BaseException) -> None:
    """Close `comm` without waiting. The others' pending and later work on it raises `error`."""
    endpoint = endpoint_of(comm)
    endpoint.begin_closing()
    endpoint.tree.close(endpoint.tree.root)
    endpoint.driver.post(endpoint.channel.abandon, capture(error, endpoint.rank))


class _Launcher:
    """The connection to the launcher's ranks, made on first use and kept until exit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lobby: Endpoint | None = None
        self._world: Communicator | None = None
        self._creator: threading.Thread | None = None

    def claim_for_this_thread(self) -> None:
        """Ranks match their engines by counting them, which only one thread at a time can do."""
        caller = threading.current_thread()
        with self._lock:
            creator = self._creator
            if is_launched() and creator and creator is not caller and creator.is_alive():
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
            if self._lobby is None:
                self._lobby = _join_launched_ranks(timeout)
        # Counted by label, so it takes no ID from any scope of the program's.
        key = self._lobby.tree.take(self._lobby.tree.root, label)
        return _copy(self._lobby, key, timeout, show(key).removeprefix("/"))


_launcher = _Launcher()
_adoptions = itertools.count()


def _join_launched_ranks(timeout: float | None) -> Endpoint:
    if not is_launched():
        driver = Driver(connect_threads(1)[0], _settings, "alone")
        return Endpoint(driver, driver.first_channel)
    mpi_job = _import_mpi_job()
    driver = mpi_job.connect(mpi_job.launched_world(), timeout, _settings)
    lobby = Endpoint(driver, driver.first_channel)
    compare_versions(lobby, timeout)
    return lobby


def _adopt(comm: "MPI.Intracomm", timeout: float | None) -> Communicator:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(
            f"comm must be a Communicator, an mpi4py intracommunicator or None, not {comm!r}"
        )
    mpi_job = _import_mpi_job()
    # No other group has this one's first process together with that process's count.
    proposal = f"mpi{mpi_job.launched_world().Get_rank()}#{next(_adoptions)}"
    driver = mpi_job.connect(comm, timeout, _settings)
    lobby = Endpoint(driver, driver.first_channel)
    try:
        compare_versions(lobby, timeout)
        name = Communicator(lobby, timeout).broadcast(proposal)
        return _copy(lobby, lobby.take("joining"), timeout, name)
    finally:
        driver.post(driver.node.depart_when_unused)


def _import_mpi_job() -> ModuleType:
    try:
        return importlib.import_module(_MPI_JOB)
    except (ImportError, RuntimeError, OSError) as error:
        raise SPMDError(
            "this process was started as one of several ranks, but cannot load MPI to join them. "
            "Install 'polars-spmd[mpi]' to use the cluster's own MPI, or 'polars-spmd[mpich]' "
            f"to get one as well ({error})"
        ) from error


def _copy(
    parent: Endpoint, key: Path, timeout: float | None, name: str | None = None
) -> Communicator:
    operation = Operation(parent.driver, parent.channel, key, timeout)
    endpoint = derive(parent, operation, "creating a communicator", name=name)
    assert endpoint is not None
    return Communicator(endpoint.owned_like(parent, is_copy=True), timeout)


def compare_versions(lobby: Endpoint, timeout: float | None) -> None:
    """Hashes and serialised plans differ between versions, which would give wrong answers."""
    versions = Communicator(lobby, timeout).allgather(_versions())
    for rank, theirs in enumerate(versions):
        if theirs != versions[0]:
            raise CollectiveMismatchError(
                f"all ranks must run the same versions, but rank 0 has {versions[0]} "
                f"and rank {rank} has {theirs}"
            )


@cache
def _versions() -> str:
    try:
        own = importlib.metadata.version("polars-spmd")
    except importlib.metadata.PackageNotFoundError:
        own = "(not installed)"
    return f"polars {pl.__version__} with polars-spmd {own}"


def valid_timeout(timeout: float | None, name: str = "timeout") -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise ValueError(f"{name} must be a positive number of seconds or None, not {timeout!r}")
    return None if timeout is None or timeout > threading.TIMEOUT_MAX else float(timeout)
