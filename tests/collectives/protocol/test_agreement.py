"""The protocol alone, on a network that delivers in rounds."""

import math
from collections import Counter

import pytest

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.failure import failure_of
from polars_spmd.collectives.protocol.messages import Enter, Weight
from polars_spmd.collectives.protocol.node import Node
from polars_spmd.common.errors import SPMDError

KEY = (("", 0),)
FAILURE = failure_of(SPMDError, "gave up")


class Rank:
    def __init__(self, job, rank, size, settings):
        self.node = Node(
            rank,
            size,
            settings,
            transmit=lambda target, header, _: job.packets.append((rank, target, header)),
            clock=lambda: job.now,
            locate=lambda: "at work",
        )
        self.channel = Channel(self.node, "job", range(size))
        self.node.attach(self.channel)
        self.payload = None
        self.outcomes = []

    def enter(self, payload=b"same", **options):
        key = self.channel.tree.take(self.channel.tree.root)
        self.channel.enter(Enter(key, "query", "", Weight.QUERY, payload, **options), self)
        self.node.flush()

    def on_start(self, payload, is_over):
        self.payload = payload
        self.channel.done(KEY)

    def on_end(self, failure):
        self.outcomes.append(failure)


class Job:
    def __init__(self, size, **settings):
        self.now, self.packets, self.frozen = 0.0, [], None
        self.messages, self.bytes = Counter(), Counter()
        settings = ProtocolConfig(lost_after=None, late_after=math.inf, **settings)
        self.ranks = [Rank(self, rank, size, settings) for rank in range(size)]

    def deliver(self, until=lambda: False):
        """The number of rounds that it took."""
        rounds = 0
        while self.packets and not until():
            packets, self.packets = self.packets, []
            for source, target, header in packets:
                self.messages.update((source, target))
                self.bytes.update({source: len(header), target: len(header)})
                if target != self.frozen:
                    self.ranks[target].node.receive(source, header, b"")
                    self.ranks[target].node.flush()
            rounds += 1
        return rounds

    def wait(self, seconds):
        for _ in range(10):
            self.now += seconds / 10
            for rank in self.ranks:
                if rank.node.rank != self.frozen:
                    rank.node.tick()
                    rank.node.flush()
            self.deliver()


@pytest.mark.parametrize(("size", "depth"), [(2, 1), (17, 1), (18, 2), (273, 2), (1000, 3)])
def test_a_query_is_agreed_in_logarithmic_rounds_with_bounded_work(size, depth):
    job = Job(size)
    for rank in job.ranks:
        rank.enter()
    assert job.deliver() == 4 * depth
    assert all(rank.payload == [b"same"] * size and rank.outcomes == [None] for rank in job.ranks)
    assert max(job.messages.values()) <= 4 * 17
    assert max(job.bytes.values()) < 4096
    assert not any(rank.channel.records_held() for rank in job.ranks)


def test_a_failure_on_every_rank_does_not_flood_rank_zero():
    job = Job(273)
    for rank in job.ranks:
        rank.enter(failure=failure_of(SPMDError, f"on rank {rank.node.rank}"))
    job.deliver()
    assert all(rank.outcomes == job.ranks[0].outcomes != [] for rank in job.ranks)
    for rank in job.ranks:
        rank.channel.leave_scope(rank.channel.tree.open(rank.channel.tree.root), FAILURE)
    job.deliver()
    assert max(job.messages.values()) <= 8 * 17


@pytest.mark.parametrize(("late", "is_frozen"), [(30, False), (1, False), (1, True)])
def test_a_timeout_among_many_ranks_names_only_the_late_one(late, is_frozen):
    job = Job(40, fan_out=3)
    job.frozen = late if is_frozen else None
    for rank in job.ranks[:late] + job.ranks[late + 1 :]:
        rank.enter(timeout=1.0)
    job.wait(5.0)
    headline, *table = job.ranks[39].outcomes[0].message.splitlines()
    assert headline.endswith(f"waiting for rank {late} in query job/0")
    before = "0" if late == 1 else f"0-{late - 1}"
    assert table[0] == f"  ranks {before}, {late + 1}-39: waiting in query job/0; at work"
    assert table[1].startswith(f"  rank {late}: {'does not answer' if is_frozen else 'in no'}")
    assert len(table) == 2


def test_a_rank_that_abandons_still_passes_on_an_outcome_that_is_on_its_way():
    job = Job(4, fan_out=1)
    for rank in job.ranks:
        rank.enter()
    job.deliver(until=lambda: job.ranks[0].outcomes)
    job.ranks[1].channel.abandon(FAILURE)
    job.deliver()
    assert [rank.outcomes for rank in job.ranks] == [[None], [FAILURE], [None], [None]]
    assert all(rank.channel.broken == FAILURE and not rank.node.channels for rank in job.ranks)


def test_a_rank_that_abandons_stops_relaying_even_if_rank_zero_never_answers():
    job = Job(3, fan_out=1)
    job.ranks[0].channel.dissolve(FAILURE)
    job.ranks[1].channel.abandon(FAILURE)
    job.wait(ProtocolConfig().abandon_grace + 1)
    assert not any(rank.node.channels for rank in job.ranks)
