"""Forks each rank of `polars-spmd run` from a supervising parent process, its keeper.

A launcher takes status 0 for success however the rank came by it, and kills all ranks as soon as
one has died. The keeper reports how the rank really ended, and after SIGTERM hides its death until
the others have ended too. It imports only the standard library, as `rank_main.py` does.
"""

import contextlib
import ctypes
import enum
import fcntl
import mmap
import os
import resource
import signal
import sys
import termios
import time
from collections.abc import Callable
from typing import NoReturn

# Seconds that a stopped job gets to end by itself.
GRACE = 10.0
# Stands for SIGTERM under Open MPI, whose launcher kills the ranks 0.25 s after it has sent that.
# Launchers signal the rank as well as its keeper, and a process ignores this one by default.
TERMINATE = signal.SIGURG
# Says, under MPICH, that all ranks of a stopped job have ended.
RELEASE = signal.SIGUSR1
# Stands for Ctrl-C on one host, where `run` sends it to each keeper and not through the launcher.
INTERRUPT = signal.SIGUSR2

_STOPPING = {signal.SIGTERM, TERMINATE, INTERRUPT}
_AWAITED = {signal.SIGCHLD, signal.SIGALRM, RELEASE, *_STOPPING}
_TICK = 0.1
_PR_SET_PDEATHSIG = 1


class RankState(enum.IntEnum):
    """How far a rank has come, or how it ended, as its keeper reports it."""

    STARTED = 0
    # It has begun to initialise MPI, which waits for all ranks.
    JOINING = 1
    # The script and its exit handlers ran to their end.
    FINISHED = 2
    FINISHED_WITHOUT_MPI = 3
    # It exited with status 0, but did not finish.
    LEFT = 4
    # The script raised an error, or exited with another status.
    FAILED = 5
    # It ended after SIGTERM or Ctrl-C, and its keeper waits for the others.
    STOPPED = 6
    # By a signal that was not meant for the whole job.
    KILLED = 7
    # It exited with another status and no error of the script's, or because a rank was lost.
    LOST = 8

    @property
    def is_finished(self) -> bool:
        return self in (RankState.FINISHED, RankState.FINISHED_WITHOUT_MPI)


def fork_rank(address: str) -> Callable[[RankState], None]:
    """Returns only in the rank, with a function for it to say how far it has come.

    Reports go to the file `address` if that is a path, or else to standard error, tagged with it.
    """
    progress, keeper = mmap.mmap(-1, 1), os.getpid()
    launcher = os.getppid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if rank := os.fork():
        _Keeper(rank, launcher, address, progress).run()
    signal_when_orphaned(signal.SIGKILL, keeper)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask - {signal.SIGTERM, signal.SIGINT})
    rank = os.getpid()

    def announce(state: RankState) -> None:
        if os.getpid() == rank:  # Not a child that the script has forked.
            progress[0] = state

    return announce


def own_rank() -> str:
    names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
    return next(filter(None, map(os.environ.get, names)), "0")


def signal_when_orphaned(number: int, parent: int) -> None:
    """Covers SIGKILL, which the parent cannot pass on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


class _Keeper:
    def __init__(self, rank: int, launcher: int, address: str, progress: mmap.mmap) -> None:
        self._rank = rank
        self._launcher = launcher
        self._address = address
        self._progress = progress
        self._reported: RankState | None = None
        self._received: set[int] = set()

    def run(self) -> NoReturn:
        with contextlib.suppress(AttributeError, OSError):
            # A rank that is pinned looks at its parent to learn which cores the job has.
            os.sched_setaffinity(0, os.sched_getaffinity(self._launcher))
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
        code = self._wait_for_the_rank()
        state = RankState(self._progress[0])
        if code != 0 or not state.is_finished:
            failure = RankState.LOST if state <= RankState.JOINING else RankState.FAILED
            state = RankState.KILLED if code < 0 else failure if code else RankState.LEFT
            # Slurm signals one process after another, so the keeper's turn may be yet to come.
            is_terminated = code in (-signal.SIGTERM, 128 + signal.SIGTERM)
            self._wait_until(self._is_stopping, 1.0 if is_terminated else 0.0)
        if self._is_stopping():
            self._received.discard(RELEASE)
            self._report(RankState.STOPPED)
            self._wait_until(lambda: RELEASE in self._received or self._is_run_gone(), GRACE)
            _fail(128 + signal.SIGTERM)
        self._report(state, code if code >= 0 else 128 - code)
        if state.is_finished:
            os._exit(0)
        _fail(code or 1)

    def _wait_for_the_rank(self) -> int:
        has_passed_on = False
        while not (ended := os.waitpid(self._rank, os.WNOHANG))[0]:
            if (state := RankState(self._progress[0])) <= RankState.JOINING:
                self._report(state)
            self._receive()
            if INTERRUPT in self._received and not has_passed_on:
                has_passed_on = True
                self._signal_the_rank(signal.SIGINT)
            elif self._is_stopping() and not has_passed_on:
                # The launcher signals the keeper's process group, which a script may have left.
                has_passed_on = TERMINATE in self._received or os.getpgid(self._rank) == self._rank
                if has_passed_on:
                    self._signal_the_rank(signal.SIGTERM)
        return os.waitstatus_to_exitcode(ended[1])

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._receive()

    def _receive(self) -> None:
        self._received.add(signal.sigwait(_AWAITED))
        if os.getppid() != self._launcher:
            self._signal_the_rank(signal.SIGKILL)
            os._exit(1)

    def _signal_the_rank(self, number: int) -> None:
        """Its children too, unless it shares its process group with others."""
        with contextlib.suppress(ProcessLookupError):
            group = os.getpgid(self._rank)
            os.kill(-group if group in (self._rank, os.getpid()) else self._rank, number)

    def _is_stopping(self) -> bool:
        return not _STOPPING.isdisjoint(self._received | signal.sigpending())

    def _is_run_gone(self) -> bool:
        return os.path.isabs(self._address) and not os.path.exists(self._address)

    def _report(self, state: RankState, status: int = 0) -> None:
        if state is self._reported:
            return
        self._reported = state
        place = f"{os.getpid()} {'_'.join(os.uname().nodename.split()) or '?'}"
        line = f"{self._address} {own_rank()} {state.name} {status} {place}\n".encode()
        with contextlib.suppress(OSError):
            if os.path.isabs(self._address):
                with open(self._address, "ab") as file:
                    file.write(line)
            else:
                # Behind other output, the launcher could read it in two parts and mix those up.
                with contextlib.suppress(OSError):
                    self._wait_until(_is_stderr_drained, GRACE)
                os.write(2, line)


def _is_stderr_drained() -> bool:
    return not any(fcntl.ioctl(2, termios.FIONREAD, bytes(4)))


def _fail(code: int) -> NoReturn:
    """End as the rank did, so that the launcher ends the job. A negative `code` is a signal."""
    if code < 0 and "PMI_FD" in os.environ:
        code = 128 - code  # For a signal, MPICH's launcher prints a banner about the keeper.
    elif code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    if "PMI_FD" in os.environ:
        # Unlike Open MPI's launcher, MPICH's ignores the status, so send what `MPI_Abort` would.
        # Once the rank has finalised MPI nobody waits for it, and nobody reads this.
        time.sleep(0.1)  # The launcher drops output that it has not forwarded by then.
        with contextlib.suppress(OSError):
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={code}\n".encode())
    os._exit(code)
