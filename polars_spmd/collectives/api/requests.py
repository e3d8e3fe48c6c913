"""Sends a request to other ranks' progress threads, and blocks until they have replied."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.progress.thread import TICK


class TimedReply(NamedTuple):
    """A reply's bytes, and when they arrived."""

    payload: bytes
    # By `time.monotonic`.
    at: float


def answer_questions(comm: Communicator, topic: str, answer: Callable[[bytes], bytes]) -> None:
    """`answer` runs on the progress thread, so it must be quick and must not raise."""
    endpoint_of(comm).channel.requests.answers[topic] = answer


def ask_others(
    comm: Communicator, topic: str, question: bytes, *, patience: float, only: int | None = None
) -> dict[int, TimedReply]:
    """The replies by rank: of all others or `only` one, unless none comes for `patience` s.

    A communicator that is closed or has lost a rank gets no more replies.
    """
    endpoint = endpoint_of(comm)
    channel = endpoint.channel
    ranks = [rank for rank in range(comm.size) if rank != comm.rank and only in (None, rank)]
    replies: dict[int, TimedReply] = {}
    is_complete = threading.Event()
    last_news = time.monotonic()

    def on_reply(rank: int, payload: bytes) -> None:
        nonlocal last_news
        last_news = time.monotonic()
        replies[rank] = TimedReply(payload, last_news)
        if len(replies) == len(ranks):
            is_complete.set()

    if not ranks or channel.broken is not None:
        return {}
    try:
        endpoint.progress.post(channel.requests.ask, topic, question, on_reply, ranks)
        while not is_complete.wait(TICK):
            if channel.broken is not None or time.monotonic() - last_news > patience:
                break
    finally:
        endpoint.progress.post(channel.requests.withdraw, on_reply)
    return replies.copy()
