"""The steps of the two-phase commit at one target, as a writer or a recovery performs them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from polars_spmd.streaming.storage.journal import Change, Decision, Journal
from polars_spmd.streaming.storage.leases import LockHolder, LockLease
from polars_spmd.streaming.storage.paths import RESERVED
from polars_spmd.streaming.storage.store import Stamp, Target

# In a lock entry: the commit is in place, and its callbacks run.
READABLE = "readable"


class Participant(ABC):
    """Locks, prepares, commits or aborts one target of a transaction.

    It has the target to itself if, after `lock`, it finds no other live holder there. Every step
    can be repeated after a crash, and fails once another holder has fenced this one.
    """

    journal: Journal | None = None
    is_marked = False

    def __init__(self, target: Target, lease: LockLease) -> None:
        self.target = target
        self.lease = lease
        self.holder = lease.holder

    def path_of(self, relative: str) -> str:
        return os.path.join(self.target.folder, relative) if relative else self.target.folder

    def entry_of(self, holder: LockHolder) -> str:
        return f"{self.target.store.lock_folder(self.target)}/{holder}"

    @abstractmethod
    def lock(self) -> None:
        """Make this holder's lock entry."""

    @abstractmethod
    def unlock(self) -> None:
        """Remove the entry, before anything has been put under it."""

    @abstractmethod
    def renew(self) -> None:
        """Raises `FileNotFoundError` if this holder has been fenced."""

    @abstractmethod
    def abandon(self) -> None:
        """Leave all as it is, for the next job to recover without waiting."""

    @abstractmethod
    def fence(self, others: Sequence[LockHolder]) -> None:
        """Take the transaction away from its earlier holders, and read its journal."""

    @abstractmethod
    def write_journal(self, journal: Journal) -> None: ...

    @abstractmethod
    def prepare(self, staging: str) -> None:
        """Make the new files and copies of the old ones durable. Readers see no change."""

    @abstractmethod
    def record(self, name: str) -> None: ...

    @abstractmethod
    def records(self) -> Collection[str]: ...

    @abstractmethod
    def pending(self, decision: Decision) -> list[int]:
        """The positions of the changes that may not yet be as the decision wants them."""

    @abstractmethod
    def mark(self) -> None:
        """Put the markers in place, which make other programs' scans fail."""

    @abstractmethod
    def install(self, decision: Decision, positions: Sequence[int]) -> None:
        """Put the new files in place, or after an abort the old ones."""

    @abstractmethod
    def unmark(self) -> None: ...

    @abstractmethod
    def hide(self, staging: str) -> None:
        """After `unmark`: let readers in, and clear away what work files an abort can spare."""

    @abstractmethod
    def unhide(self, staging: str) -> None: ...

    @abstractmethod
    def forget(self, decision: Decision | None) -> None:
        """Remove the journal, and what could not be found without it."""

    @abstractmethod
    def clean_up(self) -> None:
        """Remove the rest, and the lock."""

    @abstractmethod
    def leave_note(self, path: str) -> None:
        """Durably make the empty file `path`, which outlasts `clean_up`."""

    def is_known(self, position: int, found: Stamp, decision: Decision) -> bool:
        """Whether the file at a change's path is the old or the new one, and no third."""
        change = self.changes[position]
        if decision is Decision.COMMIT:
            return found[:2] == change.old
        return found.size in (version[0] for version in (change.old, change.new) if version)

    @property
    def changes(self) -> Sequence[Change]:
        return self.journal.changes if self.journal else ()

    @property
    def markers(self) -> list[str]:
        return list(map(self.path_of, self.journal.markers)) if self.journal else []


def holders_of(target: Target) -> dict[LockHolder, str]:
    """With the path of each one's lease."""
    entries = target.store.locks(target).items()
    return {holder: path for name, path in entries if (holder := LockHolder.parse(name))}


def holders_in_the_way(target: Target) -> dict[LockHolder, str]:
    """Of a reader. A callback may be waiting for it, so it does not wait for a callback."""
    holders = holders_of(target)
    flags = {h: f"{target.store.lock_folder(target)}/{h}/{READABLE}" for h in holders}
    found = target.store.stamps([*flags.values()])
    return {holder: lease for holder, lease in holders.items() if flags[holder] not in found}


def note_path(first: Target, token: str, position: int, decision: Decision) -> str:
    """Where the decision waits for a target that could not be reached when the first was done."""
    return os.path.join(first.folder, f"{RESERVED}decision-{token}-{position}-{decision}")
