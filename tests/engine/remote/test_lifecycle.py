import gc
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.remote import membership
from tests.engine.remote.support import gated, hidden_files, on_worker, wait_until


def test_options_reach_the_ranks_and_an_exception_ends_everything(
    new_engine, engine, table, tmp_path
):
    def leave_in_mid_query():
        with other:
            running.append(sink.collect(engine=other, background=True))
            wait_until((tmp_path / "reached").exists)
            raise KeyError

    other, running = new_engine(1, fallback="raise", memory_limit="64MiB"), []
    assert on_worker(other, 0, lambda rank: rank._runner.pool.limit) == 64 << 20
    with pytest.raises(spmd.FallbackError):
        pl.io.plugins.register_io_source(lambda *_: iter(()), schema={"a": pl.Int8}).collect(
            engine=other
        )
    with pytest.raises(spmd.SPMDError, match="another engine"):
        table.execute(engine=other).lazy().collect(engine=engine)
    sink = gated(table, tmp_path).sink_csv(tmp_path / "out.csv", lazy=True)
    with pytest.raises(KeyError):
        leave_in_mid_query()

    with pytest.raises(spmd.QueryCancelledError):
        running[0].fetch_blocking()
    assert hidden_files(tmp_path) == []
    with pytest.raises(spmd.SPMDError, match="closed"):
        table.collect(engine=other)
    with pytest.raises(spmd.RankLostError):
        on_worker(other, 0, lambda _: time.sleep(60))
    other.close()


def test_an_engine_ends_only_once_nothing_can_use_it(new_engine, table, rows, tmp_path, capsys):
    other = new_engine(1)
    pool, kept = other._pool, table.execute(engine=other).lazy()
    running = gated(table, tmp_path).collect(engine=other, background=True)
    del other
    gc.collect()
    kept.show()
    assert "shape: (5, 3)" in capsys.readouterr().out
    del kept
    wait_until(lambda: gc.collect() >= 0 and (tmp_path / "reached").exists())
    assert not pool.is_closed
    (tmp_path / "open").touch()
    assert_frame_equal(running.fetch_blocking(), rows)
    wait_until(lambda: gc.collect() >= 0 and pool.is_closed)


def test_a_leave_that_overtakes_its_listen_leaves_no_port_open():
    membership.leave(None, "overtaken")
    membership.listen(None, "overtaken", "127.0.0.1", None)
    assert "overtaken" not in membership._members
