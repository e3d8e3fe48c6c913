"""Decides which process is the rank, among those that have inherited its variables.

A wrapper script above the rank has them, and so has any program that the rank runs. The first
process to import this package, or mpi4py, is the rank, and leaves a note for those below it.
"""

import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from polars_spmd.collectives.bootstrap.launchers import Environment, first_count, identity

NOTE = "_POLARS_SPMD_RANK_PROCESS"


class RankProcess(NamedTuple):
    """Identifies the process that is the rank, as noted in the variable `NOTE`."""

    pid: int
    has_joined: int
    # The inode of its connection to the launcher, or 0.
    socket: int
    variables: int


def claim(*, has_joined: bool = False) -> None:
    """Note that this process is the rank, unless one above it is."""
    if rank_above() is not None:
        return
    pid, has_joined = os.getpid(), has_joined or "mpi4py.MPI" in sys.modules
    if not has_joined and (above := next(filter(_runs_mpi, ancestors_in_this_rank()), None)):
        pid, has_joined = above, True
    note = RankProcess(pid, int(has_joined), launcher_socket(), _digest(os.environ))
    os.environ[NOTE] = " ".join(map(str, note))


def rank_above() -> RankProcess | None:
    """The rank that has started this process, other than through a launcher."""
    try:
        rank = RankProcess(*map(int, os.environ[NOTE].split()))
    except (KeyError, TypeError, ValueError):
        return None
    if rank.pid == os.getpid() or rank.variables != _digest(os.environ):
        return None
    # MPICH gives a job no ID, so a rank of an inner job can have the very same variables.
    return rank if launcher_socket() in (0, rank.socket) else None


def launcher_socket() -> int:
    """The inode of the socket that `PMI_FD` names. 0 if it was closed, as `subprocess` does."""
    number = first_count(os.environ, "PMI_FD")
    with suppress(OSError, OverflowError):
        # A socket that has since been given that number is not inheritable.
        if number is not None and os.get_inheritable(number):
            status = os.fstat(number)
            return status.st_ino if stat.S_ISSOCK(status.st_mode) else 0
    return 0


def ancestors_in_this_rank() -> Iterator[int]:
    """Wrappers and the like, from the parent up to the process that the launcher started."""
    variables = identity(os.environ)
    with suppress(psutil.Error, OSError):  # Another user's, as a launcher's daemon may be.
        process = psutil.Process(os.getppid())
        while variables and identity(process.environ()) == variables:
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


def _digest(environment: Environment) -> int:
    return int.from_bytes(hashlib.sha256(ascii(identity(environment)).encode()).digest()[:8])
