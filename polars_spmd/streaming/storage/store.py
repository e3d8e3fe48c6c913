"""What the commit protocol needs of a file system or an object store.

A path is absolute in both. In an object store it is the key with a slash in front.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from polars_spmd.streaming.storage.paths import Pattern


class Stamp(NamedTuple):
    """Tells two versions of a file apart without reading them."""

    size: int
    # The modification time, or the ETag.
    version: str
    inode: int = 0
    # The inode's change time, and what else moves that: its mode, owner and number of links.
    changed: int = 0
    attributes: tuple[int, ...] = ()


def is_unchanged(before: Stamp | None, after: Stamp | None) -> bool:
    """Only the change time shows a write by a program that puts the modification time back."""
    if before is None or after is None or before.attributes == after.attributes:
        return before == after
    return before[:3] == after[:3]


@dataclass(frozen=True)
class Target:
    """A folder, or one file in it, that one commit at a time may change."""

    store: "Store"
    folder: str
    slot: str

    def __str__(self) -> str:
        return self.store.url(self.folder)


@dataclass
class Listing:
    """The files found under some paths, and the commits and staging folders among them."""

    # A stamp that was not asked for may be `None`.
    files: dict[str, Stamp | None] = field(default_factory=dict)
    # In object storage: those that were listed too, but do not match.
    others: dict[str, Stamp] = field(default_factory=dict)
    # Where a job, live or dead, has a lock or staged files.
    targets: set[Target] = field(default_factory=set)
    # Local folders that hold this user's staging folders.
    staging_areas: set[str] = field(default_factory=set)

    def add(self, other: "Listing") -> None:
        self.files |= other.files
        self.others |= other.others
        self.targets |= other.targets
        self.staging_areas |= other.staging_areas


class Store(ABC):
    """A file system or a bucket. It raises only `OSError`, and equal stores hold the same files."""

    @abstractmethod
    def url(self, path: str) -> str:
        """The path as Polars and users know it."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """The one name of the file that `path` leads to."""

    @abstractmethod
    def stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        """Of those that are regular files."""

    @abstractmethod
    def remove(self, paths: Collection[str]) -> None:
        """Remove those of the files that are there."""

    @abstractmethod
    def list_folder(self, folder: str, pattern: Pattern, *, stamps: bool) -> Listing:
        """What matches under `folder`, with the commits there."""

    @abstractmethod
    def commits_at(self, slots: Mapping[str, Collection[str]]) -> Listing:
        """The commits that have one of these slots of these folders."""

    @abstractmethod
    def locks(self, target: Target) -> dict[str, str]:
        """For the name of each of the target's lock entries, the path that its holder renews."""

    @abstractmethod
    def lock_folder(self, target: Target) -> str:
        """The folder of the target's lock entries."""

    @abstractmethod
    def renewed(self, path: str) -> float | None:
        """When a lease was last renewed, by the store's clock; `None` if it is gone."""

    @abstractmethod
    def now(self, lease: str) -> float:
        """The time by the clock that stamps this lease. Needs the right to write beside it."""
