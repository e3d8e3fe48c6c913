"""What a remote engine does on every backend. A new backend adds one line to `ENGINES`."""

import os
import signal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.remote import membership
from tests.engine.ray.support import gated, wait_until
from tests.engine.remote.pipe_backend import PipeEngine
from tests.support.local_ray import started_ray

ENGINES = {
    "pipes": PipeEngine,
    "ray": lambda ranks: started_ray() and spmd.RayEngine(ranks),
}

ROWS = pl.select(id=pl.int_range(30_000)).with_columns(key=pl.col("id") * 7919 % 5000)


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with ENGINES[request.param](2) as engine:
        yield engine


def totals(frame):
    return frame.group_by("key").agg(pl.col("id").sum()).sort("key")


def through(function):
    ids = pl.col("id").map_batches(function, pl.Int64, is_elementwise=True)
    return ROWS.lazy().with_columns(ids)


def test_collect(engine):
    assert_frame_equal(totals(ROWS.lazy()).collect(engine=engine), totals(ROWS))
    assert_frame_equal(pl.concat(ROWS.lazy().collect_batches(engine=engine)), ROWS)
    assert set(engine.profiles()["rank"]) == {0, 1}
    assert "result to the driver" in engine.explain(ROWS.lazy())


def test_functions_run_in_a_process_for_each_rank(engine):
    pids = through(lambda ids: ids * 0 + os.getpid()).collect(engine=engine)["id"]
    assert len(set(pids) - {os.getpid()}) == 2


def test_sink(engine, tmp_path):
    totals(ROWS.lazy()).sink_parquet(tmp_path / "totals.parquet", engine=engine)
    assert_frame_equal(pl.read_parquet(tmp_path / "totals.parquet"), totals(ROWS))


def test_execute(engine):
    result = ROWS.lazy().sort("key", "id").execute(engine=engine)
    assert result.n_rows_total == ROWS.height
    assert_frame_equal(totals(result.lazy()).collect(engine=engine), totals(ROWS))


def test_a_functions_error_keeps_its_class(engine):
    class Refused(Exception):
        pass

    def refuse(ids):
        if 29_999 in ids:
            raise Refused("not this row")
        return ids

    with pytest.raises(Refused, match=r"(?s)not this row.*Raised on rank 1"):
        through(refuse).collect(engine=engine)


def test_cancelling(engine, tmp_path):
    query = gated(ROWS.lazy(), tmp_path).collect(engine=engine, background=True)
    wait_until((tmp_path / "reached").exists)
    query.cancel()
    with pytest.raises(spmd.QueryCancelledError):
        query.fetch_blocking()
    (tmp_path / "open").touch()


def test_a_lost_worker_is_replaced_and_the_query_runs_again(engine, tmp_path):
    def die_once(ids):
        if 29_999 in ids and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ids

    kept = ROWS.lazy().execute(engine=engine)
    assert_frame_equal(totals(through(die_once)).collect(engine=engine), totals(ROWS))
    assert (tmp_path / "died").exists()
    with pytest.raises(spmd.RankLostError, match=r"rank 1 was lost.*execute"):
        kept.lazy().collect(engine=engine)


def test_a_leave_that_overtakes_its_listen_leaves_no_port_open():
    membership.leave(None, "overtaken")
    membership.listen(None, "overtaken", "127.0.0.1", None)
    assert "overtaken" not in membership._members
