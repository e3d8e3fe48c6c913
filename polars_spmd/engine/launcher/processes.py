"""Keeps track of the processes that a job starts."""

import contextlib
import os
import signal
from pathlib import Path


class ProcessTree:
    """A process and its descendants, even those that outlive it. Without `/proc` it is empty."""

    def __init__(self, root: int) -> None:
        self._members = {root}
        self._seen: set[int] = set()

    def members(self) -> set[int]:
        """Call this often: a process is missed if its parent has ended since it was started."""
        alive = set()
        with contextlib.suppress(FileNotFoundError):
            alive = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        parents = {process: _parent_of(process) for process in alive - self._seen}
        self._seen = alive
        while children := {
            p for p in parents.keys() - self._members if parents[p] in self._members
        }:
            self._members |= children
        self._members &= alive
        return self._members

    def kill(self) -> None:
        for process in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


def _parent_of(process: int) -> int | None:
    try:
        status = Path(f"/proc/{process}/status").read_bytes()
        return int(status.partition(b"\nPPid:")[2].split()[0])
    except (OSError, IndexError):  # It has just ended.
        return None
