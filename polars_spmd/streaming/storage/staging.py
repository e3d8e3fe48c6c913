"""Staging folders, where a sink's files wait until every rank has succeeded."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage import local
from polars_spmd.streaming.storage.journal import MARKER
from polars_spmd.streaming.storage.leases import Expiry, LockHolder, polling
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import LEASE, ObjectStore, staging_prefix
from polars_spmd.streaming.storage.paths import FOLDER, GUARD, HINT, RESERVED, slot_of, upwards
from polars_spmd.streaming.storage.revocable import revocable
from polars_spmd.streaming.storage.store import Stamp, Target
from polars_spmd.streaming.storage.uploads import Uploads

_NEW_FOLDERS = f"{RESERVED}new-folders"


@dataclass(frozen=True)
class Staging(ABC):
    """One target's staging folder. Rank 0 makes it, renews its lease, and removes it last."""

    target: Target
    path: str
    holder: LockHolder

    @staticmethod
    def at(target: Target, path: str, holder: LockHolder) -> "Staging":
        return (LocalStaging if target.store == LOCAL else ObjectStaging)(target, path, holder)

    @staticmethod
    def make(target: Target, holder: LockHolder) -> "Staging":
        if target.store == LOCAL:
            return LocalStaging(target, _make_folder(target, holder), holder)
        return ObjectStaging(target, f"{staging_prefix(target)}/{holder.token}", holder)

    def uploads(self, name: str) -> Uploads | None:
        """Of `writing(name)`, in object storage."""
        store = self.target.store
        return Uploads(store, f"{self.path}/{name}") if isinstance(store, ObjectStore) else None

    @abstractmethod
    def open(self) -> None:
        """Before any file is staged. Even if it fails, call `remove`."""

    @property
    @abstractmethod
    def lease(self) -> str:
        """The path whose time shows that the holder is alive."""

    @abstractmethod
    def renew(self) -> None: ...

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[str]:
        """Gives Polars the URL of a new folder in it, which a late write cannot leave behind."""

    @abstractmethod
    def add_empty(self, name: str) -> None:
        """Stage a file without content."""

    def has_writers(self) -> bool:
        """Whether files may still appear after `remove`."""
        return False

    def make_target_folder(self) -> bool:
        """Whether it was there. If not, `remove` takes it away again unless it holds something."""
        return True

    def sizes(self, names: Collection[str]) -> dict[str, int]:
        found = self._stamps([f"{self.path}/{name}" for name in names])
        try:
            return {name: found[f"{self.path}/{name}"].size for name in names}
        except KeyError as error:
            raise SPMDError(
                f"the staged file {self.target.store.url(error.args[0])} is gone, so nothing was "
                "written. All ranks must write to the same storage, and a job that gives no sign "
                "of life for longer than its lease loses its staged files; run the query again"
            ) from None

    def _stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        return self.target.store.stamps(paths)

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Like `remove`, but keep what a recovery needs."""

    def wait_until_gone(self) -> None:
        """On another rank: wait until rank 0 has removed it, or has died."""
        expiry = Expiry()
        for _ in polling(lambda: None, self.target):
            if expiry.has_passed(self.target.store, self.lease, self.holder):
                break


class LocalStaging(Staging):
    """A private staging folder on the target's file system, outside the table if possible."""

    @property
    def lease(self) -> str:
        return self.path

    def open(self) -> None:
        local.write_file(os.path.join(self.path, GUARD), MARKER)

    def renew(self) -> None:
        os.utime(self.path)

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        os.mkdir(folder := os.path.join(self.path, name))
        # Polars makes missing folders as it writes, but cannot under one that has been removed.
        with revocable(folder) as path:
            yield path

    def add_empty(self, name: str) -> None:
        local.write_file(os.path.join(self.path, name), b"")

    def make_target_folder(self) -> bool:
        missing = [each for each in upwards(self.target.folder) if not os.path.lexists(each)]
        if missing:
            relative = [os.path.relpath(each, self.path) for each in missing]
            local.write_file(os.path.join(self.path, _NEW_FOLDERS), json.dumps(relative).encode())
            os.makedirs(self.target.folder, exist_ok=True)
            local.sync(map(os.path.dirname, missing))
        return not missing

    def remove(self) -> None:
        remove_staging_folder(self.path)

    release = remove

    def wait_until_gone(self) -> None:
        super().wait_until_gone()
        local.remove_if_empty([os.path.dirname(self.path)])  # Rank 0 does that after the lease.


