"""The folder or prefix that holds checkpoints, and how quickly it can be written."""

import os
import statistics
import tempfile
from collections import deque
from contextlib import suppress

import polars as pl

from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.storage import local
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.storage.sources import ListedSource

# Until writes have been timed: the seconds for any file, and the bytes of a second. A speed that
# is too high costs a few writes, and one that is too low would never be measured.
_LOCAL_GUESS, _REMOTE_GUESS = (0.001, 1e9), (0.02, 200e6)
# The time of a smaller write is all latency.
_SMALL_WRITE = 1 << 18
# The guess counts as much as a write of so many bytes.
_WEIGHT_OF_GUESS = 1 << 23


def source_at(url: str) -> ListedSource | None:
    """With the credentials that Polars finds for a scan. `None` if no store stands for it."""
    if local_path(url) is not None:
        return ListedSource.of(url, CloudOptions())
    shared = StepReader().read(pl.scan_csv(url)).fields["unified_scan_args"]
    return ListedSource.of(url, CloudOptions.from_polars(shared["cloud_options"]))


class WriteSpeed:
    """Estimates the time of a write from those that this rank has made."""

    def __init__(self, latency: float, speed: float) -> None:
        self._latencies = deque([latency], 9)
        self._bytes, self._seconds = _WEIGHT_OF_GUESS, _WEIGHT_OF_GUESS / speed

    def count(self, size: int, seconds: float) -> None:
        if size < _SMALL_WRITE:
            self._latencies.append(seconds)
        else:
            self._bytes += size
            self._seconds += max(0.0, seconds - self.latency)

    @property
    def latency(self) -> float:
        return statistics.median_low(self._latencies.copy())

    def seconds_for(self, size: float) -> float:
        """Without the latency."""
        return size * self._seconds / self._bytes


class CheckpointFolder:
    """Paths are relative to it. In a file system, only their owner can reach its jobs' files."""

    def __init__(self, location: str) -> None:
        if (source := source_at(location)) is None:
            raise ValueError(
                f"checkpoint_dir must be a folder, or a URL of S3, Google Cloud Storage or Azure, "
                f"not {redacted(location)!r}"
            )
        self.store, self._root = source.store, source.store.resolve(source.path)
        self._objects = self.store if isinstance(self.store, ObjectStore) else None
        self.speed = WriteSpeed(*(_REMOTE_GUESS if self._objects else _LOCAL_GUESS))

    def __str__(self) -> str:
        return redacted(self.store.url(self._root))

    def full_path(self, path: str) -> str:
        return os.path.join(self._root, path)

    def make(self, job: str) -> None:
        if not self._objects:
            os.makedirs(self._root, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.full_path(job), 0o700)

    def write(self, path: str, content: bytes, *, durable: bool = False) -> None:
        """The file appears whole. A job's folder that has been removed does not come back."""
        path = self.full_path(path)
        if self._objects:
            return self._objects.write(path, content)
        if os.path.dirname(folder := os.path.dirname(path)) != self._root:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        descriptor, partial = tempfile.mkstemp(".partial", ".", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            local.sync([partial] * durable)
            os.rename(partial, path)
        except BaseException:
            self.store.remove([partial])
            raise
        return local.sync([folder, os.path.dirname(folder)] * durable)

    def read(self, path: str) -> bytes:
        if self._objects:
            return self._objects.read(self.full_path(path))
        with open(self.full_path(path), "rb") as file:
            return file.read()

    def jobs(self) -> list[str]:
        """The names of its folders. Another user's could hold anything, and are left out."""
        if self._objects:
            return self._objects.folders_in(self._root)
        with suppress(FileNotFoundError), os.scandir(self._root) as entries:
            folders = [each for each in entries if each.is_dir(follow_symlinks=False)]
            return [each.name for each in folders if _is_ours(each)]
        return []

    def names_in(self, folder: str) -> list[str]:
        """Of the files in a folder that has no folders."""
        if self._objects:
            return list(map(os.path.basename, self._objects.list_all(self.full_path(folder))))
        return [e for e in local.names_in(self.full_path(folder)) if not e.startswith(".")]

    def sizes_under(self, folder: str) -> dict[str, int]:
        """Of all files at any depth, by their paths."""
        if self._objects:
            found = self._objects.list_all(self.full_path(folder))
        else:
            tree = os.walk(self.full_path(folder))
            found = self.store.stamps([f"{at}/{name}" for at, _, names in tree for name in names])
        return {os.path.relpath(path, self._root): each.size for path, each in found.items()}

    def remove(self, *paths: str) -> None:
        self.store.remove(list(map(self.full_path, paths)))

    def remove_all(self, folder: str) -> None:
        if self._objects:
            self.remove(*self.sizes_under(folder))
        else:
            local.remove_tree(self.full_path(folder))


def _is_ours(entry: os.DirEntry[str]) -> bool:
    with suppress(FileNotFoundError):
        return entry.stat().st_uid == os.geteuid()
    return False
