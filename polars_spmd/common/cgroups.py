"""Reads the memory and CPU limits of this process's cgroup and its parents, in v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes."""
    for folder in _folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # The other version's, or "max".
                yield int((folder / name).read_text())


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores."""
    for folder in _folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:  # Version 1 has -1 for none.
                    yield quota / period


def _folders(controller: str, root: Path) -> Iterator[Path]:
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
