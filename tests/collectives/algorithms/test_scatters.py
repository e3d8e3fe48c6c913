"""Alltoall and scatter give each rank its own items, and send it no others."""

import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.algorithms import all_to_all, scatters
from polars_spmd.collectives.bootstrap.tcp_job import disconnect
from polars_spmd.collectives.protocol.link_speed import LinkSpeed
from polars_spmd.collectives.serialization import packing, wire
from polars_spmd.collectives.transports.threads import ThreadTransport
from tests.collectives.algorithms.checks import assert_new_and_equal
from tests.collectives.algorithms.items import KINDS, LARGE, assert_items_arrive, mixed_item
from tests.collectives.algorithms.test_values import LAYOUTS
from tests.collectives.support import PATIENCE, eventually, numbers, records_held, wait_for
from tests.collectives.tcp_ranks import run_on_tcp


@pytest.fixture
def packets(monkeypatch):
    """The sender, receiver and bytes of every packet."""
    sent, send = [], ThreadTransport.send

    def noted(self, rank, header, parts):
        sent.append((self.rank, rank, b"".join([header, *parts])))
        send(self, rank, header, parts)

    monkeypatch.setattr(ThreadTransport, "send", noted)
    return sent


@pytest.mark.parametrize(("ranks", "fan_out"), [(1, 16), (2, 16), (3, 16), (5, 16), (7, 2)])
def test_items_of_every_kind_arrive_mixed(tune, ranks, fan_out):
    tune(fan_out=fan_out)

    def run(comm):
        for shift in range(0, len(KINDS), ranks**2):
            assert_items_arrive(comm, partial(mixed_item, shift=shift))
        comm.barrier()
        eventually(lambda: records_held(comm) == 0)

    spmd.run_threads(run, ranks)


