"""One rank's run through a program, making the calls that the threaded shell makes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, failure_of
from polars_spmd.collectives.protocol.ids import IN_ORDER, IdPath
from polars_spmd.collectives.protocol.messages import Enter, Weight
from polars_spmd.collectives.protocol.scope_tree import Scope, ScopeTree
from polars_spmd.common.errors import ScopeError, SPMDError
from polars_spmd.engine.agreement.credentials import CredentialsSeen
from tests.collectives.protocol.simulation.actors import Caller, Inbox, parcels
from tests.collectives.protocol.simulation.leases import Tenant
from tests.collectives.protocol.simulation.ledger import Ledger
from tests.collectives.protocol.simulation.network import Network, Signal, Task, require
from tests.collectives.protocol.simulation.pairs import TWINS, KnownQuery, OffTheOwner, known_pairs
from tests.collectives.protocol.simulation.program import (
    Block,
    Concurrent,
    Fault,
    Lease,
    Operation,
    Pair,
    Question,
    Send,
    Split,
    Step,
)
from tests.collectives.protocol.simulation.scatters import scatter

_TIMEOUT = 0.1


@dataclass
class _Place:
    channel: Channel
    scope: Scope
    # Whether a fault of an enclosing block may fail what runs here.
    is_exposed: bool = False
    background: list[Signal] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.channel.link.rank


class Rank:
    """Each task returns the failure that it would raise, or `None`."""

    def __init__(
        self,
        network: Network,
        ledger: Ledger,
        rank: int,
        new_tree: Callable[[], ScopeTree],
        tenant: Tenant,
    ) -> None:
        self._network = network
        self._ledger = ledger
        self._new_tree = new_tree
        self._tenant = tenant
        self._running: Counter[tuple[Channel, int]] = Counter()
        self._credentials = CredentialsSeen()
        self.node = network.nodes[rank]
        self.world = self._attach("world", list(range(self.node.size)))

    def run(self, program: Block) -> Task:
        place = _Place(self.world, self.world.tree.root)
        yield from self._steps(place, program)
        yield from place.background

    def _attach(self, name: str, members: list[int]) -> Channel:
        channel = Channel(self.node, name, members)
        channel.tree = self._new_tree()
        channel.requests.answers[""] = lambda text: b"%b from %d" % (text, channel.link.rank)
        self.node.attach(channel)
        return channel

    def _spawn(self, task: Task) -> Signal:
        return self._network.spawn(self.node.rank, task)

    def _steps(self, place: _Place, block: Block) -> Task:
        if block.fault is not Fault.NONE or not block.catches_errors:
            place = replace(place, is_exposed=True)
        strays = place.rank in block.culprits
        for step in block.steps[: block.fault_at] if strays else block.steps:
            yield self._network.pause()
            failure = yield from self._step(place, step)
            if failure is not None and not block.catches_errors:
                return failure
        if strays and block.fault is not Fault.LEAVE_EARLY:
            return failure_of(SPMDError, f"rank {place.rank} raised in {place.scope.path}")
        return None

    def _step(self, place: _Place, step: Step) -> Task:
        match step:
            case Operation(fault=Fault.SCOPE_INSTEAD) if place.rank in step.culprits:
                place.channel.leave_scope(place.channel.tree.open(place.scope), None)
                return failure_of(SPMDError, "opened a scope instead")
            case Operation() | Lease():
                tree = place.channel.tree
                if isinstance(step, Operation):
                    task = self._operation(place, step, tree.take(place.scope))
                else:
                    scope = tree.open(place.scope)
                    task = self._tenant.lease(place.channel, scope, step, place.is_exposed)
                if not step.in_background:
                    return (yield from task)
                place.background.append(self._spawn(task))
            case Send():
                return (yield from self._send(place, step))
            case Question() if place.rank == step.asker:
                yield from self._ask(place.channel, step)
            case Block():
                return (yield from self._scope(place, step))
            case Concurrent():
                yield from [self._spawn(self._thread(place, task)) for task in step.tasks]
            case Pair():
                yield from self._pair(place, step)
            case Split():
                return (yield from self._split(place, step))
        return None

    def _scope(self, place: _Place, block: Block) -> Task:
        scope = place.channel.tree.open(place.scope, block.name or IN_ORDER)
        failure = yield from self._steps(replace(place, scope=scope), block)
        place.channel.leave_scope(scope, failure)
        return failure

    def _thread(self, place: _Place, task: Block | Operation) -> Task:
        if isinstance(task, Block):
            return self._scope(place, task)
        tree = place.channel.tree
        # Reserved now, by the scope's owner; everything else happens when the thread runs.
        index = None if task.fingerprint else tree.reserve(place.scope)

        def thread() -> Task:
            if task.fingerprint:
                key = tree.take(place.scope, task.fingerprint)
            else:
                key = (*place.scope.path, (IN_ORDER, index))
                require(tree.claim(key), f"the reserved ID {key} was refused")
            yield from self._operation(place, task, key)

        return thread()

    def _pair(self, place: _Place, pair: Pair) -> Task:
        queries, outcomes = pair.queries, []
        are_twins = pair.difference == TWINS and place.channel.link.size > 1
        if are_twins:  # No rank can tell another which is which, so they must not both succeed.
            queries, place = [queries[0]] * 2, replace(place, is_exposed=True)

        def thread(operation: Operation, known: KnownQuery) -> Task:
            outcomes.append((yield from self._off_the_owner(place, operation, known)))

        threads = map(thread, queries, known_pairs()[pair.difference])
        yield from [self._spawn(each) for each in threads]
        if are_twins:
            require(any(outcomes), "two queries that differ only in credentials both succeeded")

    def _off_the_owner(self, place: _Place, operation: Operation, known: KnownQuery) -> Task:
        counters = dict(place.scope.counters)
        try:
            scope = OffTheOwner(place.channel, place.scope, known)
        except ScopeError:
            require(place.scope.counters == counters, "a query that was refused took an ID")
            # As the error advises.
            return (yield from self._scope(place, Block([operation], f"query {operation.uid}")))
        if place.channel.link.size > 1:
            self._credentials.check(scope, known.steps)
        return (yield from self._operation(place, operation, scope.key, scope))

    def _operation(
        self, place: _Place, operation: Operation, key: IdPath, scope: OffTheOwner | None = None
    ) -> Task:
        network, channel = self._network, place.channel
        self._ledger.took(operation.uid, channel.link.name, key)
        caller = Caller(network, channel, key, operation.uid)
        fault = operation.fault if place.rank in operation.culprits else Fault.NONE
        own_failure = failure_of(SPMDError, f"rank {place.rank} failed in {operation.uid}")
        streams = bool(operation.exchanges or operation.collective)
        weight = Weight.QUERY if operation.is_query else Weight(streams)

        yield 3 * _TIMEOUT if fault is Fault.LATE else network.pause()
        # Equal signatures: only the ID keeps two operations apart.
        enter = Enter(
            key,
            kind="other" if fault is Fault.OTHER_KIND else weight.name,
            digest="other" if fault is Fault.OTHER_DIGEST else "",
            weight=weight,
            payload=caller.payload_of(place.rank),
            timeout=_TIMEOUT if operation.fault is Fault.LATE else None,
            failure=own_failure if fault is Fault.BEFORE_ENTERING else scope and scope.failure,
            priority=_priority(operation),
        )
        channel.enter(enter, caller)
        if scope is not None:
            scope.on_failure = partial(channel.fail, key)
        yield caller.started
        if not caller.ended.is_set:
            self._count_running(channel, operation, caller)
            exchanges = [
                self._spawn(self._exchange(channel, key, caller, operation, index))
                for index in range(len(operation.exchanges))
            ]
            if operation.collective:
                exchanges.append(self._spawn(scatter(network, channel, key, caller, operation)))
            if fault is Fault.WHILE_RUNNING:
                yield network.pause()
                channel.fail(key, own_failure)
            yield from exchanges
            channel.done(key)
            yield caller.ended

        must_fail: bool | None = operation.fault not in (Fault.NONE, Fault.LATE)
        if not must_fail and (place.is_exposed or operation.fault is Fault.LATE):
            must_fail = None
        self._ledger.ended(operation.uid, channel.link.name, key, caller.outcome, must_fail)
        return caller.outcome

    def _count_running(self, channel: Channel, operation: Operation, caller: Caller) -> None:
        if operation.is_query:
            level = channel, _priority(operation)
            self._running[level] += 1
            self._ledger.running(self._running[level])
            caller.ended.waiters.append(lambda: self._running.subtract([level]))

    def _exchange(
        self, channel: Channel, key: IdPath, caller: Caller, operation: Operation, index: int
    ) -> Task:
        rank, sizes = channel.link.rank, operation.exchanges[index]
        peers = [peer for peer in range(channel.link.size) if peer != rank]
        inbox = Inbox(operation.uid, index, rank, peers, sizes)
        caller.interruptible.append(inbox.closed)
        for peer in peers:
            channel.streams.listen(key, index, peer, inbox)
        for peer in peers:
            yield self._network.pause()
            for parcel in parcels(operation.uid, index, rank, peer, sizes):
                channel.streams.push(key, index, peer, parcel)
            channel.streams.push(key, index, peer, None, ends_stream=True)
        if not caller.ended.is_set:
            yield inbox.closed

    def _send(self, place: _Place, send: Send) -> Task:
        uid, source, target = send.uid, send.source, send.destination
        channel, path = place.channel, place.scope.path
        if place.rank == source:
            channel.send(path, target, parcels(uid, 0, source, target, send.sizes))
        if place.rank != target:
            return None
        inbox = Inbox(uid, 0, target, [source], send.sizes)
        channel.recv(path, source, inbox, None)
        yield inbox.closed
        must_fail = None if place.is_exposed else False
        self._ledger.ended(uid, channel.link.name, path, inbox.failure, must_fail)
        return inbox.failure

    def _ask(self, channel: Channel, question: Question) -> Task:
        silent = set(range(channel.link.size)) - {channel.link.rank}

        def on_reply(peer: int, reply: bytes) -> None:
            is_due = peer in silent and reply == b"%d from %d" % (question.uid, peer)
            require(is_due, f"the reply {reply!r} reached the wrong question, {question.uid}")
            silent.remove(peer)

        others = [rank for rank in range(channel.link.size) if rank != channel.link.rank]
        channel.requests.ask("", b"%d" % question.uid, on_reply, others)
        # Ranks that have lost the communicator do not reply.
        while silent and channel.broken is None:
            yield 0.05
        channel.requests.withdraw(on_reply)

    def _split(self, place: _Place, split: Split) -> Task:
        parent = place.channel
        key = parent.tree.take(place.scope)
        caller = Caller(self._network, parent, key, split.uid)
        parent.enter(
            Enter(key, "split", "", Weight.STREAMING, caller.payload_of(place.rank)), caller
        )
        yield caller.started
        if caller.ended.is_set:
            return caller.outcome
        color = next(color for color, group in enumerate(split.groups) if place.rank in group)
        members = [parent.link.members[rank] for rank in split.groups[color]]
        child = self._attach(f"{parent.link.name}{key}:{color}", members)
        parent.done(key)
        yield caller.ended

        failure = caller.outcome
        if failure is None:
            # Abandoning the parent can fail the split on some ranks only.
            inner = _Place(child, child.tree.root, is_exposed=place.is_exposed)
            failure = yield from self._steps(inner, split.bodies[color])
            if failure is None:
                yield from inner.background
                failure = yield from self._close(child)
            place.background += inner.background
        if failure is not None:
            self._ledger.abandoned.add(child.link.name)
            child.abandon(failure)
        return caller.outcome

    def _close(self, channel: Channel) -> Task:
        key = channel.tree.take(channel.tree.root, "close")
        channel.leave_scope(channel.tree.root, None)
        caller = Caller(self._network, channel, key, -1)
        channel.enter(Enter(key, "close", payload=caller.payload_of(channel.link.rank)), caller)
        yield caller.ended
        outcome: Failure | None = caller.outcome
        if outcome is None:
            channel.dissolve(failure_of(SPMDError, "closed"))
        return outcome


def _priority(operation: Operation) -> int:
    return max(0, operation.uid % 5 - 2)
