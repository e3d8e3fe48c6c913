"""The news that ranks have exited, in jobs that have a hierarchy."""

import random
from collections import Counter

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.protocol.config import ProtocolConfig
from tests.collectives.protocol.simulation.network import Network


def depart(network, ranks):
    for rank in ranks:
        network.after(0.0, rank, lambda rank=rank: network.nodes[rank].depart(None))


@pytest.mark.parametrize("size", [13, 121])
def test_no_rank_sends_more_exit_notices_as_ranks_are_added(size):
    sent = Counter()
    settings = ProtocolConfig(fan_out=3, lost_after=None)
    network = Network(random.Random(0), size, settings, None)
    transmit = network._transmit
    network._transmit = lambda source, *rest: (sent.update([source]), transmit(source, *rest))
    depart(network, range(size))
    assert network.run_until(lambda: all(node.is_shut_down for node in network.nodes), 1.0)
    # Four neighbours, and a few tenths of a second.
    assert max(sent.values()) <= 4 * 6


def test_the_job_ends_although_a_rank_that_relays_is_lost():
    network = Network(random.Random(0), 5, ProtocolConfig(fan_out=1, lost_after=1.5), None)
    network.frozen = 2
    others = [0, 1, 3, 4]
    depart(network, others)
    assert network.run_until(lambda: all(network.nodes[r].is_shut_down for r in others), 10.0)
    assert [list(network.nodes[rank].lost) for rank in others] == [[2]] * 4


def test_threads_shrink_without_the_ranks_that_relay(tune):
    tune(fan_out=2)
    stay = [2, 3, 6]

    def job(comm):
        return comm.shrink().allgather(comm.rank) if comm.rank in stay else None

    assert list(filter(None, spmd.run_threads(job, 7))) == [stay] * 3
