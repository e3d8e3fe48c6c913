"""Which way arrays travel."""

import threading
from collections import Counter

import numpy as np
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.algorithms import places, relay, routes
from tests.collectives.algorithms.checks import (
    ALGORITHMS,
    assert_moves,
    assert_reductions,
    operand_of,
)

# Ranks dealt to hosts in turn, as many launchers do, and unevenly.
HOSTS = (0, 1, 2, 0, 1, 2, 0)


def this_rank():
    return int(threading.current_thread().name.rpartition("-")[2])


@pytest.fixture
def traffic(monkeypatch):
    """The bytes relayed between each pair of ranks."""
    counts, send = Counter(), relay._SegmentPipeline._send

    def count(self, ranks, segment, is_final, data):
        for rank in ranks:
            counts[this_rank(), rank] += len(data)
        send(self, ranks, segment, is_final, data)

    monkeypatch.setattr(relay._SegmentPipeline, "_send", count)
    return counts


@pytest.fixture
def several_hosts(monkeypatch):
    monkeypatch.setattr(places, "this_host", lambda: places._digest(str(HOSTS[this_rank()])))


def test_results_do_not_depend_on_the_hosts(several_hosts):
    def run(comm):
        operands = [operand_of(rank, 40_001) for rank in range(comm.size)]
        for algorithm in ALGORITHMS:
            assert_reductions(comm, operands, "sum", algorithm)
            assert_moves(comm, operands, algorithm)

    spmd.run_threads(run, len(HOSTS))


@pytest.mark.parametrize("algorithm", ["ring", "tree"])
def test_a_host_sends_others_at_most_twice_the_array(several_hosts, traffic, algorithm):
    array = np.ones(1400)
    spmd.run_threads(lambda comm: comm.allreduce(array, algorithm=algorithm), len(HOSTS))
    for host in set(HOSTS):
        sent = [size for (a, b), size in traffic.items() if HOSTS[a] == host != HOSTS[b]]
        assert 0 < sum(sent) <= 2 * array.nbytes


@pytest.mark.parametrize("size", [2, 3, 8, 9, 100])
def test_no_rank_is_an_inner_node_of_both_trees(size):
    for hosts in [(0,) * size, tuple(range(size))]:
        for rank in range(size):
            fewer, more = sorted(
                len(each.children) for each in routes.double_tree(hosts, rank, None)
            )
            assert fewer == 0
            assert more <= 2


def test_the_size_chooses_the_way(traffic):
    def senders_and_receivers(length):
        traffic.clear()
        spmd.run_threads(lambda comm: comm.allreduce(np.ones(length)), 4)
        return set(traffic)

    assert senders_and_receivers(100) == set()
    assert {(1, 0), (2, 0), (0, 1), (0, 2)} < senders_and_receivers(3000)
    assert senders_and_receivers(2_000_000) == {(0, 1), (1, 2), (2, 3), (3, 0)}


def test_ranks_with_different_processors_do_not_each_compute_the_result(monkeypatch, traffic):
    monkeypatch.setattr(places, "this_arithmetic", lambda: places._digest(str(this_rank() % 2)))

    def run(comm):
        return [comm.allreduce(np.ones(2)).tolist() for _ in range(2)]

    assert spmd.run_threads(run, 3) == [[[3, 3]] * 2] * 3
    assert traffic.total() == 2 * 4 * 16
