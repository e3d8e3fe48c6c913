"""The file system as a `Store`, and the durable forms of its calls."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from polars_spmd.streaming.storage.paths import COMMIT, GUARD, RESERVED, STAGING, Pattern
from polars_spmd.streaming.storage.store import Listing, Stamp, Store, Target

_LOCK_FOLDER = re.compile(rf"{re.escape(COMMIT)}-(\w+)")
_REMOVAL_ROUNDS = 100


@dataclass(frozen=True)
class LocalStore(Store):
    """The local or a mounted file system. Use the instance `LOCAL`."""

    def url(self, path: str) -> str:
        return path

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        return {path: stamp for path in paths if (stamp := _stamp(path))}

    def remove(self, paths: Collection[str]) -> None:
        for path in filter(os.path.lexists, paths):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def list_folder(self, folder: str, pattern: Pattern, *, stamps: bool) -> Listing:
        found = Listing()
        pending: list[tuple[str, tuple[str, ...]]] = [(folder, ())]
        while pending:
            here, parts = pending.pop()
            for entry in _entries(here):
                below = (*parts, entry.name)
                if entry.name.startswith(RESERVED):
                    _note_reserved(self.resolve(here), entry.name, found)
                elif not _is_folder(entry):
                    if pattern.matches(parts, entry.name):
                        found.files[entry.path] = _stamp(entry.path) if stamps else None
                elif pattern.may_hold(below) and not _leads_back(entry, here):
                    pending.append((entry.path, below))
        return found

    def commits_at(self, slots: Mapping[str, Collection[str]]) -> Listing:
        found = Listing()
        for folder, wanted in slots.items():
            for name in (_area_name(), *(f"{COMMIT}-{slot}" for slot in wanted)):
                if os.path.lexists(os.path.join(folder, name)):
                    _note_reserved(folder, name, found)
        return found

    def locks(self, target: Target) -> dict[str, str]:
        folder = self.lock_folder(target)
        try:
            return {name: os.path.join(folder, name) for name in names_in(folder)}
        except PermissionError:
            with suppress(FileNotFoundError):
                if os.stat(folder).st_nlink != 2:  # Or else it is new, empty and not yet shared.
                    raise
            return {}

    def lock_folder(self, target: Target) -> str:
        return os.path.join(target.folder, f"{COMMIT}-{target.slot}")

    def renewed(self, path: str) -> float | None:
        try:
            return _fresh_status(path).st_mtime
        except FileNotFoundError:
            return None

    def now(self, lease: str) -> float:
        os.utime(folder := os.path.dirname(lease))
        return _fresh_status(folder).st_mtime


LOCAL = LocalStore()


def staging_area(folder: str) -> str:
    """Its name is fixed, so that finding it never takes a listing of a large folder."""
    return os.path.join(folder, _area_name())


def _area_name() -> str:
    return f"{STAGING}{os.geteuid()}"


def _note_reserved(folder: str, name: str, found: Listing) -> None:
    path = os.path.join(folder, name)
    if name == _area_name() and is_trusted(path):
        found.staging_areas.add(path)
    elif (lock := _LOCK_FOLDER.fullmatch(name)) and is_trusted(path):
        found.targets.add(Target(LOCAL, folder, lock[1]))


def is_trusted(path: str) -> bool:
    """In a folder such as /tmp anyone can make any name, which must give no say over our files."""
    try:
        own, folder = os.lstat(path), os.stat(os.path.dirname(path))
    except OSError:
        return False
    is_public = folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH
    owners = (os.geteuid(), folder.st_uid)
    return stat.S_ISDIR(own.st_mode) and (not is_public or own.st_uid in owners)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # Polars reports it, if any.
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that cannot be followed.
        return False


def _leads_back(entry: os.DirEntry[str], folder: str) -> bool:
    if not entry.is_symlink():
        return False
    return f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(entry).rstrip('/')}/")


def _stamp(path: str) -> Stamp | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would disturb it.
            return None
        status = _fresh_status(path)
    except OSError:
        return None
    attributes = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
    version = str(status.st_mtime_ns)
    return Stamp(status.st_size, version, status.st_ino, status.st_ctime_ns, attributes)


def _fresh_status(path: str) -> os.stat_result:
    """On NFS only `open` asks the server; `stat` may answer from a cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return os.stat(path)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def sync(paths: Iterable[str]) -> None:
    """Make the content of files, or the entries of folders, survive a power cut."""
    for path in paths:
        with suppress(PermissionError):  # A folder that may be written but not read.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some have no such call.
                    raise
            finally:
                os.close(descriptor)


def write_file(path: str, content: bytes) -> None:
    """The file appears whole. Its name is durable once its folder has been synced."""
    with open(partial := f"{path}.partial", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.rename(partial, path)


def remove_if_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)


def remove_tree(folder: str) -> None:
    """Its guard goes last."""
    # Other ranks may be adding files at the same moment.
    for _ in range(_REMOVAL_ROUNDS):
        with suppress(OSError):
            for entry in (each for each in _entries(folder) if each.name != GUARD):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
            LOCAL.remove([os.path.join(folder, GUARD)])
            os.rmdir(folder)
        if not os.path.lexists(folder):
            return
    shutil.rmtree(folder)


def os_error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), str(path))
