"""Works out how many ranks a job has, and on which hosts."""

import os
import re
import socket
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from polars_spmd.collectives.bootstrap.launchers import first_count
from polars_spmd.common.errors import CommandError

_HOST = re.compile(r"\s*(\w[\w.-]*)(?::([1-9]\d*))?\s*", re.ASCII)
# Launchers take their hosts from Slurm, PBS, LSF, Grid Engine and their like, or from a host file.
_ALLOCATION = (
    *("SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE"),
    *("COBALT_NODEFILE", "LOADL_HOSTFILE", "HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"),
    *("PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"),
)


@dataclass(frozen=True)
class Placement:
    """The number of a job's ranks, and their hosts."""

    ranks: int
    # The ranks on each host, in rank order. Empty leaves the choice to the launcher.
    hosts: dict[str, int]

    @property
    def is_on_this_host(self) -> bool:
        return is_this_host(self.hosts)


def is_this_host(hosts: Collection[str]) -> bool:
    """Whether a launcher that is given these hosts, or none, starts all ranks itself."""
    is_allocated = any(name in os.environ for name in _ALLOCATION)
    return not is_allocated and names_only_this_host(hosts)


def names_only_this_host(hosts: Collection[str]) -> bool:
    return set(hosts) <= {"localhost", "127.0.0.1", socket.gethostname()}


def place(ranks: int | None, hosts: str | None) -> Placement:
    """From the options `-n` and `--hosts`."""
    if hosts is None:
        ranks = ranks or first_count(os.environ, "SLURM_NTASKS SLURM_JOB_NUM_NODES")
        if ranks is None:
            raise CommandError(
                "say how many ranks to start, before the script: polars-spmd run -n 4 job.py"
            )
        return Placement(ranks, {})
    entries = [_parse_host(entry) for entry in hosts.split(",")]
    counts = [count for _, count in entries if count]
    if not counts:
        each, left = divmod(ranks or len(entries), len(entries))
        if each == 0:
            raise CommandError(
                f"-n {ranks} is too few for {len(entries)} hosts; raise it, or name fewer hosts"
            )
        counts = [each + (at < left) for at in range(len(entries))]
    elif len(counts) < len(entries):
        raise CommandError("give a number of ranks for each of --hosts, as in a:4,b:2, or for none")
    elif ranks not in (None, sum(counts)):
        raise CommandError(f"--hosts adds up to {sum(counts)} ranks, not {ranks}; leave out -n")
    by_host: Counter[str] = Counter()
    for (name, _), count in zip(entries, counts, strict=True):
        by_host[name] += count
    return Placement(by_host.total(), dict(by_host))


def _parse_host(entry: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(entry)
    if match is None:
        raise CommandError(
            f"{entry!r} is not a host. --hosts takes names or IPv4 addresses, as in a,b or a:4,b:2"
        )
    return match[1], int(match[2]) if match[2] else None
