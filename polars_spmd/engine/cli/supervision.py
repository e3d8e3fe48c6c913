"""Waits for a launcher, and sees to it that a stopped job leaves no process on this host."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from polars_spmd.collectives.launcher_environment import ABORT_TAG
from polars_spmd.engine.cli.processes import Family

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Seconds that a job gets to end by itself. A launcher may wait for ever.
_GRACE = 10.0
# Seconds to wait for the end of the output, which an ssh to a lost host may hold open.
_LAST_WORDS = 2.0
_POLL = 0.02
_PR_SET_PDEATHSIG = 1


class Ended(NamedTuple):
    # `None` if the job was killed for taking too long.
    status: int | None
    stdout: str
    stderr: str


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the job's exit status, which is 128 plus the signal if one stopped it.

    With `ABORT_TAG` in the environment, it also ends a launcher that outlasts a rank's abort. Open
    MPI's waits for every host to confirm, even for one that is cut off.
    """
    tag = environment.get(ABORT_TAG)
    errors = subprocess.PIPE if tag else None
    with _recording_signals() as received:
        job = subprocess.Popen(command, env=environment, stderr=errors, preexec_fn=_end_with_parent)
        with _watching_errors(job, tag) as is_aborted:
            while job.poll() is None and not received and not is_aborted.is_set():
                time.sleep(_POLL)
            if job.returncode is None:
                _stop(job, received)
    if received:
        return 128 + received[0]
    if is_aborted.is_set() and job.returncode <= 0:
        return 1
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def run_captured(command: Sequence[str], environment: Mapping[str, str], timeout: float) -> Ended:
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
                Family(job.pid).kill()
                job.kill()
                job.wait()
        out.seek(0)
        err.seek(0)
        return Ended(status, *(stream.read().decode(errors="replace") for stream in (out, err)))


def _stop(job: subprocess.Popen[bytes], received: list[int]) -> None:
    family = Family(job.pid)
    family.members()
    for number in received[:1]:
        if number != signal.SIGINT:
            job.terminate()
        elif not _is_in_the_foreground():  # Or the launcher has had this Ctrl-C too.
            job.send_signal(signal.SIGINT)
    deadline = time.monotonic() + _GRACE
    while job.poll() is None and time.monotonic() < deadline and signal.SIGINT not in received[1:]:
        time.sleep(_POLL)
        family.members()
    # The launcher goes first: its helpers then end the ranks on other hosts.
    job.kill()
    job.wait()
    family.kill()


@contextlib.contextmanager
def _watching_errors(job: subprocess.Popen[bytes], tag: str | None) -> Iterator[threading.Event]:
    """Passes on the job's standard error, and sets the event once `tag` has started a message."""
    is_seen = threading.Event()

    def relay(source: IO[bytes], wanted: bytes) -> None:
        recent = b""
        with source:
            while chunk := os.read(source.fileno(), 1 << 16):
                recent = recent[-len(wanted) :] + chunk
                if wanted in recent:
                    is_seen.set()
                with contextlib.suppress(OSError):
                    sys.stderr.buffer.write(chunk)
                    sys.stderr.flush()

    if job.stderr is None:
        yield is_seen
        return
    thread = threading.Thread(target=relay, args=(job.stderr, f"{tag}: rank".encode()), daemon=True)
    thread.start()
    yield is_seen
    thread.join(_LAST_WORDS)


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[int]]:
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


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_with_parent() -> None:
    """Covers SIGKILL, which this process cannot pass on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