def test_items_arrive_when_they_are_compressed(monkeypatch):
    monkeypatch.setattr(ThreadTransport, "shares_memory", lambda self, rank: False)
    monkeypatch.setattr(LinkSpeed, "should_compress", lambda self, size: True)
    spmd.run_threads(lambda comm: assert_items_arrive(comm, mixed_item), 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_array_layouts(layout):
    def run(comm):
        assert_items_arrive(comm, lambda source, target: LAYOUTS[layout](source + target))

    spmd.run_threads(run, 2)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_is_split_along_its_first_axis(order, ranks):
    whole = np.arange(ranks * ranks * 6).reshape(ranks, ranks, 2, 3).copy(order)

    def run(comm):
        mine = whole[comm.rank]
        for got, expected in zip(comm.alltoall(mine), whole[:, comm.rank], strict=True):
            assert_new_and_equal(got, expected, whole)
        assert_new_and_equal(comm.scatter(whole), mine, whole)
        scalar = comm.scatter(np.arange(ranks, dtype="int8"))
        assert (type(scalar), scalar) == (np.int8, comm.rank)

    spmd.run_threads(run, ranks)


@pytest.mark.parametrize("kind", [tuple, deque, partial(np.array, dtype=object), np.ma.array])
def test_other_sequences_serve_as_items(kind):
    results = spmd.run_threads(lambda comm: comm.alltoall(kind([comm.rank, 5 + comm.rank])), 2)
    assert results == [[0, 1], [5, 6]]


def test_scatter_ignores_the_items_of_other_ranks():
    def run(comm):
        if comm.rank == 0:
            return comm.scatter(root=1)
        return comm.scatter([None, list("abcd"), "no items", [threading.Lock()]][comm.rank], 1)

    assert spmd.run_threads(run, 4) == list("abcd")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_ranks_own_item_is_the_object_it_passed_unless_it_is_an_array(ranks):
    def run(comm):
        for own in (numbers(3), [1], threading.Lock(), np.arange(3)):
            items = [own if rank == comm.rank else None for rank in range(ranks)]
            scattered = [comm.scatter(items, root) for root in range(ranks)]
            for got in (comm.alltoall(items)[comm.rank], scattered[comm.rank]):
                if isinstance(own, np.ndarray):
                    assert_new_and_equal(got, own, own)
                else:
                    assert got is own

    spmd.run_threads(run, ranks)


def test_an_array_is_put_on_the_device_of_the_receivers_own_item(monkeypatch):
    monkeypatch.setattr(packing, "unpack", lambda data, spec, near: near)

    def run(comm):
        items = [np.ones(1), np.ones(1)]
        return comm.alltoall(items)[1 - comm.rank] is items[comm.rank]

    assert spmd.run_threads(run, 2) == [True, True]


@pytest.mark.parametrize("ranks", [3, 7])
@pytest.mark.parametrize("repeats", [1, 20_000])
@pytest.mark.parametrize("collective", ["alltoall", "scatter"])
def test_an_item_travels_once_and_only_to_its_rank(packets, tune, collective, repeats, ranks):
    tune(fan_out=2)

    def label(source, target):
        return b"<from %d to %d>" % (source, target)

    def run(comm):
        getattr(comm, collective)([label(comm.rank, rank) * repeats for rank in range(ranks)])

    spmd.run_threads(run, ranks)
    pairs = [(source, target) for source in range(ranks) for target in range(ranks)]
    seen = Counter()
    for source, target, data in packets:
        seen += {(pair, (source, target)): data.count(label(*pair)) for pair in pairs}
    sent = [(s, t) for s, t in pairs if s != t and (collective == "alltoall" or s == 0)]
    assert seen == {(pair, pair): repeats for pair in sent}


@pytest.mark.parametrize("item", [np.zeros(4 * LARGE), numbers(4 * LARGE)], ids=["array", "frame"])
def test_a_large_item_waits_for_its_receiver(packets, tune, monkeypatch, item):
    tune(max_frame_bytes=1 << 20)
    is_held_up, may_receive = threading.Event(), threading.Event()

    class SlowOnRank1(all_to_all.AllToAll):
        def __init__(self, operation, *arguments):
            if operation.rank == 1:
                wait_for(may_receive)
            super().__init__(operation, *arguments)

        def _push(self, *arguments):
            super()._push(*arguments)
            if self._backlog > self._max_backlog:
                is_held_up.set()

    monkeypatch.setattr(scatters, "AllToAll", SlowOnRank1)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(spmd.run_threads, lambda comm: comm.scatter([None, item]), 2)
        wait_for(is_held_up)
        sent_unasked = sum(len(data) for _, _, data in packets)
        may_receive.set()
        assert np.array_equal(job.result(PATIENCE)[1], item)
    assert sent_unasked < 1 << 20


def test_calls_with_reserved_ids_run_at_once_in_any_order():
    def run(comm):
        calls = []
        for number in range(8):
            with spmd.reserve_op_id(comm) as op_id:
                calls.append((number, op_id))

        def check(call):
            number, op_id = call
            items = [(number, comm.rank, rank) for rank in range(3)]
            if number % 2:
                assert comm.scatter(items, 2, op_id=op_id) == (number, 2, comm.rank)
            else:
                expected = [(number, rank, comm.rank) for rank in range(3)]
                assert comm.alltoall(items, op_id=op_id) == expected

        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(check, calls[::-1] if comm.rank == 1 else calls))

    spmd.run_threads(run, 3)


@pytest.mark.parametrize("collective", ["alltoall", "scatter"])
def test_a_rank_that_dies_half_way_through_an_item_is_an_error(monkeypatch, collective):
    encode_array, comms = wire.encode_array, {}

    def die_after_the_first_piece(data, spec):
        for number, parcel in enumerate(encode_array(data, spec)):
            if number == 2:
                disconnect(comms[0])
            yield parcel

    def run(comm):
        comms[comm.rank] = comm
        with pytest.raises(spmd.RankLostError if comm.rank else spmd.SPMDError):
            getattr(comm, collective)([None if comm.rank else np.ones(LARGE)] * 3)

    monkeypatch.setattr(wire, "encode_array", die_after_the_first_piece)
    run_on_tcp(run, 3)
