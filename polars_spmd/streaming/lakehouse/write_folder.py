"""The folder that one write has in a table."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.storage import local
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.paths import EVERYTHING, local_path, upwards
from polars_spmd.streaming.storage.revocable import revocable
from polars_spmd.streaming.storage.store import Store
from polars_spmd.streaming.storage.uploads import Uploads


class WriteFolder:
    """Named by the write's token, so nothing else is in it. A file's name starts with its attempt.

    Readers find a table's files in its metadata, so these show nowhere before the commit.
    """

    def __init__(self, parent: str, token: str, attempt: int, access: StorageArguments) -> None:
        self.token, self.access = token, access
        self._prefix = _prefix(attempt)
        self.url = f"{local_path(parent) or parent}/{token}"
        model = StepReader().read(pl.scan_parquet(self.url, **access))
        self._options = CloudOptions.from_polars(model.fields["unified_scan_args"]["cloud_options"])
        self.is_local = local_path(parent) is not None
        found = (LOCAL, self.url) if self.is_local else ObjectStore.of(self.url, self._options)
        if found is None:
            raise SPMDError(
                f"{redacted(parent)} is in neither a file system, S3, Google Cloud Storage nor "
                "Azure, so the ranks cannot write there. Use engine='streaming'"
            )
        self._store: Store = found[0]
        self._path: str = found[1]
        # The folders that rank 0 has made for it. The last rank to stop writing can remove them.
        self.made: list[str] = []
        self._numbers = itertools.count()

    def create(self) -> None:
        """On rank 0. A rank that does not see it then has a disk of its own."""
        if self.is_local:
            self.made = [each for each in upwards(self._path) if not os.path.isdir(each)]
            os.makedirs(self._path, exist_ok=True)

    @property
    def is_seen(self) -> bool:
        return not self.is_local or os.path.isdir(self._path)

    @property
    def uploads(self) -> Uploads | None:
        return Uploads(self._store, self._path) if isinstance(self._store, ObjectStore) else None

    @contextmanager
    def writing(self) -> Iterator[str]:
        """Its URL for a sink, which can make no local file there once the block has raised."""
        if not self.is_local:
            yield self.url
            return
        # From the root, as a rank that has failed may remove the folder under the others.
        with revocable(os.sep) as root:
            yield root.rstrip(os.sep) + str(Path(self._path).absolute())

    def new_name(self, folder: str, rank: int) -> str:
        return f"{folder}{self._prefix}{rank:05}-{next(self._numbers):05}.parquet"

    def file(self, name: str, size: int | None = None) -> File:
        return replace(File.at(f"{self.url}/{name}", size), options=self._options)

    def begin_sync(self, names: Iterable[str]) -> None:
        """Have the disk write these files while the rank encodes the next."""
        for name in names if self.is_local and hasattr(os, "posix_fadvise") else ():
            with suppress(OSError), open(f"{self._path}/{name}", "rb") as file:
                # Linux starts to write the pages back, and keeps them since they are dirty.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self, names: Iterable[str]) -> None:
        """Make these files, and their entries in folders, survive a power cut."""
        paths = [f"{self._path}/{name}" for name in names if self.is_local]
        local.sync(paths)
        folders = set(map(os.path.dirname, paths))
        above = {each for folder in folders for each in upwards(folder)}
        local.sync(each for each in above if each.startswith(os.path.dirname(self._path)))

    def _listed(self) -> dict[str, int]:
        """The size of each file, by its name as `WrittenFile` has it."""
        files = self._store.list_folder(self._path, EVERYTHING, stamps=True).files
        start = len(self._path) - len(self.token)
        return {path[start:]: stamp.size for path, stamp in files.items() if stamp}

    def verify(self, sizes: Mapping[str, int]) -> list[str]:
        """On rank 0: raise unless it sees these files whole. Returns the names of the others."""
        found = self._listed()
        for name, size in sizes.items():
            if found.pop(name, None) != size:
                raise SPMDError(
                    f"rank 0 does not see the file {name} that a rank has written under "
                    f"{redacted(self.url)}, so nothing was committed. All ranks must use the "
                    "same store, and nothing may vacuum the table's new files"
                )
        return list(found)

    def _remove(self, names: Iterable[str]) -> None:
        parent = os.path.dirname(self._path)
        self._store.remove([f"{parent.rstrip('/')}/{name}" for name in names])
        if self.is_local:
            local.remove_if_empty(folder for folder, _, _ in os.walk(self._path))

    def remove_attempt(self) -> None:
        """Only once it is certain that this attempt will never be committed."""
        self._remove(name for name in self._listed() if _is_of(name, self._prefix))
        local.remove_if_empty(self.made)

    def clear_up(self, committed: int, unused: Iterable[str] | None = None) -> None:
        """Remove the files of other attempts than the `committed` one, which can never follow it.

        `unused` has them all, if it is what `verify` gave for that attempt.
        """
        with suppress(OSError):  # They are in no version, so a vacuum removes them.
            if unused is None:
                unused = (each for each in self._listed() if not _is_of(each, _prefix(committed)))
            self._remove(unused)


def _prefix(attempt: int) -> str:
    return f"part-{attempt:012x}-"


def _is_of(name: str, prefix: str) -> bool:
    return name.rpartition("/")[2].startswith(prefix)
