"""Joins this process to an MPI job.

Importing this module initialises MPI.
"""

import contextlib
import os
import time
from typing import NoReturn

from mpi4py import MPI

from polars_spmd.collectives.bootstrap import printing, rank_process
from polars_spmd.collectives.bootstrap.launched_job import LaunchedJob
from polars_spmd.collectives.bootstrap.mpi_leftovers import remove_leftovers, unlink_own_segments
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.transports.mpi import MPITransport
from polars_spmd.common.errors import SPMDError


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
    _job.install(MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size(), settings)
    transport = MPITransport(comm, timeout)
    if transport.size == MPI.COMM_WORLD.Get_size():
        unlink_own_segments()
    return _job.serve(transport, "mpi", settings)


class _MpiJob(LaunchedJob):
    def _after_install(self) -> None:
        # MPI deletes this attribute first when a program calls `MPI.Finalize` itself.
        keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(keyval, None)
        rank_process.drop_mpi_settings()
        # Two that look at once take each other for a file's users.
        if not rank_process.rank_on_this_host():
            remove_leftovers()

    def _end_job(self, status: int) -> NoReturn:
        # The launcher drops output that it has not forwarded when the abort arrives.
        time.sleep(0.1)
        if status == printing.INTERRUPTED:  # MPICH's own line, which only at times gets through.
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        MPI.COMM_WORLD.Abort(status)


_job = _MpiJob()
