"""Names a path so that two ranks get the same name only for the same file."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from polars_spmd.collectives.algorithms.places import this_host
from polars_spmd.common.secrets import identity_of
from polars_spmd.engine.host.mounts import file_system_of
from polars_spmd.streaming.storage.paths import local_path

_HOST_FILE_SYSTEMS = (
    *("apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs"),
    *("overlay", "ramfs", "tmpfs", "xfs", "zfs"),
)
# By device, since a plan may have thousands of paths.
_file_systems: dict[int, str] = {}


class FileLocation(NamedTuple):
    """A real path or a URL, equal on two ranks only if it names the same file."""

    path: str
    # The host and device, unless other hosts can see the path too.
    disk: tuple[bytes, int] | None = None


def locate(path: str) -> FileLocation:
    if (local := local_path(path)) is None:
        return FileLocation(identity_of(path.rstrip("/")))
    real = Path(os.path.realpath(os.path.expanduser(local)))
    nearest = next(each for each in (real, *real.parents) if each.exists())
    disk = None if _is_shared(nearest) else (this_host(), nearest.stat().st_dev)
    return FileLocation(str(real), disk)


def _is_shared(path: Path) -> bool:
    if (device := path.stat().st_dev) not in _file_systems:
        _file_systems[device] = file_system_of(path)
    return _file_systems[device] not in ("", *_HOST_FILE_SYSTEMS)


def state_of_source(path: str, targets: Sequence[FileLocation]) -> object:
    """Changes when its files do, apart from those that the same call writes."""
    location = locate(path)
    if local_path(path) is None:
        return location
    folders = tuple(each.path + os.sep for each in targets)
    matches = [location.path] if os.path.exists(location.path) else _matches(location.path)
    files = [
        (file, os.stat(file))
        for file in matches
        if os.path.isfile(file) and not (file + os.sep).startswith(folders)
    ]
    return location, [(file, stat.st_size, stat.st_mtime_ns) for file, stat in files]


def _matches(pattern: str) -> list[str]:
    return sorted(map(os.path.realpath, glob.glob(pattern, recursive=True)))
