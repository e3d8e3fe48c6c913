"""Measures the links between ranks. As a program under a launcher, it prints what it measured."""

import math
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap.launch import world

_ROWS = 2 << 20
_BYTES = 8 * _ROWS
_TRIES = 3
_BARRIERS = 10


@dataclass(frozen=True)
class LinkSpeeds:
    """The slowest rank's bandwidth in bytes a second, or `None` where there is no such link."""

    within_a_host: float | None
    between_hosts: float | None
    barrier_seconds: float

    def __str__(self) -> str:
        rates = {"within a host": self.within_a_host, "between hosts": self.between_hosts}
        parts = [f"{rate / 1e9:.2f} GB/s {where}" for where, rate in rates.items() if rate]
        return ", ".join([*parts, f"{self.barrier_seconds * 1e3:.1f} ms for a barrier"])


def measure(comm: Communicator) -> LinkSpeeds:
    """Collective."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(comm.allgather(socket.gethostname())):
        hosts.setdefault(host, []).append(rank)
    within = _ring(comm, max(hosts.values(), key=len)[:2])
    between = _ring(comm, [ranks[0] for ranks in hosts.values()])
    start = time.perf_counter()
    for _ in range(_BARRIERS):
        comm.barrier()
    return LinkSpeeds(within, between, (time.perf_counter() - start) / _BARRIERS)


def _ring(comm: Communicator, members: Sequence[int]) -> float | None:
    if len(members) < 2:
        return None
    best = math.inf
    rows = pl.DataFrame({"n": np.arange(_ROWS if comm.rank in members else 0, dtype=np.int64)})
    for _ in range(_TRIES):
        comm.barrier()
        start = time.perf_counter()
        if comm.rank in members:
            at = members.index(comm.rank)
            comm.send(rows, members[(at + 1) % len(members)])
            comm.recv(members[at - 1])
        seconds: float = max(comm.allgather(time.perf_counter() - start))
        best = min(best, seconds)
    return _BYTES / best


if __name__ == "__main__":
    _comm = world()
    _links = measure(_comm)
    if _comm.rank == 0:
        print(_links)
