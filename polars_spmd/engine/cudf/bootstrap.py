"""Brings up rapidsmpf's communicator over our ranks. Its wheel has none for MPI."""

from typing import Any

from rapidsmpf.communicator.single import new_communicator as single_communicator
from rapidsmpf.communicator.ucxx import barrier, get_root_ucxx_address, new_communicator
from rapidsmpf.progress_thread import ProgressThread
from rapidsmpf.statistics import Statistics
from ucxx._lib.libucxx import UCXAddress

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.common.errors import SPMDError


def connect(comm: Communicator, options: Any) -> Any:
    """Collective. Each rank has the same number in the result as in `comm`.

    UCXX numbers ranks as they arrive at the root. So each rank passes the root's address on to
    the next only once it has its own number. The root answers them from inside the barrier.
    """
    progress = ProgressThread(Statistics.from_options(options))
    if comm.size == 1:
        return single_communicator(options=options, progress_thread=progress)
    address = comm.recv(comm.rank - 1) if comm.rank else None
    root = None if address is None else UCXAddress.create_from_buffer(address)
    connected = new_communicator(comm.size, None, root, options, progress)
    if connected.rank != comm.rank:
        raise SPMDError(f"UCXX gave rank {comm.rank} the number {connected.rank}")
    if comm.rank + 1 < comm.size:
        comm.send(address or get_root_ucxx_address(connected), comm.rank + 1)
    barrier(connected)
    return connected
