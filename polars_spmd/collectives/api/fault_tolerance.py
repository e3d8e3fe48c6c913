"""Implements `Communicator.health` and `shrink`, for the thread that calls them."""

import threading
import time
from dataclasses import dataclass
from typing import Literal

from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, capture, rebuild
from polars_spmd.collectives.protocol.node import Node
from polars_spmd.common.errors import ScopeError, SPMDError
from polars_spmd.common.waiting import wait_interruptibly

# Taken once, so that one moment always gets the same time of day.
_EPOCH = time.time() - time.monotonic()


@dataclass(frozen=True, slots=True)
class PeerHealth:
    """What one rank knows about another.

    Attributes:
        rank: Its rank in the communicator that was asked.
        state: `"silent"` if it has left a question unanswered for a second, which a rank that is
            only busy may do. `"lost"` is final, and includes a rank whose program has ended.
        last_heard: When something last came from it, as `time.time()` counts.
        reason: Why it is not `"alive"`.
    """

    rank: int
    state: Literal["alive", "silent", "lost"]
    last_heard: float
    reason: str | None = None


def health_of(endpoint: Endpoint) -> list[PeerHealth]:
    node, members = endpoint.progress.node, endpoint.channel.link.members
    records = [_record(node, rank, member) for rank, member in enumerate(members)]
    endpoint.progress.post(node.heartbeats.ping, members)
    return records


def _record(node: Node, rank: int, member: int) -> PeerHealth:
    # Single look-ups, which are safe beside the progress thread.
    now = node.clock()
    heard = _EPOCH + (now if member == node.rank else node.heartbeats.last_heard(member))
    if (reason := node.membership.why_out(member)) is not None:
        return PeerHealth(rank, "lost", heard, reason)
    if node.is_shut_down and member != node.rank:
        return PeerHealth(rank, "lost", heard, "is no longer connected to this rank")
    waited = now - node.heartbeats.pinged.get(member, now)
    if waited >= node.settings.report_grace:
        return PeerHealth(rank, "silent", heard, f"has not answered for {waited:.1f} s")
    return PeerHealth(rank, "alive", heard)


def shrink(endpoint: Endpoint, timeout: float | None) -> Endpoint:
    progress, node = endpoint.progress, endpoint.progress.node
    if not node.survives_loss:
        raise SPMDError(
            "shrink needs ranks on TCP or threads: an MPI job cannot go on once it has lost a "
            "rank. Start the job again, or run it on Ray"
        )
    if endpoint.tree.root.is_closed:
        raise ScopeError("the communicator is closed; shrink it first, and close it afterwards")
    call = _BlockingShrink()
    try:
        progress.post(node.shrink, endpoint.channel, call.on_shrunk, timeout)
        wait_interruptibly(call.is_answered.wait)
    except BaseException as interruption:
        progress.post(call.withdraw, node, capture(interruption, endpoint.rank))
        raise
    if isinstance(call.outcome, Failure):
        raise rebuild(call.outcome)
    assert call.outcome is not None
    return Endpoint(progress, call.outcome)


class _BlockingShrink:
    def __init__(self) -> None:
        self.is_answered = threading.Event()
        self.outcome: Channel | Failure | None = None
        self._interruption: Failure | None = None

    def on_shrunk(self, outcome: Channel | Failure) -> None:
        self.outcome = outcome
        self.is_answered.set()
        self._abandon_if_unwanted()

    def withdraw(self, node: Node, failure: Failure) -> None:
        self._interruption = failure
        node.shrinks.give_up(failure, self.on_shrunk)
        self._abandon_if_unwanted()

    def _abandon_if_unwanted(self) -> None:
        if self._interruption is not None and isinstance(channel := self.outcome, Channel):
            channel.tree.close(channel.tree.root)
            channel.abandon(self._interruption)