def remove_staging_folder(path: str) -> None:
    with suppress(FileNotFoundError), open(os.path.join(path, _NEW_FOLDERS), "rb") as file:
        local.remove_if_empty(os.path.normpath(os.path.join(path, e)) for e in json.load(file))
    local.remove_tree(path)
    local.remove_if_empty([os.path.dirname(path)])


def _make_folder(target: Target, holder: LockHolder) -> str:
    """Made in the target's folder, whose group and default ACL it then hands on to the files."""
    home = next(filter(os.path.lexists, upwards(target.folder)))
    name = f"{holder}+{slot_of(target.folder + target.slot)}.{HINT}"
    try:
        path = os.path.join(local.staging_area(home), name)
        _in_area(path, None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target.folder) from None
    # Polars reads hidden files too, so they wait outside the table if they can.
    outside = next(each for each in upwards(home) if "=" not in os.path.basename(each))
    if outside != home or (target.slot == FOLDER and home == target.folder):
        outside = os.path.dirname(outside)
    if outside != home:
        moved = os.path.join(local.staging_area(outside), name)
        with suppress(OSError):  # If it can be moved out, its files can be moved back in.
            _in_area(moved, path)
            path = moved
        local.remove_if_empty(map(local.staging_area, (home, outside)))
    return path


def _in_area(path: str, source: str | None) -> None:
    """Make the folder `path`, or move `source` there. Whoever empties an area removes it."""
    area = os.path.dirname(path)
    while True:
        with suppress(FileExistsError):
            os.mkdir(area, 0o700)
        if local.is_trusted(area):
            try:
                return os.mkdir(path, 0o700) if source is None else os.rename(source, path)
            except FileNotFoundError:
                os.stat(source or os.path.dirname(area))
        elif os.path.lexists(area) and not local.is_trusted(area):
            raise PermissionError(0, f"{area} belongs to another user, and must be removed")


class ObjectStaging(Staging):
    """A staging prefix under the target's own, so that the bucket's access rules apply to it."""

    @property
    def _store(self) -> ObjectStore:
        assert isinstance(self.target.store, ObjectStore)
        return self.target.store

    @property
    def lease(self) -> str:
        return f"{self.path}/{LEASE}/{self.holder}"

    def open(self) -> None:
        try:
            self._store.list_all(self.path)
            self._store.remove([self.lease])
        except PermissionError as error:
            raise PermissionError(
                f"a sink must be allowed to list, read, write and delete under {self.target}, or "
                f"it could neither commit nor clear up. Nothing was written ({error})"
            ) from None
        self.renew()
        self._store.write(f"{self.path}/{GUARD}", MARKER)

    def renew(self) -> None:
        self._store.write(self.lease, b"")

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        self._store.write(flag := f"{self.path}/writers/{name}", b"")
        try:
            yield self._store.url(f"{self.path}/{name}")
        except BaseException:
            with suppress(OSError):
                self._store.remove([*self._store.list_all(f"{self.path}/{name}"), flag])
            raise
        self._store.remove([flag])
        if self._store.renewed(self.lease) is None:  # The query has failed meanwhile.
            self._store.remove(self._store.list_all(f"{self.path}/{name}"))

    def add_empty(self, name: str) -> None:
        self._store.write(f"{self.path}/{name}", b"")

    def _stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        return self._store.list_all(self.path)

    def has_writers(self) -> bool:
        return bool(self._store.list_all(f"{self.path}/writers"))

    def remove(self) -> None:
        self._store.remove(remove_staged_objects(self._store, self.path))

    def release(self) -> None:
        self._store.remove([self.lease])


def remove_staged_objects(store: ObjectStore, prefix: str) -> list[str]:
    """All but the leases, which it returns: those who wait for the transaction's end watch them."""
    found = store.list_all(prefix).keys()
    leases = [path for path in found if path.startswith(f"{prefix}/{LEASE}/")]
    guards = found & {f"{prefix}/{GUARD}"}
    store.remove(found - {*leases, *guards})
    store.remove(guards)
    return leases
