"""Inspects each rank's cores, memory, disk and GPUs for `doctor`, and finds what is wrong."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.collectives.bootstrap.rank_process import is_launched, launcher_process
from polars_spmd.common.sizes import show_size
from polars_spmd.engine.host.capacity import cpus_of, usable_cores
from polars_spmd.engine.host.mounts import file_system_of
from polars_spmd.engine.spmd.memory_options import MemoryOptions, read_options

_CHOOSE_A_FOLDER = "set TMPDIR, or the engine's spill_dir, to a folder on a large local disk"
_LITTLE_SPACE = 1 << 30


@dataclass(frozen=True)
class Finding:
    """A problem or warning that `doctor` prints, and how to fix it."""

    text: str
    fix: str
    # Whether jobs cannot work like this. Otherwise they may be slow, or lack something.
    is_problem: bool = False

    def __str__(self) -> str:
        return f"{'Problem' if self.is_problem else 'Warning'}: {self.text}\n    Fix: {self.fix}"


@dataclass(frozen=True)
class RankResources:
    """The cores, memory, spill space and GPUs that one rank sees."""

    memory: MemoryOptions
    python: str
    # The cores that this rank may run on, and how many of them its cgroup's quota leaves.
    cpus: frozenset[int]
    cores: int
    # How many the job was given on this host.
    offered_cores: int
    threads: int
    # `None` if the folder cannot be written.
    spill_free: int | None
    spill_file_system: str
    gpus: tuple[str, ...]


def own_resources() -> RankResources:
    memory = read_options(None, None)
    return RankResources(
        memory=memory,
        python=platform.python_version(),
        cpus=cpus_of(0),
        cores=usable_cores(),
        offered_cores=_offered_cores(),
        threads=pl.thread_pool_size(),
        spill_free=_free_bytes(memory.spill_dir),
        spill_file_system=file_system_of(memory.spill_dir),
        gpus=_gpus(),
    )


@dataclass(frozen=True)
class HostReport:
    """The resources of all ranks on one host, by rank."""

    name: str
    ranks: dict[int, RankResources]

    @property
    def first(self) -> RankResources:
        return next(iter(self.ranks.values()))

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset().union(*(each.cpus for each in self.ranks.values()))

    @property
    def cores(self) -> int:
        """Those that the ranks can use together."""
        if self.first.cores < len(self.first.cpus):  # A quota, which they share.
            return self.first.cores
        return len(self.cpus)

    def findings(self) -> Iterator[Finding]:
        yield from self._core_findings()
        spill = f"the spill folder {self.first.memory.spill_dir} on {self.name}"
        if self.first.spill_free is None:
            yield Finding(f"{spill} cannot be written", _CHOOSE_A_FOLDER, is_problem=True)
        elif self.first.spill_file_system in ("tmpfs", "ramfs"):
            yield Finding(f"{spill} is in memory, so spilling frees none", _CHOOSE_A_FOLDER)
        elif self.first.spill_free < _LITTLE_SPACE:
            yield Finding(f"{spill} has only {show_size(self.first.spill_free)}", _CHOOSE_A_FOLDER)

    def _core_findings(self) -> Iterator[Finding]:
        pinned, offered = len(self.cpus), self.first.offered_cores
        threads = sum(each.threads for each in self.ranks.values())
        if pinned < offered and is_launched():
            yield Finding(
                f"the launcher pinned the ranks on {self.name} to {pinned} of {offered} cores",
                "use `polars-spmd run`, give mpirun `--bind-to none`, or srun `--cpus-per-task`",
            )
        elif len(self.ranks) > self.cores:
            yield Finding(
                f"{len(self.ranks)} ranks share {self.cores} cores on {self.name}",
                "start no more ranks on a host than it has cores",
            )
        elif threads > self.cores:
            yield Finding(
                f"{threads} Polars threads share {self.cores} cores on {self.name}",
                "leave out --threads and unset POLARS_MAX_THREADS, or lower them",
            )


def by_host(resources: Sequence[RankResources]) -> list[HostReport]:
    hosts: dict[str, HostReport] = {}
    for rank, each in enumerate(resources):
        hosts.setdefault(each.memory.host, HostReport(each.memory.host, {})).ranks[rank] = each
    return list(hosts.values())


def _offered_cores() -> int:
    launcher = len(cpus_of(launcher_process()))
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(launcher, int(allocated)) if allocated.isdecimal() else launcher


def _free_bytes(folder: str) -> int | None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            return shutil.disk_usage(folder).free
    except OSError:
        return None


def _gpus() -> tuple[str, ...]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(listing.stdout.splitlines())
