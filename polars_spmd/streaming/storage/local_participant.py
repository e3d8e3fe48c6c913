"""A commit's steps in a file system.

The lock entry is a folder, which also holds the journal and the files on their way. Each change is
a rename into or out of it, so a holder whose folder has been taken away can change nothing.
"""

import errno
import functools
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from polars_spmd.streaming.storage import in_place, local, permissions
from polars_spmd.streaming.storage.journal import MARKER, Change, Decision, Journal
from polars_spmd.streaming.storage.leases import LockHolder, LockLease
from polars_spmd.streaming.storage.local import names_in, sync
from polars_spmd.streaming.storage.participant import READABLE, Participant
from polars_spmd.streaming.storage.paths import GUARD, RESERVED, folders_of
from polars_spmd.streaming.storage.store import Stamp, Target

_JOURNAL = "journal"
_WORK = f"{RESERVED}work-"
_HIDDEN = "hidden"


class LocalParticipant(Participant):
    """Commits to a folder or a file by renames."""

    def __init__(self, target: Target, lease: LockLease) -> None:
        super().__init__(target, lease)
        self._locks = target.store.lock_folder(target)
        self._entry = self.entry_of(self.holder)
        # The work folder of each folder that has its own, by relative path.
        self._separate: dict[str, str] = {}
        self._is_hidden = False

    def lock(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._locks)
            permissions.share_like(self._locks, self.target.folder, with_readers=True)
        os.mkdir(self._entry, 0o700)
        self.lease.keep(self.renew)
        permissions.share_like(self._entry, self.target.folder)

    def unlock(self) -> None:
        self.lease.drop(self.renew)
        local.remove_if_empty([self._entry, self._locks])

    def renew(self) -> None:
        os.utime(self._entry)

    def abandon(self) -> None:
        self.lease.drop(self.renew)
        os.rename(self._entry, self.entry_of(self.holder.expired()))

    def fence(self, others: Sequence[LockHolder]) -> None:
        for other in others:
            _absorb(self.entry_of(other), self._entry)
        if _JOURNAL in os.listdir(self._entry):
            with open(os.path.join(self._entry, _JOURNAL), "rb") as file:
                self._take(Journal.decode(file.read(), self.target))
        for relative, work in self._separate.items():
            prefix, folder = f"{_WORK}{self.holder.token}.", self.path_of(relative)
            for name in [each for each in names_in(folder) if each.startswith(prefix)]:
                self._make_work_folder(work)
                _absorb(os.path.join(folder, name), work)
        for work in self._work_folders():
            for stem in (name[:-5] for name in names_in(work) if name.endswith(".link")):
                for kind in ("new", "old", "link.head"):
                    in_place.revoke(os.path.join(work, f"{stem}.{kind}"))
        sync([*self._work_folders(), self._locks])

    def _take(self, journal: Journal) -> None:
        self.journal = journal
        name = f"{_WORK}{self.holder}"
        self._separate = {e: os.path.join(self.path_of(e), name) for e in journal.separate_folders}

    def _work_folders(self) -> list[str]:
        return [*filter(os.path.isdir, self._separate.values()), self._entry]

    def _make_work_folder(self, work: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(work, 0o700)
            permissions.share_like(work, os.path.dirname(work))
        try:
            self.renew()
        except FileNotFoundError:  # Whoever has fenced us could not know of this folder.
            local.remove_if_empty([work])
            raise

    def _work_for(self, relative: str) -> str:
        return self._separate.get(os.path.dirname(relative), self._entry)

    def _file(self, position: int, kind: str) -> str:
        return os.path.join(self._work_for(self.changes[position].path), f"{position}.{kind}")

    def write_journal(self, journal: Journal) -> None:
        base = permissions.Access.of(self.target.folder)

        @functools.cache
        def is_separate(folder: str) -> bool:
            """Whether its files must not wait in the entry, or would get the wrong group there."""
            if not folder:
                return False
            if not os.path.isdir(path := self.path_of(folder)):
                journal.new_folders.append(folder)
                return is_separate(os.path.dirname(folder))
            differs = not permissions.Access.of(path).can_stage_in(base)
            return differs or is_separate(os.path.dirname(folder))

        folders = folders_of(change.path for change in journal.changes)
        journal.separate_folders = list(filter(is_separate, folders))
        journal.inode = os.stat(self.target.folder).st_ino
        local.write_file(os.path.join(self._entry, _JOURNAL), journal.encode())
        self._take(journal)
        sync([self._entry, self._locks, self.target.folder])

    def prepare(self, staging: str) -> None:
        assert self.journal is not None
        made = sorted(map(self.path_of, self.journal.new_folders))
        for folder in made:
            os.makedirs(folder, exist_ok=True)
        for folder in folders_of(self.path_of(change.path) for change in self.changes):
            if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
                raise local.os_error(errno.EACCES, folder)
        for work in self._separate.values():
            self._make_work_folder(work)
        for work in self._work_folders():
            local.write_file(os.path.join(work, GUARD), MARKER)  # The markers are links to it.
        earlier = {
            os.path.dirname(e.path): self.path_of(e.path) for e in self.changes[::-1] if e.old
        }
        for position, change in enumerate(self.changes):
            if change.new:
                staged = os.path.join(staging, change.new[1])
                self._bring(position, staged, earlier.get(os.path.dirname(change.path)))
        sync([*self._work_folders(), *folders_of([*made, *self._separate.values()])])

    def _bring(self, position: int, staged: str, earlier: str | None) -> None:
        """`earlier` is an old file in the same folder, whose rows this one may hold."""
        change, new = self.changes[position], self._file(position, "new")
        path = self.path_of(change.path)
        permissions.check_writable(path)

        def give_access(file: str) -> bool:
            if change.old is None and earlier is not None:
                permissions.keep_as_private(earlier, file)
            return change.old is not None and permissions.copy_access(path, file)

        if os.path.dirname(new) == self._entry:
            has_same_access = give_access(staged)
            os.rename(staged, new)
        else:  # Only a file that is made in a folder gets that folder's group and default ACL.
            with open(staged, "rb") as source, open(new, "wb") as copy:
                has_same_access = give_access(new)
                shutil.copyfileobj(source, copy)
            os.unlink(staged)
            sync([new])
        if change.old is None:
            return
        can_rename = has_same_access and not os.path.islink(path) and os.stat(path).st_nlink == 1
        try:
            if can_rename:
                os.link(path, self._file(position, "old"))
                return
        except OSError as error:  # The file is a mount point, or there are no hard links here.
            can_rename = error.errno != errno.EXDEV
        in_place.private_copy(path, self._file(position, "old"))
        if not can_rename:
            link = self._file(position, "link")
            os.symlink(os.path.relpath(path, os.path.dirname(link)), link)

    def record(self, name: str) -> None:
        os.close(os.open(os.path.join(self._entry, name), os.O_WRONLY | os.O_CREAT, 0o666))
        sync([self._entry])

    def records(self) -> Collection[str]:
        return os.listdir(self._entry)

    def pending(self, decision: Decision) -> list[int]:
        held = {name for work in self._work_folders() for name in os.listdir(work)}
        if self.journal and _JOURNAL not in held:  # It is the first thing that a fence takes.
            raise local.os_error(errno.ENOENT, self._entry)
        wanted, other = ("new", "old") if decision is Decision.COMMIT else ("old", "new")
        # A folder that the user has deleted since a crash is not brought back in part.
        is_there = functools.cache(lambda folder: os.path.isdir(self.path_of(folder)))

        def is_pending(at: int, change: Change) -> bool:
            if not is_there(os.path.dirname(change.path)):
                return False
            if decision is Decision.ABORT and f"{at}.new" in held and f"{at}.link" not in held:
                return False  # It was never put in place.
            return (
                f"{at}.{wanted}" in held if getattr(change, wanted) else f"{at}.{other}" not in held
            )

        return [at for at, change in enumerate(self.changes) if is_pending(at, change)]

    def is_known(self, position: int, found: Stamp, decision: Decision) -> bool:
        assert self.journal is not None
        change = self.changes[position]
        is_copy = os.stat(self.target.folder).st_ino != self.journal.inode
        if os.path.islink(self._file(position, "link")):
            if in_place.is_being_overwritten(self.path_of(change.path)):
                return True
        elif not is_copy:
            return super().is_known(position, found, decision)
        return super().is_known(position, found, Decision.ABORT)  # By its size alone.

    def mark(self) -> None:
        for marker in self.journal.markers if self.journal else ():
            source, path = os.path.join(self._work_for(marker), GUARD), self.path_of(marker)
            try:
                os.link(source, path)
            except FileExistsError:
                pass
            except OSError:  # No hard links, or too many.
                if not os.path.isdir(os.path.dirname(path)):
                    continue
                local.write_file(single := f"{source}.{uuid.uuid4().hex}", MARKER)
                os.rename(single, path)
        self._sync_folders_of(self.markers)

    def install(self, decision: Decision, positions: Sequence[int]) -> None:
        wanted, other = ("new", "old") if decision is Decision.COMMIT else ("old", "new")
        for at in positions:
            change, link = self.changes[at], self._file(at, "link")
            path = self.path_of(change.path)
            if not getattr(change, wanted):
                if os.path.lexists(path):
                    os.rename(path, self._file(at, other))
            elif change.old and os.path.islink(link) and os.path.exists(link):
                in_place.overwrite(self._file(at, wanted), link)
            else:
                os.rename(self._file(at, wanted), path)
        self._sync_folders_of(self.path_of(change.path) for change in self.changes)
        sync(self._work_folders())

    def unmark(self) -> None:
        self.target.store.remove(self.markers)
        self._sync_folders_of(self.markers)

    def _sync_folders_of(self, paths: Iterable[str]) -> None:
        sync(filter(os.path.isdir, folders_of(paths)))

    def hide(self, staging: str) -> None:
        self.record(READABLE)
        if self._separate:  # Without the journal, those folders could not be found.
            return
        os.mkdir(hidden := os.path.join(staging, _HIDDEN))
        self._is_hidden = True
        os.rename(os.path.join(self._entry, _JOURNAL), os.path.join(hidden, _JOURNAL))
        sync([self._entry])
        for name in sorted(os.listdir(self._entry), key=lambda name: name == GUARD):
            if name.partition(".")[0] not in (*Decision, READABLE):
                os.rename(os.path.join(self._entry, name), os.path.join(hidden, name))

    def unhide(self, staging: str) -> None:
        self.target.store.remove([os.path.join(self._entry, READABLE)])
        if self._is_hidden:
            hidden = os.path.join(staging, _HIDDEN)
            for name in sorted(os.listdir(hidden), key=lambda e: (e == _JOURNAL, e != GUARD)):
                if name == _JOURNAL:
                    sync([self._entry])
                os.rename(os.path.join(hidden, name), os.path.join(self._entry, name))
            self._is_hidden = False

    def forget(self, decision: Decision | None) -> None:
        if self.journal is None or self._is_hidden:
            return
        for work in self._separate.values():
            local.remove_tree(work)
        if decision is not Decision.COMMIT:
            local.remove_if_empty(map(self.path_of, self.journal.new_folders))
        self._sync_folders_of(self._separate.values())
        self.target.store.remove([os.path.join(self._entry, _JOURNAL)])
        sync(filter(os.path.isdir, [self._entry]))

    def clean_up(self) -> None:
        # First, or it could outlast an abort.
        self.target.store.remove([os.path.join(self._entry, Decision.COMMIT)])
        local.remove_tree(self._entry)
        self.unlock()

    def leave_note(self, path: str) -> None:
        local.write_file(note := os.path.join(self._entry, "note"), b"")
        os.rename(note, path)
        sync([os.path.dirname(path)])


def _absorb(theirs: str, ours: str) -> None:
    """Renaming the folder would not do: an NFS client that knows it can still use it."""
    while theirs != ours:
        try:
            os.rmdir(theirs)  # First, since we may not open one that is still empty.
            return
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        for name in sorted(names_in(theirs), key=lambda name: (name != _JOURNAL, name != GUARD)):
            try:
                os.rename(os.path.join(theirs, name), os.path.join(ours, name))
            except FileNotFoundError:
                os.stat(ours)  # Either its holder has just moved it, or we are fenced ourselves.
