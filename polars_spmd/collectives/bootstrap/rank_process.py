"""Finds out from the environment whether this process is a rank, and which. Needs no MPI.

A wrapper script above the rank has its variables too, and so has any program that the rank runs.
The first process to import this package, or mpi4py, or under torchrun torch, is the rank, and
leaves a note for those below.
"""

import functools
import hashlib
import multiprocessing
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from polars_spmd.collectives.bootstrap import launchers

NOTE = "_POLARS_SPMD_RANK_PROCESS"
# Set by users, for processes that are meant to work separately.
ALONE = "POLARS_SPMD_ALONE"
WAY_TO_BE_ALONE = f"If each process is meant to work alone, as rank 0 of 1, set {ALONE}=1"
# Set by `polars-spmd run`, which looks for this tag on the message of a rank that ends the job.
ABORT_TAG = "_POLARS_SPMD_ABORT_TAG"
SUPERVISED = "_POLARS_SPMD_SUPERVISED"
# Set by a driver for the processes that it starts as its ranks.
WORKER = "_POLARS_SPMD_WORKER"

_PID = os.getpid()
_HASH_SEED = "PYTHONHASHSEED"
_DRAWN_SEED = str(1 + secrets.randbelow(2**32 - 1))


class RankProcess(NamedTuple):
    """Identifies the process that is the rank, as noted in the variable `NOTE`."""

    pid: int
    has_joined: int
    # The inode of its connection to the launcher, or 0.
    socket: int
    variables: int


def own_launch() -> launchers.Launch | None:
    """`None` if no launcher has started this process as a rank."""
    if is_told_to_be_alone() or is_a_worker() or rank_above() is not None:
        return None
    launch = launchers.find_launch(os.environ, only_mpi=_is_mpi_innermost())
    if launch is not None and launch.can_join and launch.may_have_peers:
        return launch
    return _launch_that_mpi_knows() or launch


def _is_mpi_innermost() -> bool:
    if is_supervised():
        return True
    if not launchers.TORCHRUN.is_in(os.environ):
        return False
    mpi = launchers.find_launch(os.environ, only_mpi=True)
    return mpi is not None and mpi != _mpi_launch_of_launcher(os.getpid())


@functools.cache
def _mpi_launch_of_launcher(_pid: int) -> launchers.Launch | None:
    """A torchrun that runs as a task of srun or mpirun has that task's variables itself."""
    with suppress(psutil.Error, OSError):
        theirs = psutil.Process(launcher_process()).environ()
        return launchers.find_launch(theirs, only_mpi=True)
    return None


def _launch_that_mpi_knows() -> launchers.Launch | None:
    """Covers every other launcher, if the program has started MPI itself."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _PID or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    rank, size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
    return launchers.Launch(launchers.PMIX, rank, size) if size > 1 else None


def is_supervised() -> bool:
    """Whether `polars-spmd run` has started this very process as a rank."""
    return os.environ.get(SUPERVISED) == str(os.getpid())


def is_told_to_be_alone() -> bool:
    return os.environ.get(ALONE) == "1"


def is_a_worker() -> bool:
    """Of a driver. Its variables describe whatever started Ray or the driver."""
    return WORKER in os.environ


def launched_rank() -> int | None:
    launch = own_launch()
    return None if launch is None else launch.rank


def is_launched() -> bool:
    """Whether this process may be one of several ranks."""
    launch = own_launch()
    return launch is not None and launch.may_have_peers


def ranks_on_this_host() -> int:
    """How many of the job's ranks share this host; 1 without a launcher."""
    return 1 if is_a_worker() else _on_this_host()[1]


def rank_on_this_host() -> int | None:
    return None if is_a_worker() else _on_this_host()[0]


def _on_this_host() -> tuple[int | None, int]:
    return launchers.on_this_host(os.environ, only_mpi=_is_mpi_innermost())


def drop_mpi_settings() -> None:
    """Those that kept MPI on loopback. Once it runs, they would only confine other users of UCX."""
    for name in os.environ.pop("_POLARS_SPMD_ONLY_FOR_MPI", "").split():
        os.environ.pop(name, None)


def shared_hash_seed(*environments: launchers.Environment) -> dict[str, str]:
    """One seed for all ranks, since a UDF may call `hash`: the first that is set, or a new one."""
    given = (each.get(_HASH_SEED) for each in (*environments, os.environ))
    return {_HASH_SEED: next((seed for seed in given if seed and seed != "random"), _DRAWN_SEED)}


def claim(*, has_joined: bool = False) -> None:
    """Note that this process is the rank, unless one above it is."""
    if rank_above() is not None:
        return
    pid, has_joined = os.getpid(), has_joined or "mpi4py.MPI" in sys.modules
    if not has_joined and (above := next(filter(_runs_mpi, ancestors_in_this_rank()), None)):
        pid, has_joined = above, True
    elif (launch := own_launch()) and launch.launcher is launchers.TORCHRUN:
        for above in filter(_is_torch_program, ancestors_in_this_rank()):
            pid, has_joined = above, False
    note = RankProcess(pid, int(has_joined), launcher_socket(), _digest())
    os.environ[NOTE] = " ".join(map(str, note))


def rank_above() -> RankProcess | None:
    """The rank that has started this process, other than through a launcher."""
    try:
        rank = RankProcess(*map(int, os.environ[NOTE].split()))
    except (KeyError, TypeError, ValueError):
        return None
    if rank.pid == os.getpid() or rank.variables != _digest():
        return None
    # MPICH gives a job no ID, so a rank of an inner job can have the very same variables.
    return rank if launcher_socket() in (0, rank.socket) else None


def launcher_socket() -> int:
    """The inode of the socket that `PMI_FD` names. 0 if it was closed, as `subprocess` does."""
    number = launchers.first_count(os.environ, "PMI_FD")
    with suppress(OSError, OverflowError):
        # A socket that has since been given that number is not inheritable.
        if number is not None and os.get_inheritable(number):
            status = os.fstat(number)
            return status.st_ino if stat.S_ISSOCK(status.st_mode) else 0
    return 0


def ancestors_in_this_rank() -> Iterator[int]:
    """Wrappers and the like, from the parent up to the process that the launcher started."""
    variables = launchers.identity(os.environ)
    with suppress(psutil.Error, OSError):  # Another user's, as a launcher's daemon may be.
        process = psutil.Process(os.getppid())
        while variables and launchers.identity(process.environ()) == variables:
            yield process.pid
            process = psutil.Process(process.ppid())


def launcher_process() -> int:
    *_, started = os.getpid(), *ancestors_in_this_rank()
    try:
        return psutil.Process(started).ppid()
    except psutil.Error:
        return os.getppid()


def _runs_mpi(pid: int) -> bool:
    with suppress(OSError):
        if socket := launcher_socket():
            theirs = os.stat(f"/proc/{pid}/fd/{os.environ['PMI_FD']}").st_ino
            if theirs != socket:
                return False
        return b"/mpi4py/MPI." in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _is_torch_program(pid: int) -> bool:
    """It may import this package only later, or only in its DataLoader's workers."""
    if (parent := multiprocessing.parent_process()) and parent.pid == pid:
        return True
    with suppress(OSError):
        return b"/libtorch_python." in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _digest() -> int:
    variables = ascii(launchers.identity(os.environ))
    return int.from_bytes(hashlib.sha256(variables.encode()).digest()[:8])
