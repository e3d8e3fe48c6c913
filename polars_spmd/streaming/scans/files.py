"""The files of a scan, and how ranks make sure that they see the same ones."""

import hashlib
import mmap
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.secrets import identity_of
from polars_spmd.streaming.storage.paths import local_path

_COMPARED_FILES = 8
_COMPARED_BYTES = 1 << 16
_UNKNOWN_SIZE = 1 << 26

# A file's name, its size, and a checksum of both ends if it is one of the compared files.
FileVersion = tuple[str, int | None, int | None]

SAME_FILES = "All ranks must see the same files under the same paths"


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
        """Whether its bytes can be read without Polars, which alone has the credentials."""
        return bool(self.size and self.local_path)

    def contents(self) -> bytes | mmap.mmap:
        if self.buffer is not None:
            return self.buffer
        with open(self.local_path, "rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def evenly_spaced(total: int, most: int) -> list[int]:
    """Up to `most` positions below `total`, starting with 0."""
    count = min(total, most)
    return [total * step // count for step in range(count)]


def file_versions(files: Sequence[File]) -> list[FileVersion]:
    """Modification times are left out, so that each host may have a copy of its own."""
    checksums = {at: _checksum(files[at]) for at in evenly_spaced(len(files), _COMPARED_FILES)}
    return [(identity_of(file.path), file.size, checksums.get(at)) for at, file in enumerate(files)]


def _checksum(file: File) -> int | None:
    if not file.is_at_hand:
        return None
    contents = file.contents()
    return zlib.crc32(contents[-_COMPARED_BYTES:], zlib.crc32(contents[:_COMPARED_BYTES]))


def digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()


def difference(rank: int, theirs: Sequence[FileVersion], roots: Sequence[FileVersion]) -> Exception:
    """The error for a rank that does not see what rank 0 sees."""
    return CollectiveMismatchError(f"{_first_difference(rank, theirs, roots)}. {SAME_FILES}")


def _first_difference(
    rank: int, theirs: Sequence[FileVersion], roots: Sequence[FileVersion]
) -> str:
    their_sizes = {name: size for name, size, _ in theirs}
    root_sizes = {name: size for name, size, _ in roots}
    for name in root_sizes | their_sizes:
        size, root_size = their_sizes.get(name), root_sizes.get(name)
        if name not in their_sizes or (size is None and root_size is not None):
            return f"rank {rank} cannot see the file {name}, which rank 0 sees"
        if name not in root_sizes or (root_size is None and size is not None):
            return f"rank 0 cannot see the file {name}, which rank {rank} sees"
        if size != root_size:
            return f"the file {name} has {size} bytes on rank {rank} but {root_size} on rank 0"
    name = next((a[0] for a, b in zip(theirs, roots, strict=False) if a != b), roots[-1][0])
    return f"the file {name} has other contents on rank {rank} than on rank 0"
