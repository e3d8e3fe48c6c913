"""Keeps Polars' functions wrapped while an engine of several ranks is open in this process."""

import os
import threading
from contextvars import ContextVar
from typing import Any

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.common import polars_compat
from polars_spmd.engine.base.affinity import is_called_by_polars
from polars_spmd.engine.base.engine import DistributedEngine
from polars_spmd.engine.duplicate_sinks import calls
from polars_spmd.engine.duplicate_sinks.claims import SinkClaims

_lock = threading.Lock()
_open: dict[Communicator, SinkClaims] = {}
# The owner and name of each wrapped function, its wrapper, and the function.
_wrapped: list[tuple[object, str, Any, Any]] = []
# Tells apart the ranks that are threads of one process.
_opened_here: ContextVar[tuple[Communicator, ...]] = ContextVar("polars_spmd_opened", default=())

os.register_at_fork(after_in_child=_open.clear)


def start(comm: Communicator) -> None:
    """Call it before a collective, so that all ranks answer by the time that one asks."""
    if comm.size == 1:
        return
    with _lock:
        _open[comm] = SinkClaims(comm)
        _opened_here.set((*filter(_open.__contains__, _opened_here.get()), comm))
        for owner, name, wrapper in () if _wrapped else calls.replacements(_callers_claims):
            _wrapped.append((owner, name, wrapper, getattr(owner, name)))
            setattr(owner, name, wrapper)


def stop(comm: Communicator) -> None:
    with _lock:
        for each in list(_open):
            # Also engines that were never closed, on ranks that have ended.
            if each is comm or endpoint_of(each).progress.join(0):
                del _open[each]
        _opened_here.set(tuple(filter(_open.__contains__, _opened_here.get())))
        while _wrapped and not _open:
            owner, name, wrapper, original = _wrapped.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)


def _callers_claims() -> SinkClaims | None:
    if (
        isinstance(polars_compat.get_engine_affinity_override(), DistributedEngine)
        or is_called_by_polars()
    ):
        return None
    engines = _open.copy()
    own = [comm for comm in _opened_here.get() if comm in engines]
    own = own or [comm for comm in engines if not _is_thread_rank(comm)]
    # Of several engines, ranks must choose the same: the oldest that works, of the most ranks.
    chosen = max(own, key=_preference, default=None)
    return None if chosen is None else engines[chosen]


def _is_thread_rank(comm: Communicator) -> bool:
    return endpoint_of(comm).progress.first_channel.link.name == "threads"


def _preference(comm: Communicator) -> tuple[bool, int]:
    return endpoint_of(comm).channel.broken is None, comm.size
