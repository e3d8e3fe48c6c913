"""Joins this process to an MPI job, leaves it at exit, and ends the job after a crash.

Importing this module initialises MPI.
"""

import contextlib
import faulthandler
import os
import threading
import time
from typing import NoReturn

from mpi4py import MPI

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap import printing, rank_process
from polars_spmd.collectives.bootstrap.mpi_leftovers import remove_leftovers, unlink_own_segments
from polars_spmd.collectives.bootstrap.uncaught import call_when_uncaught, flush_output
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.failure import Failure, capture
from polars_spmd.collectives.protocol.node import Node
from polars_spmd.collectives.transports.mpi import MPITransport
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.waiting import wait_interruptibly

_ABORT_PATIENCE = 10.0


def launched_world() -> MPI.Intracomm:
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise SPMDError("MPI is not running: it was finalised, or mpi4py.rc.initialize is off")
    launch, joined = rank_process.own_launch(), MPI.COMM_WORLD.Get_size()
    if launch is not None and (launch.size not in (None, joined) or launch.least_size > joined):
        library = " ".join(MPI.Get_library_version().splitlines()[0].split())
        raise SPMDError(
            f"the launcher started {launch.size or f'at least {launch.least_size}'} ranks, but MPI "
            f"sees {joined}. The launcher is {launch.launcher.name}, and mpi4py uses {library!r}: "
            "start the job with `polars-spmd run` or that library's own mpirun. srun needs "
            "--mpi=pmi2 for MPICH, or --mpi=pmix for Open MPI, and Flux needs -o pmi=simple or "
            f"-o pmi=pmix. {rank_process.WAY_TO_BE_ALONE}"
        )
    return MPI.COMM_WORLD


def has_connected() -> bool:
    return _job.pid is not None


def connect(comm: MPI.Intracomm, timeout: float | None, settings: ProtocolConfig) -> Endpoint:
    """Collective over `comm`."""
    _job.install(settings)
    transport = MPITransport(comm, timeout)
    if transport.size == MPI.COMM_WORLD.Get_size():
        unlink_own_segments()
    progress = ProgressThread(transport, settings, "mpi", on_tick=_job.end_if_a_rank_is_lost)
    _job.add(progress)
    endpoint = Endpoint(progress)
    printing.serve_claims(Communicator(endpoint, timeout))
    return endpoint


class MpiJob:
    """Makes sure that the job ends. MPI alone leaves the others waiting for a rank that quits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._progress_threads: list[ProgressThread] = []
        self._grace = 0.0
        self.pid: int | None = None
        self._crash: BaseException | None = None
        self._aborter: threading.Thread | None = None
        self._has_left = False

    def install(self, settings: ProtocolConfig) -> None:
        with self._lock:
            if self.pid is not None:
                return
            self.pid = os.getpid()
        self._grace = settings.abort_grace
        call_when_uncaught(self._on_crash)
        after_exit_handlers(self._leave)
        os.register_at_fork(after_in_child=self._cut_off_the_fork)
        rank_process.claim(has_joined=True)
        # MPI deletes this attribute first when a program calls `MPI.Finalize` itself.
        keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(keyval, None)
        rank_process.drop_mpi_settings()
        # Two that look at once take each other for a file's users.
        if not rank_process.rank_on_this_host():
            remove_leftovers()

    def _cut_off_the_fork(self) -> None:
        """No thread serves its copies of the communicators, so a call on one would never return."""
        self._lock = threading.Lock()
        progress_threads, self._progress_threads = self._progress_threads, []
        for progress in progress_threads:
            progress.node.is_shut_down = progress.is_inline = True
            progress.queue(progress.node.shut_down)

    def add(self, progress: ProgressThread) -> None:
        with self._lock:
            self._progress_threads = [
                each for each in self._progress_threads if not each.join(0)
            ] + [progress]

    def end_if_a_rank_is_lost(self, node: Node) -> None:
        """MPI can then never finalise. The program gets a moment to react."""
        for rank, reason in node.lost.items():
            self._abort_after_grace(f"RankLostError: rank {rank} {reason}")

    def _on_crash(self, error: BaseException) -> None:
        if self._has_left or MPI.COMM_WORLD.Get_size() == 1:
            return
        self._crash = error
        # Not left to `atexit`, which waits for the program's other threads first.
        self._depart()
        self._abort_after_grace(printing.headline(error))

    def _depart(self) -> None:
        for progress in self._progress_threads:
            failure: Failure | None = None
            if self._crash is not None and not isinstance(self._crash, SystemExit):
                failure = capture(self._crash, progress.node.rank)
            progress.post(progress.node.depart, failure)

    def _leave(self) -> None:
        """Keep answering the other ranks until they have all ended too."""
        if os.getpid() != self.pid or self._has_left:
            return
        self._has_left = True
        flush_output()
        self._depart()
        try:
            for progress in self._progress_threads:
                wait_interruptibly(progress.join)
        except KeyboardInterrupt:
            _abort("interrupted while waiting for the other ranks to end")
        for progress in self._progress_threads:
            for rank, reason in progress.node.lost.items():
                _abort(f"RankLostError: rank {rank} {reason}")
        printing.list_shared_errors()
        # Ranks that never joined through this package, or only for an engine's lifetime, may be
        # waiting for this one inside MPI.
        have_all_ended = any(
            each.node.size == MPI.COMM_WORLD.Get_size() and not each.node.is_temporary
            for each in self._progress_threads
        )
        if self._aborter is not None and self._progress_threads and not have_all_ended:
            self._aborter.join()
        elif self._crash is not None and not have_all_ended:
            _abort(printing.headline(self._crash))
        self._progress_threads = []

    def _abort_after_grace(self, cause: str) -> None:
        def abort_unless_left() -> None:
            time.sleep(self._grace)
            if self._progress_threads:
                _abort(cause)

        with self._lock:
            if self._aborter is None:
                aborter = threading.Thread(target=abort_unless_left, name="spmd-abort", daemon=True)
                aborter.start()
                self._aborter = aborter


def _abort(cause: str) -> NoReturn:
    flush_output()
    status = 1
    with contextlib.suppress(OSError):
        # On a host that is cut off, `Abort` waits for a launcher that it cannot reach.
        faulthandler.dump_traceback_later(_ABORT_PATIENCE, file=2, exit=True)
        status = printing.announce_abort(MPI.COMM_WORLD.Get_rank(), cause)
    # The launcher drops output that it has not forwarded when the abort arrives.
    time.sleep(0.1)
    if status == printing.INTERRUPTED:  # MPICH's own line, which only at times gets through.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    MPI.COMM_WORLD.Abort(status)


_job = MpiJob()
