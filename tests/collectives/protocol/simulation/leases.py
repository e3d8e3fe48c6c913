"""Carries out the real steps of leases, and checks the ranges that they give."""

from collections.abc import Callable
from dataclasses import dataclass, field

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, failure_of
from polars_spmd.collectives.protocol.ids import show
from polars_spmd.collectives.protocol.lease import (
    AwaitTurn,
    LeasePool,
    LeaseSteps,
    Rendezvous,
    UseIds,
)
from polars_spmd.collectives.protocol.messages import Enter
from polars_spmd.collectives.protocol.scope_tree import Scope
from polars_spmd.common.errors import SPMDError
from tests.collectives.protocol.simulation.actors import Collector
from tests.collectives.protocol.simulation.ledger import Ledger
from tests.collectives.protocol.simulation.network import Network, Signal, Task, require
from tests.collectives.protocol.simulation.program import Fault, Lease

LeaseScheme = tuple[type[LeasePool], Callable[[LeasePool, str, int], LeaseSteps]]

_TIMEOUT = 0.3


@dataclass
class _Grant:
    uid: int
    ids: range
    channel: str
    members: set[int]
    # The ranks whose block has ended without an error.
    confirmed: set[int] = field(default_factory=set)
    has_failed: bool = False

    def __str__(self) -> str:
        return f"the {'failed' if self.has_failed else 'live'} lease {self.uid}"


class LeaseBook:
    """Every range that any rank has used, seen from outside the ranks."""

    def __init__(self, id_count: int, trace: Callable[[str], None] | None) -> None:
        self.id_count = id_count
        self.note = trace or (lambda event: None)
        self.grants: dict[int, _Grant] = {}
        self.pools: list[LeasePool] = []

    def use(self, lease: Lease, channel: Channel, ids: range) -> _Grant:
        uid, link = lease.uid, channel.link
        require(len(ids) == lease.count and ids.start >= 0, f"lease {uid} got {ids}")
        require(ids.stop <= self.id_count, f"lease {uid} got {ids}, past the last ID")
        if uid not in self.grants:
            grant = _Grant(uid, ids, link.name, set(link.members))
            for other in self.grants.values():
                if other.members & grant.members:
                    self._compare(grant, other)
            self.grants[uid] = grant
        require(ids == self.grants[uid].ids, f"the ranks of lease {uid} got different ranges")
        return self.grants[uid]

    def check_set_aside(self) -> None:
        """Until all ranks have confirmed its end, none of them may think a range free."""
        for grant in self.grants.values():
            if grant.confirmed != grant.members:
                for rank in grant.members:
                    is_taken = (grant.ids.start, grant.ids.stop) in self.pools[rank].state()[1]
                    require(is_taken, f"rank {rank} thinks the IDs of {grant} free")

    def _compare(self, new: _Grant, old: _Grant) -> None:
        is_returned = old.confirmed == old.members
        if set(new.ids) & set(old.ids):
            require(is_returned, f"{new} overlaps {old}")
            self.note(f" LeaseWrapped({new.uid}, {new.ids})")
        elif not is_returned and old.channel != new.channel:
            self.note(f" LeaseBesideAnotherCommunicators({new.uid}, {old.uid})")


class Tenant:
    """One rank's leases, on all its communicators. It does what `lease_op_ids` does."""

    def __init__(
        self, network: Network, ledger: Ledger, book: LeaseBook, scheme: LeaseScheme
    ) -> None:
        self._network = network
        self._ledger = ledger
        self._book = book
        new_pool, self._new_steps = scheme
        self._pool = new_pool(book.id_count)
        book.pools.append(self._pool)
        # The most IDs that unfinished and failed leases can have taken here.
        self._unreturned = 0

    def lease(self, channel: Channel, scope: Scope, lease: Lease, is_exposed: bool) -> Task:
        link = channel.link
        fault = lease.fault if link.rank in lease.culprits else Fault.NONE
        count = lease.count + (fault is Fault.OTHER_KIND)
        steps = self._new_steps(self._pool, link.name + show(scope.path), count)
        must_fail: bool | None = lease.fault not in (Fault.NONE, Fault.LATE)
        if not must_fail and (is_exposed or lease.fault is Fault.LATE):
            must_fail = None

        yield 3 * _TIMEOUT if fault is Fault.LATE else self._network.pause()
        self._unreturned += count
        try:
            failure = yield from self._follow(channel, scope, lease, fault, steps)
        except SPMDError as shortage:
            self._book.note(f" LeaseRanOut({lease.uid})")
            failure, must_fail = failure_of(SPMDError, str(shortage)), True
        steps.close()
        if failure is None:
            self._unreturned -= count
        else:
            last = yield from self._rendezvous(
                channel, scope, lease, Rendezvous("operation"), failure
            )
            failure = last.outcome
            if grant := self._book.grants.get(lease.uid):
                self._book.note(f" LeaseFailed({lease.uid})")
                grant.has_failed = True
        self._book.check_set_aside()
        channel.leave_scope(scope, failure)
        self._ledger.ended(lease.uid, link.name, scope.path, failure, must_fail)
        return failure

    def check_pool(self) -> None:
        taken = sum(stop - start for start, stop in self._pool.state()[1])
        require(taken <= self._unreturned, "a lease that ended well kept its range")

    def _follow(
        self, channel: Channel, scope: Scope, lease: Lease, fault: Fault, steps: LeaseSteps
    ) -> Task:
        """Returns the failure that ends the steps early, or `None`."""
        own_failure: Failure = failure_of(
            SPMDError, f"rank {channel.link.rank} failed in {lease.uid}"
        )
        steps_to_fault = {Fault.BEFORE_ENTERING: 0, Fault.INTERRUPTED: 1 + lease.uid % 4}.get(fault)
        answer, steps_done = None, 0
        while True:
            try:
                step = steps.send(answer)
            except StopIteration:
                return None
            if steps_done == steps_to_fault:
                return own_failure
            steps_done += 1
            match step:
                case Rendezvous():
                    meeting = yield from self._rendezvous(channel, scope, lease, step)
                    if meeting.outcome is not None:
                        return meeting.outcome
                    answer = meeting.payload
                case AwaitTurn():
                    turn = Signal()
                    step.subscribe(turn.set)
                    yield turn
                case UseIds():
                    grant = self._book.use(lease, channel, step.ids)
                    yield lease.seconds * self._network.rng.random()
                    self._book.check_set_aside()
                    if fault is Fault.WHILE_RUNNING:
                        return own_failure
                    grant.confirmed.add(channel.link.node.rank)

    def _rendezvous(
        self,
        channel: Channel,
        scope: Scope,
        lease: Lease,
        rendezvous: Rendezvous,
        failure: Failure | None = None,
    ) -> Task:
        key = channel.tree.take(scope)
        caller = Collector(self._network, channel, key, lease.uid)
        timeout = _TIMEOUT if lease.fault is Fault.LATE else None
        channel.enter(
            Enter(
                key, rendezvous.kind, payload=rendezvous.payload, timeout=timeout, failure=failure
            ),
            caller,
        )
        yield caller.ended
        return caller
