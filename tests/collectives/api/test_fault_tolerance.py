"""`health` and `shrink`, on ranks within one process."""

import dataclasses
import threading
import time

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.api import fault_tolerance
from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.bootstrap.tcp_job import disconnect, report_lost
from polars_spmd.collectives.protocol import shrink
from tests.collectives.protocol.simulation.network import Violation
from tests.collectives.protocol.simulation.shrinking import simulate
from tests.collectives.support import eventually, wait_for
from tests.collectives.tcp_ranks import run_on_tcp


def states(comm):
    return [each.state for each in comm.health()]


def test_survivors_agree_whatever_the_delays_and_faults():
    for seed in range(250):
        simulate(seed)


def test_the_simulation_notices_two_halves_that_both_go_on(monkeypatch):
    monkeypatch.setattr(shrink.Shrinks, "_lack_of_majority", lambda *_: None)
    with pytest.raises(Violation, match="two communicators"):
        list(map(simulate, range(250)))


def test_health_tells_an_exited_rank_and_does_not_need_a_working_communicator():
    def job(comm):
        if comm.rank == 1:
            return None
        with pytest.raises(spmd.RankLostError):
            comm.barrier()
        return comm.health()

    before = time.time()
    records = spmd.run_threads(job, 2)[0]
    assert [(each.rank, each.state, each.reason) for each in records] == [
        (0, "alive", None),
        (1, "lost", "has exited"),
    ]
    assert all(before - 1 < each.last_heard < time.time() + 1 for each in records)
    with pytest.raises(dataclasses.FrozenInstanceError):
        records[1].state = "alive"


def test_a_rank_that_does_not_answer_is_silent_until_it_does(tune):
    tune(report_grace=0.05)
    is_noticed = threading.Event()

    def job(comm):
        if comm.rank == 1:
            endpoint_of(comm).progress.post(wait_for, is_noticed)
        else:
            eventually(lambda: states(comm)[1] == "silent")
            is_noticed.set()
            eventually(lambda: states(comm)[1] == "alive")
        comm.barrier()

    spmd.run_threads(job, 2)


def test_every_rank_is_heard_now_and_then_without_being_asked(tune):
    tune(lost_after=1.5)

    def job(comm):
        heartbeats, start = endpoint_of(comm).progress.node.heartbeats, time.monotonic()
        peers = set(range(comm.size)) - {comm.rank}
        eventually(lambda: all(heartbeats.last_heard(peer) > start for peer in peers))
        comm.barrier()

    run_on_tcp(job, 4)


@pytest.mark.parametrize("gone", [{0}, {2}, {0, 1, 3}, set()], ids=str)
def test_threads_go_on_without_the_ranks_that_have_returned(gone):
    def job(comm):
        if comm.rank in gone:
            return None
        smaller = comm.shrink()
        with spmd.SPMDEngine(smaller) as engine:
            mine = engine.partitioned(pl.DataFrame({"old": [comm.rank]}))
            return mine.collect(engine=engine)["old"].to_list(), endpoint_of(smaller).name

    results = spmd.run_threads(job, 4)
    survivors = [rank for rank in range(4) if rank not in gone]
    assert [results[rank] for rank in survivors] == [(survivors, "threads/shrink#0")] * len(
        survivors
    )


def test_threads_go_on_without_a_rank_that_has_raised_and_its_error_is_not_lost():
    gathered = []

    def job(comm):
        backwards = comm.split(0, key=-comm.rank)
        if comm.rank == 3:
            raise KeyError("the cause")
        with pytest.raises(KeyError):
            backwards.barrier()
        gathered.append(backwards.shrink().allgather(comm.rank))

    with pytest.raises(KeyError, match="the cause"):
        spmd.run_threads(job, 4)
    assert gathered == [[2, 1, 0]] * 3


def test_a_survivor_that_waits_for_another_survivor_learns_that_it_has_to_shrink():
    def job(comm):
        if comm.rank == 0:
            return None
        with pytest.raises(spmd.RankLostError, match="rank 0 has exited"):
            comm.recv(comm.rank - 1)
        return comm.shrink().allgather(comm.rank)

    assert spmd.run_threads(job, 4) == [None, *[[1, 2, 3]] * 3]


def test_a_shrink_that_times_out_does_so_on_the_late_rank_too_and_can_be_repeated():
    has_timed_out = threading.Event()

    def job(comm):
        if comm.rank == 1:
            wait_for(has_timed_out)
        impatient = spmd.Communicator(endpoint_of(comm), 0.05)
        with pytest.raises(spmd.CollectiveTimeoutError, match="waiting for rank 1 in shrink"):
            impatient.shrink()
        has_timed_out.set()
        return comm.shrink().allgather(comm.rank)

    assert spmd.run_threads(job, 2) == [[0, 1]] * 2


def test_an_interrupted_shrink_is_cancelled_on_all_ranks(monkeypatch):
    plain_wait = fault_tolerance.wait_interruptibly

    def wait(until):
        if threading.current_thread().name == "spmd-rank-0":
            raise KeyboardInterrupt
        plain_wait(until)

    def job(comm):
        if comm.rank == 1:
            comm.recv(0)
        with pytest.raises([KeyboardInterrupt, spmd.QueryCancelledError][comm.rank]):
            comm.shrink()
        if comm.rank == 0:
            comm.send("interrupted", 1)
        comm.barrier()

    monkeypatch.setattr(fault_tolerance, "wait_interruptibly", wait)
    spmd.run_threads(job, 2)


def test_a_closed_communicator_cannot_be_shrunk():
    def job(comm):
        comm.close()
        with pytest.raises(spmd.ScopeError, match="closed"):
            comm.shrink()

    spmd.run_threads(job, 2)


@pytest.mark.parametrize("accused", [0, 2])
def test_a_rank_that_is_wrongly_declared_lost_gets_an_error(accused):
    def job(comm):
        if comm.rank == 1:
            eventually(lambda: len(endpoint_of(comm).progress.node.shrinks))
            report_lost(comm, accused, "is said to be dead")
        if comm.rank != accused:
            return comm.shrink().allgather(comm.rank)
        for _ in range(2):
            with pytest.raises(spmd.RankLostError, match="said to be dead, so the others go on"):
                comm.shrink()
        return None

    all_connected = threading.Barrier(3)
    results = run_on_tcp(lambda comm: (all_connected.wait(), job(comm))[1], 3)
    others = [rank for rank in range(3) if rank != accused]
    assert results == [None if rank == accused else others for rank in range(3)]


def test_a_communicator_without_the_lost_rank_is_not_affected():
    def job(comm):
        half = comm.split(comm.rank % 2)
        all_split.wait()
        if comm.rank == 0:
            return disconnect(comm)
        eventually(lambda: states(comm)[0] == "lost")
        return (half if comm.rank % 2 else half.shrink()).allgather(comm.rank)

    all_split = threading.Barrier(4)
    assert run_on_tcp(job, 4) == [None, [1, 3], [2], [1, 3]]
