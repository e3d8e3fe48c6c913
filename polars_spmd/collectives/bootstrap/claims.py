"""Picks one rank of an MPI job to print a message that several have.

Rank 0's progress thread grants each message to the first rank that asks. It answers until all ranks
have exited, and a rank that gets no answer prints, so a message can be repeated but never lost.
"""

import os
import threading
from collections import defaultdict

import msgspec

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.requests import answer_questions, ask_others

_TOPIC = "claims"
# Seconds to wait for rank 0, which may hold the interpreter lock.
_PATIENCE = 2.0


class _PrintClaim(msgspec.Struct, array_like=True):
    key: str
    # A message that a rank has for the second time is due again.
    repeat: int = 1
    only_looks: bool = False
    # The asking rank and what it has raised, if the ranks that raised this are to be listed.
    raised: tuple[int, str] | None = None


_comms: list[Communicator] = []
_lock = threading.Lock()
# These two are used on rank 0.
_granted: dict[str, int] = {}
_raisers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)


def serve(comm: Communicator) -> None:
    """Called on every rank of a new connection, with its first communicator."""
    answer_questions(comm, _TOPIC, _answer)
    _comms[:] = [*_usable(), comm]


def claim(key: str, *, repeat: int = 1, raised: tuple[int, str] | None = None) -> bool | None:
    """Whether this rank is the first to ask for `key`; `None` if rank 0 cannot say."""
    return _ask(_PrintClaim(key, repeat, raised=raised))


def is_unclaimed(key: str) -> bool | None:
    return _ask(_PrintClaim(key, only_looks=True))


def take_shared_errors() -> list[tuple[str, list[int]]]:
    """On rank 0: each error that several ranks have raised by themselves, and those ranks."""
    with _lock:
        shared = [(what, ranks) for (_, what), ranks in _raisers.items() if len(ranks) > 1]
        _raisers.clear()
    return shared


def _answer(payload: bytes) -> bytes:
    question = msgspec.msgpack.decode(payload, type=_PrintClaim)
    with _lock:
        is_first = question.repeat > _granted.get(question.key, 0)
        if is_first and not question.only_looks:
            _granted[question.key] = question.repeat
        if question.raised is not None:
            rank, what = question.raised
            _raisers[question.key, what].append(rank)
    return bytes([is_first])


def _usable() -> list[Communicator]:
    return [comm for comm in _comms if endpoint_of(comm).channel.broken is None]


def _ask(question: _PrintClaim) -> bool | None:
    comm = max(_usable(), key=lambda each: each.size, default=None)
    if comm is None:
        return None
    payload = msgspec.msgpack.encode(question)
    if comm.rank == 0:
        return bool(_answer(payload)[0])
    reply = ask_others(comm, _TOPIC, payload, patience=_PATIENCE, only=0).get(0)
    return bool(reply.payload[0]) if reply and reply.payload else None


os.register_at_fork(after_in_child=_comms.clear)
