"""The files of a scan, and their versions."""

import hashlib
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.objects import ObjectStore, in_parallel
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.storage.snapshot import changed_error
from polars_spmd.streaming.storage.store import Stamp

T = TypeVar("T")
R = TypeVar("R")

_UNKNOWN_SIZE = 1 << 26


class Version(NamedTuple):
    """Tells a local file from any other on its host, and from itself after a change."""

    device: int
    inode: int
    modified_ns: int
    changed_ns: int


@dataclass(frozen=True, slots=True)
class File:
    """One file or in-memory buffer that a scan reads."""

    path: str = field(repr=False)
    # Unknown for a file that is missing, and for some in object storage.
    size: int | None = None
    buffer: bytes | None = field(default=None, repr=False)
    version: Version | None = None
    # Of an object: its ETag, or any other tag that changes with its bytes.
    etag: str | None = None
    # Of an object: this rank's credentials for it.
    options: CloudOptions | None = field(default=None, compare=False, repr=False)
    # Whether `etag` is the one that the store gives.
    is_listed: bool = False

    @staticmethod
    def listed(url: str, stamp: Stamp | None, options: CloudOptions) -> "File":
        if stamp is None:
            return File(url)
        return File(url, stamp.size, etag=stamp.version or None, options=options, is_listed=True)

    @staticmethod
    def at(path: str, listed_size: int | None = None) -> "File":
        if (local := local_path(path)) is None:
            return File(path, listed_size)
        try:
            status = os.stat(local)
        except OSError:  # Polars reports it, if the query gets as far as this file.
            return File(path)
        version = Version(status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        return File(path, status.st_size, version=version)

    @property
    def weight(self) -> int:
        """Its size, or a guess."""
        return _UNKNOWN_SIZE if self.size is None else self.size

    @property
    def local_path(self) -> str:
        return local_path(self.path) or ""

    @property
    def is_at_hand(self) -> bool:
        """Whether it has `contents`."""
        return bool(self.size and self.local_path)

    @property
    def is_object(self) -> bool:
        """Whether it has bytes to `fetch`."""
        return bool(self.size and self.location)

    @property
    def location(self) -> tuple[ObjectStore, str] | None:
        return None if self.options is None else ObjectStore.of(self.path, self.options)

    def fetch(self, start: int, stop: int) -> bytes:
        location = self.location
        assert location is not None
        store, path = location
        content, stamp = store.read_range(path, start, stop)
        if self.is_listed and self.etag and stamp.version != self.etag:
            raise changed_error(self.path)
        return content

    def contents(self) -> bytes | mmap.mmap:
        if self.buffer is not None:
            return self.buffer
        with open(self.local_path, "rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def map_requests(files: Sequence[File], read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`read` for each item; several at a time if that waits for requests to these files."""
    is_remote = bool(files) and not files[0].local_path
    return in_parallel(read, items) if is_remote else list(map(read, items))


def evenly_spaced(total: int, most: int) -> list[int]:
    """Up to `most` positions below `total`, starting with 0."""
    count = min(total, most)
    return [total * step // count for step in range(count)]


def digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()
