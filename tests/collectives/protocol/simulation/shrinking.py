"""Ranks that die, freeze, exit or are wrongly accused while the others shrink their communicator.

python -m tests.collectives.protocol.simulation.shrinking FIRST_SEED [COUNT]
"""

import math
import random
import sys

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.failure import Failure
from tests.collectives.protocol.simulation.network import Network, Signal, Violation, require

_LOST_AFTER = 0.6
_PATIENCE = 30.0


class _Unreliable(Network):
    """Also loses the last packets of a rank that dies, and all that would cross a partition."""

    def __init__(self, rng, size, trace):
        fan_out = rng.choice([1, 2, 16])
        settings = ProtocolConfig(late_after=math.inf, lost_after=_LOST_AFTER, fan_out=fan_out)
        super().__init__(rng, size, settings, trace)
        self.stopped = set()
        self.cut = set()
        for node in self.nodes:
            node.survives_loss = True
            node.receive = self._filtered(node, node.receive)

    def after(self, delay, rank, action):
        super().after(delay, rank, lambda: rank in self.stopped or action())

    def kill(self, rank):
        self.stopped.add(rank)
        for peer in set(range(len(self.nodes))) - {rank}:
            self.after(self.pause(), peer, lambda peer=peer: self._reset(rank, peer))

    def _reset(self, rank, peer):
        self.cut.add((rank, peer))
        self.nodes[peer].declare_lost(rank, "has died")

    def _filtered(self, node, receive):
        def filtered(source, header, payload):
            if node.rank not in self.stopped and (source, node.rank) not in self.cut:
                receive(source, header, payload)

        return filtered


class _Survivor:
    """Shrinks until it has a communicator of ranks that are all still there, as a program would."""

    def __init__(self, network, rank, members):
        self._network = network
        self.node = network.nodes[rank]
        self.channel = Channel(self.node, "world", members)
        self.node.attach(self.channel)
        self.results = []
        self.failure = None
        self.is_waiting = True

    def run(self):
        yield self._network.rng.random() * 0.3
        self.node.heartbeats.ping(self.channel.link.members)
        while True:
            self.is_waiting, self._answered = True, Signal()
            self.node.shrink(self.channel, self.on_shrunk, None)
            yield self._answered
            self.is_waiting = False
            if self.failure is not None:
                self.node.depart(None)
                return
            while self.is_whole():
                yield 0.05

    def is_whole(self):
        return not any(map(self.node.membership.why_out, self.channel.link.members))

    def on_shrunk(self, outcome):
        if isinstance(outcome, Failure):
            self.failure = outcome
        else:
            self.channel = outcome
            self.results.append((outcome.link.name, tuple(outcome.link.members), self.is_whole()))
            for member in outcome.link.members:
                peer = self._network.nodes[member]
                is_ready = outcome.link.name in peer.channels or peer.lost or peer.is_shut_down
                require(is_ready or outcome.broken, "a rank could be sent to before it is attached")
        self._answered.set()


def simulate(seed, trace=None):
    try:
        _simulate(random.Random(seed), trace)
    except Violation as violation:
        violation.add_note(
            f"Replay: python -m tests.collectives.protocol.simulation.shrinking {seed}"
        )
        raise


def _simulate(rng, trace):
    size = rng.randint(2, 6)
    network = _Unreliable(rng, size, trace)
    order = rng.sample(range(size), size)
    ranks = [_Survivor(network, rank, order) for rank in range(size)]
    for rank, survivor in enumerate(ranks):
        network.spawn(rank, survivor.run())
    victims = rng.sample(range(size), rng.randrange(size))
    faults = _plan_faults(network, victims)

    def running():
        return [each for each in ranks if each.node.rank not in network.stopped]

    def has_settled():
        return all(
            each.failure is not None
            or (not each.is_waiting and each.is_whole() and _is_shared(each, running()))
            for each in running()
        )

    network.run_until(lambda: False, 0.7)
    require(network.run_until(has_settled, _PATIENCE), f"a hang or a disagreement after {faults}")
    going_on = [each for each in running() if each.failure is None]
    require(len({each.results[-1] for each in going_on}) <= 1, f"two communicators after {faults}")
    usable = {result[:2] for each in ranks for result in each.results if result[2]}
    require(len(usable) == len(dict(usable)), f"one ID for different ranks after {faults}")
    # Without a majority of ranks that answer, an error is right too.
    if set(faults) <= {"death", "exit", "accusation"}:
        innocent = tuple(rank for rank in order if rank not in victims)
        got = {each.results[-1][1] for each in going_on}
        require(got == {innocent} or "exit" in faults, f"{got} go on after {faults}")


def _is_shared(survivor, running):
    holders = {each.node.rank for each in running if each.results[-1:] == survivor.results[-1:]}
    return holders == set(survivor.channel.link.members)


def _plan_faults(network, victims):
    rng, nodes = network.rng, network.nodes
    innocent = [node for node in nodes if node.rank not in victims]
    if victims and rng.random() < 0.1:
        pairs = {(victim, node.rank) for victim in victims for node in innocent}
        pairs |= {pair[::-1] for pair in pairs}
        network.after(rng.random() * 0.5, victims[0], lambda: network.cut.update(pairs))
        return ["partition"]
    kinds = rng.choices(["death", "freeze", "exit", "accusation", "quarrel"], [6, 1, 1, 2, 1], k=5)
    for victim, kind in zip(victims, kinds, strict=False):
        _plan_fault(network, kind, victim, rng.choice(innocent))
    return kinds[: len(victims)]


def _plan_fault(network, kind, victim, other):
    when, node = network.rng.random() * 0.5, network.nodes[victim]
    if kind == "death":
        network.after(when, victim, lambda: network.kill(victim))
    elif kind == "freeze":
        network.after(when, victim, lambda: network.stopped.add(victim))
    elif kind == "exit":
        network.after(when, victim, lambda: node.depart(None))
    elif kind == "accusation":
        network.after(when, other.rank, lambda: other.declare_lost(victim, "is said to be dead"))
    else:  # The connection between two ranks breaks, and each blames the other.
        network.after(when, victim, lambda: node.declare_lost(other.rank, "is out of reach", False))
        network.after(
            when, other.rank, lambda: other.declare_lost(victim, "is out of reach", False)
        )


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], 1][:2])
    for seed in range(first, first + count):
        simulate(seed, print if count == 1 else None)
    print(f"{count} seeds passed")
