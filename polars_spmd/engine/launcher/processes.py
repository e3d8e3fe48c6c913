"""Keeps track of the processes that a job starts."""

import contextlib
import os
import signal

import psutil


class ProcessTree:
    """A process and its descendants, even those that outlive it."""

    def __init__(self, root: int) -> None:
        self._members = {root}
        self._seen: set[int] = set()

    def members(self) -> set[int]:
        """Call this often: a process is missed if its parent has ended since it was started."""
        alive, parents = set(), {}
        with contextlib.suppress(FileNotFoundError):  # Linux without `/proc`.
            alive = set(psutil.pids())
        for process in alive - self._seen:  # `Process.children` would read all of them each time.
            with contextlib.suppress(psutil.Error):  # It has just ended.
                parents[process] = psutil.Process(process).ppid()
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
