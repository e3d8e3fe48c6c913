"""The changes that one query makes to the file system: all of them, or none."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from polars_spmd.collectives.errors import QueryAborted
from polars_spmd.collectives.failure import INTERRUPTIONS
from polars_spmd.collectives.logs import Log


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
        self._undo: list[Callable[[], object]] = []
        self._backups = 0

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise QueryAborted
            yield

    def adopt(self, staging: Path) -> None:
        """Have the directory removed at the end, if this rank sees it."""
        self._staging = [each for each in [*self._staging, staging] if each.exists()]

    def place(self, staged: Path, target: Path, staging: Path) -> None:
        """Make `target` what it would be had the staged file been written straight to it."""
        with self.changing():
            target = Path(os.path.realpath(target))
            self._make_directories(target.parent)
            if not target.exists():
                self._undo.append(partial(target.unlink, missing_ok=True))
                shutil.move(staged, target)
                return
            check_writable(target)
            backup = self._backup_path(staging)
            if not self._swap(staged, target, backup):
                self._overwrite(staged, target, backup)

    def delete(self, old: Path, staging: Path) -> None:
        with self.changing():
            backup = self._backup_path(staging)
            shutil.move(old, backup)
            self._undo.append(partial(shutil.move, backup, old))

    def _swap(self, staged: Path, target: Path, backup: Path) -> bool:
        """Replace the file in one step, unless that would change more than its content."""
        old, new = target.stat(), staged.stat()
        if old.st_nlink > 1 or not stat.S_ISREG(old.st_mode):
            return False
        try:
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.chown(staged, old.st_uid, old.st_gid)
            shutil.copystat(target, staged)  # The mode, and access lists with it.
            os.utime(staged)
            try:
                os.link(target, backup)
            except OSError:  # The file system has no hard links.
                os.rename(target, backup)
            self._undo.append(partial(os.replace, backup, target))
            os.replace(staged, target)
        except OSError:
            if backup.exists():
                raise
            return False  # Another user's file, a mount point, or a read-only directory.
        return True

    def _overwrite(self, staged: Path, target: Path, backup: Path) -> None:
        if target.is_file():
            shutil.copyfile(target, backup)
            self._undo.append(partial(shutil.copyfile, backup, target))
        with staged.open("rb") as source, target.open("wb") as destination:
            shutil.copyfileobj(source, destination)

    def _make_directories(self, directory: Path) -> None:
        missing = itertools.takewhile(lambda d: not d.exists(), [directory, *directory.parents])
        for each in reversed(list(missing)):
            with contextlib.suppress(FileExistsError):  # Another query has just made it.
                each.mkdir()
                self._undo.append(partial(_remove_if_empty, each))

    def _backup_path(self, staging: Path) -> Path:
        _backups_of(staging).mkdir(exist_ok=True)
        self._backups += 1
        return _backups_of(staging) / f"{self._backups}.old"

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
            self._keep()
        finally:
            self._has_ended = True
            self.sweep()

    def _keep(self) -> None:
        with self._lock:
            self._is_closed = True
            self._undo.clear()
            for staging in self._staging:
                _remove_tree(_backups_of(staging))

    def undo(self) -> None:
        """Put everything back, and allow no more changes. If that fails, the backups stay."""
        with self._lock:
            self._is_closed = True
            try:
                while self._undo:
                    self._undo[-1]()
                    self._undo.pop()
            except OSError:
                # The query's own error must still be the one that every rank raises.
                self._log.exception("the output of a failed query could not be put back as it was")
                return
            # Only the rank that made backups may remove them: another cannot know when.
            for staging in self._staging if self._backups else ():
                _remove_tree(_backups_of(staging))

    def sweep(self) -> None:
        """Remove the staged files, if the transaction has ended."""
        for staging in self._staging if self._has_ended else ():
            _remove_tree(staging)


def check_writable(target: Path) -> None:
    """Raise what opening an existing file for writing would, and change nothing."""
    if target.is_file() or target.is_dir():
        os.close(os.open(target, os.O_WRONLY))


def os_error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), str(path))


def _backups_of(staging: Path) -> Path:
    # Apart from the staged files, which any rank removes as soon as it learns of a failure.
    return staging.with_name(f"{staging.name}-old")


def _remove_if_empty(directory: Path) -> None:
    try:
        directory.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
            raise


def _remove_tree(directory: Path) -> None:
    # Other ranks may be adding files, or removing them, at the same moment.
    for _ in range(100):
        if not directory.exists():
            return
        shutil.rmtree(directory, ignore_errors=True)
