"""Finds the cores and memory that this process may use. It imports only the standard library."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(ranks: int = 1) -> int:
    """Those that this process may run on, within its cgroup's quota, which `ranks` divide."""
    return max(1, int(min([len(cpus_of(0)), *(quota / ranks for quota in cpu_quotas())])))


def cpus_of(process: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # Not Linux, or the parent has gone.
        return frozenset(range(os.cpu_count() or 1))


def usable_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes, of this process's cgroup and its parents, in version 1 or 2."""
    for folder in _cgroup_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # The other version's, or "max".
                yield int((folder / name).read_text())


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, of the same cgroups."""
    for folder in _cgroup_folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:  # Version 1 has -1 for none.
                    yield quota / period


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        if not mount.exists():  # Joint controllers are mounted under each name, too.
            mount = mount.with_name(controller)
        group = Path(path.lstrip("/"))
        yield from (mount / each for each in (group, *group.parents))
