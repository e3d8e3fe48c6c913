"""Finds the type of the file system that holds a path."""

from contextlib import suppress
from pathlib import Path

import psutil


def file_system_of(path: str | Path) -> str:
    """Such as "ext4" or "nfs", or no text if that is unknown. The path need not exist."""
    kinds = {}
    with suppress(OSError):  # Linux without `/proc`.
        kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = Path(path).resolve()
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "")
