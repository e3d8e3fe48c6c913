"""Agrees on a communicator's surviving ranks. No rank leads, so any may die meanwhile.

Each rank tells the others whom it counts as out, and again whenever that set grows. Once all that
it counts as in have last named the same set as it has, it decides on them. It then names no further
set, so a rank that still counts it as in cannot decide otherwise, and takes over its decision.

A rank that has decided attaches the new channel and says so. It is done when all the channel's
ranks have, or are lost. A rank that is counted out wrongly is told so in place of a decision.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, failure_of
from polars_spmd.collectives.protocol.link import Link, NodeServices
from polars_spmd.collectives.protocol.membership import GroupMembership
from polars_spmd.collectives.protocol.messages import ShrinkDecision, ShrinkView
from polars_spmd.common.errors import CollectiveTimeoutError, RankLostError

# Gets the one outcome of a call of `shrink`. It must neither block nor raise.
OnShrunk = Callable[[Channel | Failure], None]


@dataclass(slots=True)
class _ShrinkCall:
    parent: Channel
    on_shrunk: OnShrunk
    since: float
    timeout: float | None

    @property
    def old(self) -> Link:
        return self.parent.link


@dataclass(slots=True)
class _Agreement:
    """It may hear from other ranks before this one has called."""

    parent: str
    attempt: int
    call: _ShrinkCall | None = None
    views: dict[int, list[int]] = field(default_factory=dict)
    decisions: dict[int, ShrinkDecision] = field(default_factory=dict)
    channel: Channel | None = None


class Shrinks:
    """Runs a rank's calls of `shrink`. Ranks match them by communicator and by counting."""

    def __init__(
        self, node: NodeServices, membership: GroupMembership, attach: Callable[[Channel], None]
    ) -> None:
        self._node = node
        self._membership = membership
        self._attach = attach
        self._attempts: Counter[str] = Counter()
        self._agreements: dict[tuple[str, int], _Agreement] = {}

    def __len__(self) -> int:
        return len(self._agreements)

    def begin(self, parent: Channel, on_shrunk: OnShrunk, timeout: float | None) -> None:
        name = parent.link.name
        agreement = self._agreement(name, self._attempts[name])
        self._attempts[name] += 1
        agreement.call = _ShrinkCall(parent, on_shrunk, self._node.clock(), timeout)
        self._advance(agreement)

    def receive(self, source: int, message: ShrinkView | ShrinkDecision) -> None:
        key = message.parent, message.attempt
        if key not in self._agreements and message.attempt < self._attempts[message.parent]:
            return
        agreement = self._agreement(*key)
        if isinstance(message, ShrinkView):
            agreement.views[source] = message.out
        else:
            agreement.decisions[source] = message
        self._advance(agreement)

    def review(self) -> None:
        """The membership has changed."""
        for agreement in list(self._agreements.values()):
            self._advance(agreement)

    def give_up(self, failure: Failure, on_shrunk: OnShrunk | None = None) -> None:
        """Fail the call of `on_shrunk`, or all calls, everywhere. One that has decided goes on."""
        for agreement in list(self._agreements.values()):
            call = agreement.call
            if call and agreement.channel is None and on_shrunk in (None, call.on_shrunk):
                self._fail(agreement, call, failure)

    def dissolve(self, failure: Failure) -> None:
        """End all calls here, without telling anybody."""
        for agreement in list(self._agreements.values()):
            if agreement.call is not None:
                self._end(agreement, agreement.call, failure)

    def tick(self, now: float) -> None:
        for agreement in list(self._agreements.values()):
            call = agreement.call
            if call is None or call.timeout is None or now - call.since < call.timeout:
                continue
            missing = [each for each in self._in(call.old) if each not in agreement.views]
            if missing and agreement.channel is None:
                text = (
                    f"timed out after {call.timeout:g} s waiting for {_names(call.old, missing)} "
                    f"in shrink of {call.old.name}"
                )
                self._fail(agreement, call, failure_of(CollectiveTimeoutError, text))

    def _agreement(self, parent: str, attempt: int) -> _Agreement:
        return self._agreements.setdefault((parent, attempt), _Agreement(parent, attempt))

    def _in(self, old: Link) -> list[int]:
        return [member for member in old.members if self._membership.why_out(member) is None]

    def _advance(self, agreement: _Agreement) -> None:
        call = agreement.call
        if call is None:
            return
        if reason := self._membership.lost.get(self._node.rank):
            text = f"rank {call.old.rank} {reason}, so the others go on without it"
            self._fail(agreement, call, failure_of(RankLostError, text))
            return
        if agreement.channel is None:
            self._decide(agreement, call)
        if agreement.channel is not None:
            self._confirm(agreement, call, agreement.channel)

    def _decide(self, agreement: _Agreement, call: _ShrinkCall) -> None:
        members = self._in(call.old)
        out = sorted(set(call.old.members).difference(members))
        decisions = (each for rank, each in agreement.decisions.items() if rank in members)
        if decision := next(decisions, None):
            if decision.failure is not None:
                self._fail(agreement, call, decision.failure)
            else:
                self._adopt(agreement, call, decision.members)
            return
        if agreement.views.get(self._node.rank) != out:
            agreement.views[self._node.rank] = out
            self._tell(members, ShrinkView(agreement.parent, agreement.attempt, out))
            if out:
                # An exit breaks no channel, so a survivor may still be waiting there for this rank.
                text = f"{_names(call.old, out[:1])} {self._membership.why_out(out[0])}"
                text += f", and rank {call.old.rank} has gone on to shrink the communicator"
                call.parent.depart(failure_of(RankLostError, text))
        if all(agreement.views.get(member) == out for member in members):
            if failure := self._lack_of_majority(call.old, members):
                self._fail(agreement, call, failure)
            else:
                self._adopt(agreement, call, members)

    def _lack_of_majority(self, old: Link, members: list[int]) -> Failure | None:
        """Ranks that cannot hear each other may each take the others for lost."""
        rivals = [member for member in old.members if member in self._membership.suspected]
        place = old.ranks_by_member
        if not rivals or (len(members), -place[members[0]]) > (len(rivals), -place[rivals[0]]):
            return None
        text = (
            f"{_names(old, members)} cannot go on alone: {_names(old, rivals)} stopped answering, "
            "but may be running and would then have the majority"
        )
        return failure_of(RankLostError, text)

    def _adopt(self, agreement: _Agreement, call: _ShrinkCall, members: list[int]) -> None:
        name = f"{agreement.parent}/shrink#{agreement.attempt}"
        agreement.channel = Channel(self._node, name, members)
        self._attach(agreement.channel)
        decision = ShrinkDecision(agreement.parent, agreement.attempt, members)
        agreement.decisions[self._node.rank] = decision
        self._tell(members, decision)

    def _confirm(self, agreement: _Agreement, call: _ShrinkCall, channel: Channel) -> None:
        members = channel.link.members
        decisions = [agreement.decisions.get(member) for member in members]
        if failure := next((each.failure for each in decisions if each and each.failure), None):
            self._fail(agreement, call, failure)
        elif all(each in agreement.decisions or self._membership.is_gone(each) for each in members):
            self._end(agreement, call, channel)

    def _fail(self, agreement: _Agreement, call: _ShrinkCall, failure: Failure) -> None:
        if agreement.channel is None:
            decision = ShrinkDecision(agreement.parent, agreement.attempt, [], failure)
            self._tell(call.old.members, decision)
        else:
            agreement.channel.tree.close(agreement.channel.tree.root)
            agreement.channel.abandon(failure)
        self._end(agreement, call, failure)

    def _end(self, agreement: _Agreement, call: _ShrinkCall, outcome: Channel | Failure) -> None:
        del self._agreements[agreement.parent, agreement.attempt]
        call.on_shrunk(outcome)

    def _tell(self, members: Sequence[int], message: ShrinkView | ShrinkDecision) -> None:
        for member in members:
            if member != self._node.rank:
                self._node.send(member, "", message)


def _names(old: Link, members: Sequence[int]) -> str:
    return ", ".join(f"rank {old.ranks_by_member[member]}" for member in members)
