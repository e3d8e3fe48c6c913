"""Picks one rank of an MPI job to print a message that several have.

Rank 0's progress thread grants each message to the first rank that asks. It answers until all ranks
have exited, and a rank that gets no answer prints, so a message can be repeated but never lost.
"""

import os
import threading
from collections import defaultdict

import msgspec

from polars_spmd.collectives.progress.thread import ProgressThread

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


_progress_threads: list[ProgressThread] = []
_lock = threading.Lock()
# These two are used on rank 0.
_granted: dict[str, int] = {}
_raisers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)


def serve(progress: ProgressThread) -> None:
    """Called on every rank of a new connection."""
    progress.first_channel.requests.answers[_TOPIC] = _answer
    _progress_threads[:] = [each for each in (*_progress_threads, progress) if not each.join(0)]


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


def _ask(question: _PrintClaim) -> bool | None:
    usable = (each for each in _progress_threads if each.first_channel.broken is None)
    progress = max(usable, key=lambda each: each.node.size, default=None)
    if progress is None:
        return None
    payload, requests = msgspec.msgpack.encode(question), progress.first_channel.requests
    if progress.node.rank == 0:
        return bool(_answer(payload)[0])
    replies, has_reply = list[bytes](), threading.Event()

    def on_reply(_rank: int, reply: bytes) -> None:
        replies.append(reply)
        has_reply.set()

    progress.post(requests.ask, _TOPIC, payload, on_reply, [0])
    has_reply.wait(_PATIENCE)
    progress.post(requests.withdraw, on_reply)
    return bool(replies[0][0]) if replies and replies[0] else None


os.register_at_fork(after_in_child=_progress_threads.clear)
