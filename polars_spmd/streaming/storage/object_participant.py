"""A commit's steps in object storage, which can copy an object but not rename it.

The journal and both versions of each object stay under the transaction's staging prefix. A holder
makes records and markers by copying objects of its own lock entry, which a fence deletes.
"""

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress

from polars_spmd.streaming.storage.journal import MARKER, Decision, Journal
from polars_spmd.streaming.storage.leases import LockHolder, LockLease
from polars_spmd.streaming.storage.objects import LEASE, ObjectStore, in_parallel, staging_prefix
from polars_spmd.streaming.storage.participant import READABLE, Participant
from polars_spmd.streaming.storage.paths import GUARD, RESERVED
from polars_spmd.streaming.storage.staging import remove_staged_objects
from polars_spmd.streaming.storage.store import Stamp, Target

_DELETES_AT_ONCE = 1000


class ObjectParticipant(Participant):
    """Commits to a prefix or an object by copies and deletes."""

    def __init__(self, target: Target, lease: LockLease) -> None:
        super().__init__(target, lease)
        assert isinstance(target.store, ObjectStore)
        self._store = target.store
        self._entry = self.entry_of(self.holder)
        self._ticket = f"{self._entry}/ticket"
        self._marker = f"{self._entry}/{RESERVED}marker"
        self._work = f"{staging_prefix(target)}/{self.holder.token}"
        self._journal = f"{self._work}/{RESERVED}journal"
        self._is_hidden = False

    def lock(self) -> None:
        self._store.write(f"{self._entry}/{LEASE}", b"")
        self._store.write(self._ticket, b"")
        self.lease.keep(self.renew)

    def unlock(self) -> None:
        self.lease.drop(self.renew)
        self._remove_entry(self.holder)

    def _remove_entry(self, holder: LockHolder) -> None:
        names = ("ticket", f"{RESERVED}marker", "clock", READABLE, LEASE)
        self._store.remove([f"{self.entry_of(holder)}/{name}" for name in names])

    def renew(self) -> None:
        self._store.copy(self._ticket, f"{self._entry}/{LEASE}")

    def abandon(self) -> None:
        self.lease.drop(self.renew)
        self._store.copy(self._ticket, f"{self.entry_of(self.holder.expired())}/{LEASE}")
        self.unlock()

    def fence(self, others: Sequence[LockHolder]) -> None:
        self.renew()
        for other in others:
            self._remove_entry(other)
        with suppress(FileNotFoundError):
            self.journal = Journal.decode(self._store.read(self._journal), self.target)

    def write_journal(self, journal: Journal) -> None:
        self.journal = journal
        self._store.write(self._journal, journal.encode())

    def _backup(self, position: int) -> str:
        return f"{self._work}/{RESERVED}old-{position}"

    def prepare(self, staging: str) -> None:
        copies = [
            (self.path_of(change.path), self._backup(at), change.old[0])
            for at, change in enumerate(self.changes)
            if change.old
        ]
        in_parallel(lambda copy: self._store.copy(*copy), copies)

    def record(self, name: str) -> None:
        self._store.copy(self._ticket, f"{self._work}/records/{name}")

    def records(self) -> Collection[str]:
        return [path.rpartition("/")[2] for path in self._store.list_all(f"{self._work}/records")]

    def pending(self, decision: Decision) -> list[int]:
        if decision is Decision.COMMIT:
            return list(range(len(self.changes)))
        paths = [self.path_of(change.path) for change in self.changes]
        found = {path: stamp[:2] for path, stamp in self._store.stamps(paths).items()}
        return [at for at, path in enumerate(paths) if found.get(path) != self.changes[at].old]

    def is_known(self, position: int, found: Stamp, decision: Decision) -> bool:
        new = self.changes[position].new  # A copy need not have its source's ETag.
        return super().is_known(position, found, decision) or bool(new and new[0] == found.size)

    def mark(self) -> None:
        if self.markers:
            self._store.write(self._marker, MARKER)
            self.renew()
            in_parallel(lambda path: self._store.copy(self._marker, path), self.markers)

    def install(self, decision: Decision, positions: Sequence[int]) -> None:
        copies, surplus = [], []
        for at in positions:
            change = self.changes[at]
            path = self.path_of(change.path)
            if decision is Decision.COMMIT and change.new:
                copies.append((f"{self._work}/{change.new[1]}", path, change.new[0]))
            elif decision is Decision.ABORT and change.old:
                copies.append((self._backup(at), path, change.old[0]))
            else:
                surplus.append(path)
        in_parallel(lambda copy: self._store.copy(*copy), copies)
        remaining = iter(surplus)
        while batch := list(itertools.islice(remaining, _DELETES_AT_ONCE)):
            self.renew()  # A delete has no source that a fence could take away.
            self._store.remove(batch)

    def unmark(self) -> None:
        self._store.remove(self.markers)

    def hide(self, staging: str) -> None:
        self.renew()
        self._is_hidden = True
        self._store.remove([self._journal])
        staged = [f"{self._work}/{change.new[1]}" for change in self.changes if change.new]
        self._store.remove([*staged, self._marker])
        if not any(change.old for change in self.changes):
            self._store.remove([f"{self._work}/{GUARD}"])
        self._store.copy(self._ticket, f"{self._entry}/{READABLE}")

    def unhide(self, staging: str) -> None:
        if self._is_hidden and self.journal:
            self._store.remove([f"{self._entry}/{READABLE}"])
            self.renew()
            self.write_journal(self.journal)
            self._is_hidden = False

    def forget(self, decision: Decision | None) -> None:
        if self.journal:
            self.renew()
            self._store.remove([self._journal])

    def clean_up(self) -> None:
        if self.journal:
            self.renew()
        leases = remove_staged_objects(self._store, self._work)
        self.unlock()
        self._store.remove(leases)

    def leave_note(self, path: str) -> None:
        self._store.copy(self._ticket, path)
