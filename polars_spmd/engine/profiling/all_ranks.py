"""Fetches all ranks' profiles to rank 0 when it asks, and corrects their clock offsets."""

import time
from functools import partial

import msgspec

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.requests import TimedReply, answer_questions, ask_others
from polars_spmd.common.text import listed
from polars_spmd.engine.host.call_site import warning_at_caller
from polars_spmd.engine.profiling.history import History
from polars_spmd.streaming.runtime.recorder import EPOCH
from polars_spmd.streaming.runtime.records import Profile

_TOPIC = "profiles"
# Seconds without any reply, after which the ranks that have not replied are left out.
_PATIENCE = 5.0


def serve_history(comm: Communicator, history: History) -> None:
    answer_questions(comm, _TOPIC, partial(_answer, history))


def _answer(history: History, question: bytes) -> bytes:
    now = EPOCH + time.monotonic()
    queries = msgspec.msgpack.decode(question, type=set[str])
    return msgspec.msgpack.encode((now, history.of(queries)))


def recent_profiles(comm: Communicator, history: History) -> list[Profile]:
    """By query and then by rank: on rank 0 those of all ranks, and elsewhere the rank's own.

    If every rank got them all, a call on all ranks would cost the square of their number.
    """
    own = {each.query: each for each in history.recent()}
    if comm.rank != 0 or not own:
        return list(own.values())
    asked = time.monotonic()
    replies = ask_others(comm, _TOPIC, msgspec.msgpack.encode(list(own)), patience=_PATIENCE)
    if silent := [rank for rank in range(1, comm.size) if rank not in replies]:
        warning_at_caller()(
            f"the profiles lack {listed(silent, show='rank {}'.format)}. Ranks answer only while "
            "the engine is open and has lost none, and not while a call holds their interpreter "
            "lock; ask inside the engine's `with` block",
            UserWarning,
        )
    by_query = {query: [profile] for query, profile in own.items()}
    for rank in sorted(replies):
        for profile in _on_own_clock(replies[rank], asked, own):
            by_query[profile.query].append(profile)
    return [profile for profiles in by_query.values() for profile in profiles]


def _on_own_clock(reply: TimedReply, asked: float, own: dict[str, Profile]) -> list[Profile]:
    if not reply.payload:  # That rank is still creating its engine.
        return []
    answered, profiles = msgspec.msgpack.decode(reply.payload, type=tuple[float, list[Profile]])
    least, most = answered - (EPOCH + reply.at), answered - (EPOCH + asked)
    lead = 0.0
    if not least <= 0 <= most:
        # A query's start message reaches a rank soon after rank 0 sends it, and never before.
        delays = [
            (each.began + each.admitted) - (ours.began + ours.admitted)
            for each in profiles
            if each.admitted is not None and (ours := own[each.query]).admitted is not None
        ]
        lead = max(least, min([most, *delays]))
    for each in profiles:
        each.began -= lead
        if (ours := own[each.query]).status != "running":
            # The outcome is one for all ranks, though the news may still be on its way there.
            each.status, each.error = ours.status, ours.error
    return profiles
