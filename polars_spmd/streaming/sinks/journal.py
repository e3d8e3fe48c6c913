"""How to take back a change to the file system, in a form that outlives the rank that made it."""

import errno
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple


class Undo(NamedTuple):
    """Harmless if the change was never made, or has been taken back already."""

    action: Literal["unlink", "remove if empty", "move back", "swap back", "copy back"]
    target: Path
    backup: Path | None = None

    def run(self) -> None:
        if self.action == "unlink":
            self.target.unlink(missing_ok=True)
        elif self.action == "remove if empty":
            _remove_if_empty(self.target)
        elif self.backup is None or not os.path.lexists(self.backup):
            return
        elif self.action == "swap back":
            os.replace(self.backup, self.target)
        elif self.action == "copy back":
            shutil.copyfile(self.backup, self.target)
        elif not os.path.lexists(self.target):  # Or else the backup may be half a copy.
            shutil.move(self.backup, self.target)


def append(staging: Path, undo: Undo) -> None:
    with _journal_of(staging).open("a") as journal:
        journal.write(json.dumps([str(each) for each in undo if each is not None]) + "\n")


def drop(staging: Path) -> None:
    _journal_of(staging).unlink(missing_ok=True)


def settle(stagings: Sequence[Path], *, keep_output: bool) -> None:
    """End the transaction of a rank that has died, as far as this process sees its files."""
    for staging in reversed(stagings):
        if not keep_output and _journal_of(staging).exists():
            # What follows the last line break was cut short, before its change was made.
            *lines, _ = _journal_of(staging).read_text().split("\n")
            for action, *paths in map(json.loads, reversed(lines)):
                Undo(action, *map(Path, paths)).run()
        drop(staging)
        remove_tree(backups_of(staging))
        remove_tree(staging)


def backups_of(staging: Path) -> Path:
    # Apart from the staged files, which any rank removes as soon as it learns of a failure.
    return staging.with_name(f"{staging.name}-old")


def remove_tree(directory: Path) -> None:
    # Other ranks may be adding files, or removing them, at the same moment.
    for _ in range(100):
        if not directory.exists():
            return
        shutil.rmtree(directory, ignore_errors=True)


def _journal_of(staging: Path) -> Path:
    return staging.with_name(f"{staging.name}-journal")


def _remove_if_empty(directory: Path) -> None:
    try:
        directory.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
            raise
