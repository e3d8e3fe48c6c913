"""`engine.run`, which drops from the driver into SPMD code."""

import os
import signal
import sys
import threading
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.engine.remote.support import die, wait_until

NOTES = {}


def assert_usable(engine):
    assert engine.run(lambda own: own.comm.allreduce(own.rank)) == [3] * 3


def test_results_come_in_rank_order_with_collectives_and_queries(engine, table, rows):
    def work(own, query, *, factor):
        assert isinstance(own, spmd.SPMDEngine)
        mine = own.partitioned(pl.DataFrame({"n": [own.rank * factor]}))
        total = mine.sum().collect(engine=own).item()
        return own.rank, own.comm.allgather(own.size), total, query.collect(engine=own).item()

    results = engine.run(work, table.select(pl.len()), factor=10)
    assert results == [(rank, [3] * 3, 30, 30_000) for rank in range(3)]


def test_lazy_frames_are_arguments_wherever_they_stand(engine, table, rows):
    def heights(own, frame):
        return frame.collect().height, frame.collect(engine=own).height

    kept = table.execute(engine=engine).lazy()
    doubled = kept.with_columns(pl.col("id").map_elements(lambda x: 2 * x, pl.Int64))
    parts = engine.run(lambda own, given: own.collect_local(given["rows"][0]), {"rows": [doubled]})
    assert_frame_equal(pl.concat(parts), rows.with_columns(pl.col("id") * 2))
    assert [len(each) for each in engine.run(lambda own: own.collect_local(kept))] == [10_000] * 3
    # An in-memory frame is whole on every rank, as it is in an SPMD script.
    assert engine.run(heights, rows.lazy()) == [(30_000, 30_000)] * 3


def test_what_a_rank_stores_in_a_module_stays_there(engine):
    def store(own):
        this.NOTES["rank"] = own.rank

    this = sys.modules[__name__]
    engine.run(store)
    assert engine.run(lambda _: this.NOTES["rank"]) == [0, 1, 2]
    assert NOTES == {}


def test_an_error_stops_ranks_that_wait_or_loop_and_keeps_its_class(engine):
    class Refused(Exception):
        pass

    def work(own):
        own.comm.barrier()
        if own.rank == 1:
            raise Refused("not here")
        while own.rank == 2:
            time.sleep(0.01)
        own.comm.barrier()

    with pytest.raises(Refused, match=r"(?s)not here.*Raised on rank 1"):
        engine.run(work)
    assert_usable(engine)


def test_ranks_that_disagree_or_exit_are_an_error(engine):
    with pytest.raises(spmd.SPMDError):
        engine.run(lambda own: own.rank or own.comm.barrier())
    with pytest.raises(spmd.QueryCancelledError, match="SystemExit"):
        engine.run(lambda own: sys.exit(3))
    assert_usable(engine)


def test_communicators_that_it_makes_end_with_the_call(engine):
    def work(own, one_leaves):
        part = own.comm.split(0)
        this.NOTES["part"] = part
        return None if one_leaves and own.rank == 0 else part.allreduce(1)

    this = sys.modules[__name__]
    with pytest.raises(spmd.CollectiveMismatchError):
        engine.run(work, True)
    assert engine.run(work, False) == [3] * 3
    with pytest.raises(spmd.SPMDError):
        engine.run(lambda _: this.NOTES["part"].barrier())
    assert_usable(engine)


def test_what_cannot_be_sent_says_so(engine):
    with pytest.raises(TypeError, match="takes a function"):
        engine.run(5)
    with pytest.raises(spmd.SPMDError, match=r"arguments, cannot be sent"):
        engine.run(print, threading.Lock())
    with pytest.raises(spmd.SPMDError, match=r"result .* cannot be sent to the driver"):
        engine.run(lambda _: threading.Lock())
    assert_usable(engine)


def test_it_is_never_run_again_but_an_idle_rank_is_replaced_first(engine, tmp_path):
    def work(own):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        own.comm.barrier()
        if own.rank == 2:
            die()
        own.comm.barrier()

    with pytest.raises(spmd.RankLostError, match="not run again"):
        engine.run(work)
    assert (tmp_path / "calls").read_text() == "xxx"
    os.kill(engine.run(lambda _: os.getpid())[1], signal.SIGKILL)
    assert_usable(engine)


def test_ctrl_c_stops_it(engine, tmp_path):
    def work(own):
        try:
            own.comm.barrier()
            (tmp_path / f"begun {own.rank}").touch()
            while True:
                time.sleep(0.01)
        finally:
            (tmp_path / f"ended {own.rank}").touch()

    def press():
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        engine.run(work)
    wait_until(lambda: len(list(tmp_path.glob("ended*"))) == 3)
    assert_usable(engine)
