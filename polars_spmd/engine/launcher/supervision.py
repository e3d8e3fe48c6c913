"""Waits for a launcher, and sees to it that a stopped job leaves no process on this host."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from polars_spmd.engine.launcher import keeper
from polars_spmd.engine.launcher.mpiexec import Dialect
from polars_spmd.engine.launcher.reports import RankReports

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Seconds that a job gets to end by itself. A launcher may wait for ever.
_GRACE = keeper.GRACE
# Seconds that Open MPI's launcher gets after a rank has failed. It kills the others within 0.5 s,
# but often deadlocks if one of them connects to it meanwhile.
_GRACE_AFTER_FAILURE = 3.0
_POLL = 0.02


class _LauncherSignals(NamedTuple):
    """What to send a launcher."""

    # To have the ranks get SIGTERM, and time to handle it.
    terminate: int
    # To have the keepers end, once their ranks have.
    release: int
    # To have it end the job without further help.
    abandon: int


_SIGNALS = {
    "MPICH": _LauncherSignals(signal.SIGTERM, keeper.RELEASE, signal.SIGTERM),
    "Open MPI": _LauncherSignals(keeper.TERMINATE, signal.SIGHUP, signal.SIGHUP),
}


class CompletedJob(NamedTuple):
    """The exit status and output of a job that `run_captured` ran."""

    # `None` if the job was killed for taking too long.
    status: int | None
    stdout: str
    stderr: str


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


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    dialect: Dialect,
    reports: RankReports,
    received: list[int],
) -> int:
    """Return the job's exit status: 0 only if all ranks finished, and 128 plus a stopping signal.

    It also ends a launcher that outlasts a rank's abort. Open MPI's waits for every host to
    confirm, even for one that is cut off. `received` is from `recording_signals`.
    """
    job = _LauncherProcess(command, environment, dialect, reports)
    deadlock = None
    with reports.relaying(job.launcher.stderr, lambda: bool(received)):
        while job.is_running() and not (received or deadlock or job.is_failing()):
            time.sleep(_POLL)
            deadlock = reports.deadlock()
        if job.launcher.returncode is None:
            job.stop([signal.SIGTERM] if deadlock and not received else received)
    if received:
        return 128 + received[0]
    code = job.launcher.returncode
    status = code if code >= 0 else 128 - code
    if problem := deadlock or reports.early_exit():
        status = 1
    elif reports.is_aborted:
        status = code if code > 0 else 1
    elif code < 0 and reports.failure:
        status = reports.failure
    elif code < 0:
        problem = f"the launcher was killed by signal {-code}"
    elif code == 0 and (shortfall := reports.shortfall()):
        status, problem = 1, f"the launcher returned 0, but only {shortfall}"
    for line in filter(None, [*reports.deaths(), problem]):
        print(f"polars-spmd: {line}", file=sys.stderr)
    return status


def run_captured(
    command: Sequence[str], environment: Mapping[str, str], timeout: float
) -> CompletedJob:
    """Kill the job if it outlasts `timeout`."""
    # Files rather than pipes: a stopped rank would keep a pipe open, and its reader waiting.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = job.wait(timeout)
        finally:
            if status is None:
                # Launchers start each rank in a process group of its own.
                ProcessTree(job.pid).kill()
                job.kill()
                job.wait()
        out.seek(0)
        err.seek(0)
        output = (stream.read().decode(errors="replace") for stream in (out, err))
        return CompletedJob(status, *output)


class _LauncherProcess:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        dialect: Dialect,
        reports: RankReports,
    ) -> None:
        self._is_open_mpi = dialect == "Open MPI"
        self._signals = _SIGNALS[dialect]
        self._reports = reports
        # Open MPI's launcher also sends SIGTERM when it ends a failed job, and needs no help then.
        self._may_release = not self._is_open_mpi
        # Left to the launcher, MPICH's prints lines of its own, and Open MPI's kills the ranks.
        self._passes_on_ctrl_c = not reports.needs_stderr
        errors, parent = subprocess.PIPE if reports.needs_stderr else None, os.getpid()
        self.launcher = subprocess.Popen(
            command, env=environment, stderr=errors, preexec_fn=lambda: self._prepare(parent)
        )

    def is_running(self) -> bool:
        """Call this often: it also lets the keepers of a stopped job go."""
        if self._may_release and self._reports.awaits_release():
            self._may_release = False
            self.launcher.send_signal(self._signals.release)
        return self.launcher.poll() is None

    def is_failing(self) -> bool:
        return self._reports.is_aborted or (self._is_open_mpi and self._reports.failure != 0)

    def stop(self, received: list[int]) -> None:
        tree = ProcessTree(self.launcher.pid)
        tree.members()
        is_terminated = bool(received) and received[0] != signal.SIGINT
        is_interrupted = bool(received) and not is_terminated and self._passes_on_ctrl_c
        if is_terminated or is_interrupted:
            self._may_release = True
            if not self._reports.states():  # No script runs yet.
                self.launcher.send_signal(self._signals.abandon)
        elif received and not is_in_the_foreground():  # Or the launcher has had this Ctrl-C too.
            self.launcher.send_signal(signal.SIGINT)
        grace = _GRACE if received or self._reports.is_aborted else _GRACE_AFTER_FAILURE
        deadline, told, interrupted = time.monotonic() + grace, 0, set[int]()
        while (
            self.is_running() and time.monotonic() < deadline and signal.SIGINT not in received[1:]
        ):
            # A rank that had not started yet has missed it.
            if is_terminated and told < len(self._reports.states()):
                told = len(self._reports.states())
                self.launcher.send_signal(self._signals.terminate)
            if is_interrupted:
                self._interrupt_ranks(interrupted)
                # Ranks that have joined end together. The rest may wait in MPI, deaf to Ctrl-C.
                if keeper.RankState.STOPPED in self._reports.states().values():
                    deadline = min(deadline, time.monotonic() + _GRACE_AFTER_FAILURE)
            time.sleep(_POLL)
            tree.members()
        # The launcher goes first: its helpers then end the ranks on other hosts.
        self.launcher.kill()
        self.launcher.wait()
        tree.kill()

    def _interrupt_ranks(self, done: set[int]) -> None:
        for pid in self._reports.running_keepers() - done:
            done.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, keeper.INTERRUPT)

    def _prepare(self, parent: int) -> None:
        if self._passes_on_ctrl_c:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        if self._is_open_mpi:
            # Slurm sends it to the launcher too, which would kill the ranks within 0.5 s.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        keeper.signal_when_orphaned(self._signals.abandon, parent)


@contextlib.contextmanager
def recording_signals() -> Iterator[list[int]]:
    """Gives the list of the stopping signals that have come, and that do nothing else."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN  # As under `nohup`.
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
