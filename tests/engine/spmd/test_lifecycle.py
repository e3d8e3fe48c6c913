"""Creating, closing, leaving and dropping an engine."""

import gc
import threading
import weakref

import polars as pl
import pytest

import polars_spmd as spmd
from tests.collectives.support import eventually, on_another_thread, wait_for
from tests.engine.support import Endless, assert_usable, held_table, own_numbers

pytestmark = pytest.mark.spmd(ranks=[1, 3])


@pytest.mark.parametrize(
    "options",
    [{"local_engine": "quick"}, {"fallback": None}, {"timeout": 0}, {"timeout": "long"}],
    ids=str,
)
def test_a_wrong_option_on_one_rank_is_raised_on_all(spmd_comm, options):
    (name,) = options
    with pytest.raises(ValueError, match=f"{name} must be"):
        spmd.SPMDEngine(spmd_comm, **(options if spmd_comm.rank == spmd_comm.size - 1 else {}))
    with spmd.SPMDEngine(spmd_comm) as engine:
        assert_usable(engine)


@pytest.mark.spmd(3)
def test_options_must_be_the_same_on_all_ranks(spmd_comm):
    with pytest.raises(
        spmd.CollectiveMismatchError, match="'warn' on rank 0 but 'raise' on rank 2"
    ):
        spmd.SPMDEngine(spmd_comm, fallback="raise" if spmd_comm.rank == 2 else "warn")


@pytest.mark.spmd(1)
def test_comm_must_be_a_communicator():
    with pytest.raises(TypeError, match="comm must be a Communicator"):
        spmd.SPMDEngine(4)


def test_a_closed_engine_refuses_work_and_leaves_its_communicator_open(spmd_comm):
    with spmd.SPMDEngine(spmd_comm) as engine:
        table = own_numbers(engine)
    engine.close()
    for call in (table.collect, table.collect_batches, table.execute):
        with pytest.raises(spmd.SPMDError, match="engine is closed"):
            call(engine=engine)
    with pytest.raises(spmd.SPMDError, match="engine is closed"):
        own_numbers(engine)
    assert spmd_comm.allgather(spmd_comm.rank) == [*range(spmd_comm.size)]


def test_closing_waits_for_background_queries(spmd_comm):
    with spmd.SPMDEngine(spmd_comm) as engine:
        table = held_table(engine, lambda _: eventually(lambda: engine._runner.is_closed))
        running = table.collect(engine=engine, background=True)
    assert running.fetch().height == spmd_comm.size


@pytest.mark.spmd(3)
def test_closing_fails_background_queries_that_other_ranks_never_started(spmd_comm):
    with spmd.SPMDEngine(spmd_comm, timeout=None) as engine:
        query = pl.LazyFrame({"rank": [engine.rank]})
        running = on_another_thread(lambda: query.collect(engine=engine, background=True))
    with pytest.raises(spmd.CollectiveMismatchError, match="is closing"):
        running.fetch()


@pytest.mark.spmd(3)
def test_a_rank_that_closes_early_fails_the_others_next_query(spmd_comm):
    with spmd.SPMDEngine(spmd_comm, timeout=None) as engine:
        if engine.rank != 1:
            with pytest.raises(spmd.CollectiveMismatchError, match=r"rank 1 .* is closing"):
                assert_usable(engine)


@pytest.mark.parametrize("leaver", [0, -1])
def test_leaving_through_an_exception_fails_the_others_without_waiting(spmd_comm, leaver):
    engine = spmd.SPMDEngine(spmd_comm)
    endless = Endless(engine)
    running = endless.query.collect(engine=engine, background=True)
    wait_for(endless.started)
    spmd_comm.barrier()
    with pytest.raises(KeyError, match="gone"), engine:  # noqa: PT012
        if engine.rank == leaver % engine.size:
            raise KeyError("gone")
        assert_usable(engine)
    with pytest.raises(KeyError, match="gone"):
        running.fetch_blocking()
    endless.wait_until_stopped()
    spmd_comm.barrier()


def test_a_dropped_engine_finishes_its_queries_and_then_goes_away(spmd_comm):
    engine = spmd.SPMDEngine(spmd_comm)
    is_dropped = threading.Event()
    running = held_table(engine, is_dropped.wait).collect(engine=engine, background=True)
    planners, gone = engine._runner.planners._lowest._threads, threading.Event()
    weakref.finalize(engine, gone.set)
    del engine
    gc.collect()
    is_dropped.set()
    assert running.fetch_blocking().height == spmd_comm.size
    wait_for(gone)
    for thread in planners:
        thread.join()
    with spmd.SPMDEngine(spmd_comm) as engine:
        assert_usable(engine)
