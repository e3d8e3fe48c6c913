"""Collects the ranks' states from their keepers, since a launcher's exit status proves little."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO

from polars_spmd.common.text import one_line, show_ranks
from polars_spmd.engine.launcher.keeper import RankState

# What MPICH's launcher or Open MPI's puts before a line.
_LABEL = rb"(?:\[\d+\] |\[[^]\s]+\]<stderr>: ?)"
# Seconds to wait for the end of the output, which an ssh to a lost host may hold open.
_DRAIN_TIMEOUT = 2.0
_CRASH = "Native code has crashed; with PYTHONFAULTHANDLER=1 the rank prints where it was"
_LIKELY_CAUSES = {
    "SIGKILL": (
        "The likely cause is the out-of-memory killer: give the engine a lower memory_limit, or "
        "the job more memory"
    ),
    "SIGBUS": (
        "The likely cause is a file that was cut short or rewritten in place while it was read "
        "through a memory map, as Polars reads CSV; or else /dev/shm is full"
    ),
    "SIGSEGV": _CRASH,
    "SIGABRT": _CRASH,
    "SIGILL": "This Polars may need a newer CPU; install 'polars[rtcompat]' on all hosts",
    "SIGXCPU": "It has used up its limit of CPU time (ulimit -t)",
    "SIGXFSZ": "A file has outgrown the limit on its size (ulimit -f)",
}


class RankReports:
    """Reads the keepers' reports: from a file on one host, or else from the job's stderr."""

    def __init__(self, ranks: int, *, is_on_this_host: bool, is_labelled: bool = False) -> None:
        self.abort_tag = f"polars-spmd[{os.getpid()}]"
        self.address = f"polars-spmd-{os.urandom(4).hex()}"
        self.is_aborted = False
        # The exit status of the first rank to fail, as of the last call of `states`.
        self.failure = 0
        self._first_failed: RankState | None = None
        self._ranks = ranks
        self._states: dict[int, RankState] = {}
        self._keepers: dict[int, int] = {}
        # By signal, the host of each rank that it has killed.
        self._deaths = defaultdict[int, dict[int, str]](dict)
        self._file: IO[bytes] | None = None
        if is_on_this_host and os.path.isdir("/proc/self/fd"):
            # Without a name, so that no kill can leave it behind.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.address = f"/proc/{os.readlink('/proc/self')}/fd/{self._file.fileno()}"
        label = _LABEL if is_labelled else b"(?:)"
        self._report = re.compile(
            label + rb"?%b (\d+) (\w+) (\d+)(?: (\d+) (\S+))?\n" % self.address.encode()
        )
        self._last_label = re.compile(label + rb"?\Z")
        self._unread = b""
        self._is_writing = False

    @property
    def needs_stderr(self) -> bool:
        return self._file is None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def states(self) -> dict[int, RankState]:
        """The latest of each rank that has reported."""
        if self._file is not None:
            self._unread = self._take_reports(self._unread + self._file.read())
        return dict(self._states)

    def awaits_release(self) -> bool:
        states = self.states().values()
        ended = sum(state > RankState.JOINING for state in states)
        return ended == self._ranks and RankState.STOPPED in states

    def deadlock(self) -> str | None:
        """Says why the job can never end, if that is so."""
        states = self.states()
        absent = [rank for rank, state in states.items() if state is RankState.FINISHED_WITHOUT_MPI]
        if absent and RankState.JOINING in states.values():
            return f"rank {min(absent)} ended without joining the others, which wait for it"
        return None

    def early_exit(self) -> str | None:
        if left := [rank for rank, state in self.states().items() if state is RankState.LEFT]:
            return (
                f"rank {min(left)} exited with status 0 before its script had finished, "
                "as after os._exit or exec"
            )
        return None

    def has_lost_a_rank(self) -> bool:
        """For a job that has failed: whether that was no fault of the script's."""
        states = self.states().values()
        if self._first_failed is RankState.KILLED:
            return True
        return bool(states) and RankState.FAILED not in states and not self.deadlock()

    def running_keepers(self) -> set[int]:
        """The process IDs, each on its own host, of those whose rank has not ended."""
        states = self.states()
        return {pid for rank, pid in self._keepers.items() if states[rank] <= RankState.JOINING}

    def deaths(self) -> list[str]:
        """A line for each signal that has killed ranks."""
        self.states()
        return [describe_deaths(*each) for each in self._deaths.copy().items()]

    def shortfall(self) -> str | None:
        finished = sum(state.is_finished for state in self.states().values())
        return f"{finished} of {self._ranks} ranks finished" if finished < self._ranks else None

    @contextlib.contextmanager
    def relaying(self, stderr: IO[bytes] | None, is_stopped: Callable[[], bool]) -> Iterator[None]:
        """Passes on the job's standard error, less the reports."""
        thread = threading.Thread(target=self._relay, args=(stderr,), daemon=True)
        thread.start()
        yield
        thread.join(_DRAIN_TIMEOUT)
        # The last reports may lie behind output that is read slowly, as by a pager.
        while thread.is_alive() and self._is_writing and not is_stopped():
            thread.join(_DRAIN_TIMEOUT)

    def _relay(self, source: IO[bytes] | None) -> None:
        if source is None:
            return
        abort, recent, label = f"{self.abort_tag}: rank".encode(), b"", b""
        with source:
            while chunk := os.read(source.fileno(), 1 << 20):
                self._is_writing = True
                recent = recent[-len(abort) :] + chunk
                self.is_aborted |= abort in recent
                text = self._take_reports(label + chunk)
                # MPICH's launcher writes a label and its line apart, and the line may be a report.
                label = match[0] if (match := self._last_label.search(text[-100:])) else b""
                _write(text.removesuffix(label))
                self._is_writing = False
        _write(label)

    def _take_reports(self, text: bytes) -> bytes:
        for rank, name, status, pid, host in self._report.findall(text):
            state = self._states[int(rank)] = RankState[name.decode()]
            if pid:
                self._keepers[int(rank)] = int(pid)
            if state is RankState.KILLED:
                self._deaths[int(status) - 128][int(rank)] = host.decode(errors="replace")
            self.failure = self.failure or int(status) or int(state is RankState.LEFT)
            self._first_failed = self._first_failed or (state if self.failure else None)
        return self._report.sub(b"", text)


def describe_deaths(number: int, hosts: dict[int, str]) -> str:
    name = next((each.name for each in signal.Signals if each == number), "a real-time signal")
    where = one_line(", ".join(dict.fromkeys(hosts.values())))
    verb = "was" if len(hosts) == 1 else "were"
    text = f"{show_ranks(hosts)} on {where} {verb} killed by {name} (signal {number})"
    return f"{text}. {_LIKELY_CAUSES[name]}" if name in _LIKELY_CAUSES else text


def _write(text: bytes) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(text)
        sys.stderr.flush()
