"""Joins this process to the other ranks of `torchrun`, over TCP."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from polars_spmd.collectives.bootstrap.launched_job import EXITED, LaunchedJob
from polars_spmd.collectives.bootstrap.launchers import Launch
from polars_spmd.collectives.bootstrap.tcp_job import Listener
from polars_spmd.collectives.bootstrap.torchrun_rendezvous import meet
from polars_spmd.collectives.bootstrap.torchrun_store import own_address, remove_store, store_of
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.waiting import wait_interruptibly

_NAME = "torchrun"
_POLL = 0.1


def connect(launch: Launch, timeout: float | None, settings: ProtocolConfig) -> Endpoint:
    """Collective."""
    rank, size = launch.rank, launch.size
    if rank is None or size is None or rank >= size:
        raise SPMDError(
            f"this process was started by torchrun, but has RANK={rank} and WORLD_SIZE={size}; "
            "leave those as torchrun has set them"
        )
    listener = Listener(own_address(launch))
    try:
        with store_of(launch, timeout) as store:
            contacts, secret = meet(store, launch, listener.contact, timeout, settings)
        del store  # It writes to its file once more.
        # All have been seen, so one that stays silent now is lost, and not late.
        transport = listener.transport(rank, contacts, secret, _NAME, settings.lost_after)
    finally:
        listener.close()
    if rank == 0:
        remove_store(launch)
    _job.install(rank, size, settings)
    return _job.serve(transport, _NAME, settings)


class _TorchrunJob(LaunchedJob):
    """torchrun ends or restarts a node's ranks when one of them fails."""

    def _end_job(self, status: int) -> NoReturn:
        os._exit(status)

    def _stay(self, progress: ProgressThread, *, needs_outcome: bool) -> None:
        """Ranks that wait for this one in torch's collectives learn only from its exit."""
        if self._crash is None and not needs_outcome and _has_process_group():
            node = progress.node
            progress.join(self._settings.abort_grace)
            while any(each.streams for each in node.channels.copy().values()):
                progress.join(_POLL)
            progress.post(node.declare_lost, node.rank, EXITED)
        wait_interruptibly(progress.join)


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        return True
    # A destroyed group stays connected for as long as anything, such as a model, refers to it.
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if b"gloo" in name.read_bytes():
                return True
    return False


_job = _TorchrunJob()
