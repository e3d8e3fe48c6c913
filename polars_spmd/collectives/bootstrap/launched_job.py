"""Leaves a launcher's job at exit, and ends the job after a crash or the loss of a rank."""

import contextlib
import faulthandler
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.requests import answer_questions, ask_others
from polars_spmd.collectives.bootstrap import printing, rank_process
from polars_spmd.collectives.bootstrap.uncaught import call_when_uncaught, flush_output
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.failure import Failure, capture
from polars_spmd.collectives.protocol.node import Node
from polars_spmd.collectives.transports.base import Transport
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.waiting import wait_interruptibly

# The reason of a rank that has closed its connections after its program's end. That is no failure.
EXITED = "has exited"

_ABORT_PATIENCE = 10.0
_CRASH_TOPIC = "crash"
# Seconds that rank 0 gets to take note of a crash.
_CRASH_PATIENCE = 1.0

_other_rank_has_crashed = threading.Event()
_reasons_to_outlast: list[Callable[[], bool]] = []


def outlast_others_if(is_needed: Callable[[], bool]) -> None:
    """At exit, `is_needed` says whether this rank will ask `has_other_rank_crashed`."""
    _reasons_to_outlast.append(is_needed)


def has_other_rank_crashed() -> bool:
    """On rank 0, once the others have ended: whether one's program has failed."""
    return _other_rank_has_crashed.is_set()


class LaunchedJob(ABC):
    """Makes sure that the job ends. A launcher alone leaves the others waiting for a rank."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._endpoints: list[Endpoint] = []
        self._rank, self._size = 0, 1
        self._settings = ProtocolConfig()
        self.pid: int | None = None
        self._crash: BaseException | None = None
        self._aborter: threading.Thread | None = None
        self._has_left = False

    @abstractmethod
    def _end_job(self, status: int) -> NoReturn:
        """Have the launcher end all ranks."""

    def _after_install(self) -> None:  # noqa: B027
        """Called once, when the process has become a rank."""

    def _stay(self, progress: ProgressThread, *, needs_outcome: bool) -> None:
        """At exit: keep answering the other ranks until they have all ended too."""
        wait_interruptibly(progress.join)

    def install(self, rank: int, size: int, settings: ProtocolConfig) -> None:
        with self._lock:
            if self.pid is not None:
                return
            self.pid = os.getpid()
        self._rank, self._size, self._settings = rank, size, settings
        call_when_uncaught(self._on_crash)
        after_exit_handlers(self._leave)
        os.register_at_fork(after_in_child=self._cut_off_the_fork)
        rank_process.claim(has_joined=True)
        self._after_install()

    def serve(self, transport: Transport, name: str, settings: ProtocolConfig) -> Endpoint:
        """Start a progress thread, which lasts until all its ranks have ended."""
        progress = ProgressThread(transport, settings, name, on_tick=self._end_if_a_rank_is_lost)
        endpoint = Endpoint(progress)
        with self._lock:
            running = [each for each in self._endpoints if not each.progress.join(0)]
            self._endpoints = [*running, endpoint]
        comm = Communicator(endpoint, None)
        printing.serve_claims(comm)
        answer_questions(comm, _CRASH_TOPIC, _note_crash)
        return endpoint

    def _cut_off_the_fork(self) -> None:
        """No thread serves its copies of the communicators, so a call on one would never return."""
        self._lock = threading.Lock()
        endpoints, self._endpoints = self._endpoints, []
        for progress in (each.progress for each in endpoints):
            progress.node.is_shut_down = progress.is_inline = True
            progress.queue(progress.node.shut_down)

    def _end_if_a_rank_is_lost(self, node: Node) -> None:
        """MPI can then never finalise, and torchrun may not know. The program gets a moment."""
        if cause := _loss_in(node):
            self._abort_after_grace(cause)

    def _on_crash(self, error: BaseException) -> None:
        if self._has_left or self._size == 1 or self._crash is not None:
            return
        self._crash = error
        try:
            # Before it departs, since rank 0 stops listening once all have.
            for endpoint in (each for each in self._endpoints if each.progress.node.rank):
                comm = Communicator(endpoint, None)
                ask_others(comm, _CRASH_TOPIC, b"", patience=_CRASH_PATIENCE, only=0)
        finally:
            # Not left to `atexit`, which waits for the program's other threads first.
            self._depart()
            self._abort_after_grace(printing.headline(error))

    def _depart(self) -> None:
        for progress in (each.progress for each in self._endpoints):
            failure: Failure | None = None
            if self._crash is not None and not isinstance(self._crash, SystemExit):
                failure = capture(self._crash, progress.node.rank)
            progress.post(progress.node.depart, failure)

    def _leave(self) -> None:
        if os.getpid() != self.pid or self._has_left:
            return
        self._has_left = True
        flush_output()
        self._depart()
        needs_outcome = any(is_needed() for is_needed in _reasons_to_outlast)
        try:
            for endpoint in self._endpoints:
                self._stay(endpoint.progress, needs_outcome=needs_outcome)
        except KeyboardInterrupt:
            self._abort("interrupted while waiting for the other ranks to end")
        nodes = [each.progress.node for each in self._endpoints]
        for cause in filter(None, map(_loss_in, nodes)):
            self._abort(cause)
        printing.list_shared_errors()
        # Ranks that never joined through this package, or only for an engine's lifetime, may be
        # waiting for this one inside MPI.
        have_all_ended = any(each.size == self._size and not each.is_temporary for each in nodes)
        if self._aborter is not None and nodes and not have_all_ended:
            self._aborter.join()
        elif self._crash is not None and not have_all_ended:
            self._abort(printing.headline(self._crash))
        self._endpoints = []

    def _abort_after_grace(self, cause: str) -> None:
        def abort_unless_left() -> None:
            time.sleep(self._settings.abort_grace)
            if self._endpoints:
                self._abort(cause)

        with self._lock:
            if self._aborter is None:
                aborter = threading.Thread(target=abort_unless_left, name="spmd-abort", daemon=True)
                aborter.start()
                self._aborter = aborter

    def _abort(self, cause: str) -> NoReturn:
        flush_output()
        status = 1
        with contextlib.suppress(OSError):
            # On a host that is cut off, MPI's abort waits for a launcher that it cannot reach.
            faulthandler.dump_traceback_later(_ABORT_PATIENCE, file=2, exit=True)
            status = printing.announce_abort(self._rank, cause)
        self._end_job(status)


def _note_crash(_question: bytes) -> bytes:
    _other_rank_has_crashed.set()
    return b""


def _loss_in(node: Node) -> str | None:
    lost = ((rank, reason) for rank, reason in node.lost.items() if reason != EXITED)
    return next((f"RankLostError: rank {rank} {reason}" for rank, reason in lost), None)
