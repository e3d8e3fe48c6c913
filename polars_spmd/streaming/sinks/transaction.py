"""The changes that one query makes to the file system: all of them, or none."""

import contextlib
import itertools
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from polars_spmd.collectives.errors import QueryAborted
from polars_spmd.collectives.failure import INTERRUPTIONS
from polars_spmd.collectives.logs import Log
from polars_spmd.streaming.sinks import journal
from polars_spmd.streaming.sinks.journal import Undo, backups_of, remove_tree
from polars_spmd.streaming.sinks.witness import current_witness


class Transaction:
    """One rank's part. Rank 0 stages and changes files; every rank removes temporary ones.

    The query's worker makes the changes. The caller's thread ends the transaction, without waiting
    for a worker that may be deep in Polars, and from then on the worker can change nothing.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._is_closed = False
        self._has_ended = False
        self._staging: list[Path] = []
        self._undo: list[Undo] = []
        self._backups = 0
        self._journaled: set[Path] = set()
        self._witness = current_witness()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise QueryAborted
            yield

    def will_make(self, staging: Path) -> None:
        if self._witness is not None:
            self._witness.on_staging(staging)

    def will_write_for_good(self) -> None:
        """Call it before output that can be seen and not taken back."""
        if self._witness is not None:
            self._witness.on_lasting_output()

    def adopt(self, staging: Path) -> None:
        """Have the directory removed at the end, if this rank sees it."""
        self._staging = [each for each in [*self._staging, staging] if each.exists()]

    def place(self, staged: Path, target: Path, staging: Path) -> None:
        """Make `target` what it would be had the staged file been written straight to it."""
        with self.changing():
            target = Path(os.path.realpath(target))
            self._make_directories(target.parent, staging)
            if not target.exists():
                self._note(staging, Undo("unlink", target))
                shutil.move(staged, target)
                return
            check_writable(target)
            if not self._swap(staged, target, staging):
                self._overwrite(staged, target, staging)

    def delete(self, old: Path, staging: Path) -> None:
        with self.changing():
            backup = self._backup_path(staging)
            self._note(staging, Undo("move back", old, backup))
            shutil.move(old, backup)

    def _note(self, staging: Path, undo: Undo) -> None:
        self._undo.append(undo)
        if self._witness is not None:  # Only a witness would ever read the journal.
            self._journaled.add(staging)
            journal.append(staging, undo)

    def _swap(self, staged: Path, target: Path, staging: Path) -> bool:
        """Replace the file in one step, unless that would change more than its content."""
        old, new = target.stat(), staged.stat()
        if old.st_nlink > 1 or not stat.S_ISREG(old.st_mode):
            return False
        backup = self._backup_path(staging)
        self._note(staging, Undo("swap back", target, backup))
        try:
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.chown(staged, old.st_uid, old.st_gid)
            shutil.copystat(target, staged)  # The mode, and access lists with it.
            os.utime(staged)
            try:
                os.link(target, backup)
            except OSError:  # The file system has no hard links.
                os.rename(target, backup)
            os.replace(staged, target)
        except OSError:
            if backup.exists():
                raise
            return False  # Another user's file, a mount point, or a read-only directory.
        return True

    def _overwrite(self, staged: Path, target: Path, staging: Path) -> None:
        if target.is_file():
            backup = self._backup_path(staging)
            shutil.copyfile(target, backup)
            self._note(staging, Undo("copy back", target, backup))
        with staged.open("rb") as source, target.open("wb") as destination:
            shutil.copyfileobj(source, destination)

    def _make_directories(self, directory: Path, staging: Path) -> None:
        missing = itertools.takewhile(lambda d: not d.exists(), [directory, *directory.parents])
        for each in reversed(list(missing)):
            with contextlib.suppress(FileExistsError):  # Another query has just made it.
                each.mkdir()
                self._note(staging, Undo("remove if empty", each))

    def _backup_path(self, staging: Path) -> Path:
        backups_of(staging).mkdir(exist_ok=True)
        self._backups += 1
        return backups_of(staging) / f"{self._backups}.old"

    @property
    def has_lost_staging(self) -> bool:
        return not all(staging.exists() for staging in self._staging)

    @contextlib.contextmanager
    def ending(self, *, has_voted_yes: bool) -> Iterator[None]:
        """End it by the outcome of the block, which waits for the outcome of the query.

        Staged files stay until then, or a rank that missed them would report a failure of its own.
        """
        try:
            yield
        except BaseException as error:
            # After Ctrl-C in the wait, the other ranks may have been told of success.
            if has_voted_yes and isinstance(error, INTERRUPTIONS) and self._backups:
                self._keep()
            else:
                self.undo()
            raise
        else:
            if self._witness is not None:
                self._witness.on_success()
            self._keep()
        finally:
            self._has_ended = True
            self.sweep()

    def _keep(self) -> None:
        with self._lock:
            self._is_closed = True
            self._undo.clear()
            self._drop_backups()

    def undo(self) -> None:
        """Put everything back, and allow no more changes. If that fails, the backups stay."""
        with self._lock:
            self._is_closed = True
            try:
                while self._undo:
                    self._undo[-1].run()
                    self._undo.pop()
            except OSError:
                # The query's own error must still be the one that every rank raises.
                self._log.exception("the output of a failed query could not be put back as it was")
                return
            self._drop_backups()

    def _drop_backups(self) -> None:
        while self._journaled:
            journal.drop(self._journaled.pop())
        # Only the rank that made backups may remove them: another cannot know when.
        for staging in self._staging if self._backups else ():
            remove_tree(backups_of(staging))

    def sweep(self) -> None:
        """Remove the staged files, if the transaction has ended."""
        for staging in self._staging if self._has_ended else ():
            remove_tree(staging)


def check_writable(target: Path) -> None:
    """Raise what opening an existing file for writing would, and change nothing."""
    if target.is_file() or target.is_dir():
        os.close(os.open(target, os.O_WRONLY))


def os_error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), str(path))
