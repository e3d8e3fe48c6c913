"""A background sink that nobody fetches is written, or its failure is reported."""

import asyncio
import sys
import textwrap
import threading
from itertools import product

import polars as pl
import pytest
from polars.exceptions import InvalidOperationError
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.sinks.support import TABLE
from tests.support.local_ray import started_ray
from tests.support.mpi_launch import run_command, run_script
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.timeout(100)

FAILING = TABLE.lazy().select(pl.col("key").cast(pl.Int64))


def in_a_loop(start):
    async def main():
        start()

    asyncio.run(main())


STARTS = [
    lambda sink, engine: sink.collect(engine=engine, background=True),
    lambda sink, engine: pl.collect_all([sink], lazy=True).collect(engine=engine, background=True),
    lambda sink, engine: in_a_loop(lambda: sink.collect_async(engine=engine)),
    lambda sink, engine: in_a_loop(lambda: pl.collect_all_async([sink], engine=engine)),
]


@pytest.mark.parametrize("start", STARTS)
def test_closing_raises_on_every_rank(tmp_path, start):
    def run(comm):
        engine = spmd.SPMDEngine(comm)
        start(TABLE.lazy().sink_parquet(tmp_path / "good", lazy=True), engine)
        start(FAILING.sink_parquet(tmp_path / "bad", lazy=True), engine)
        with pytest.raises(InvalidOperationError, match=r"test_unfetched\.py:\d+ failed"):
            engine.close()
        engine.close()

    spmd.run_threads(run, 3)
    assert_frame_equal(pl.read_parquet(tmp_path / "good"), TABLE)
    assert not (tmp_path / "bad").exists()


def test_a_query_without_a_sink_is_not_reported():
    on_ranks(lambda engine: FAILING.collect(engine=engine, background=True))


@pytest.mark.parametrize("rank", [0, 2])
def test_one_rank_may_handle_the_error_for_all(tmp_path, rank):
    closing = threading.Semaphore(0)

    def work(engine):
        sink = FAILING.sink_parquet(tmp_path / "out", lazy=True)
        query = sink.collect(engine=engine, background=True)
        if engine.rank != rank:
            return closing.release()
        assert all(closing.acquire(timeout=20) for _ in range(2))
        with pytest.raises(InvalidOperationError):
            query.fetch_blocking()
        return None

    on_ranks(work)


@pytest.mark.parametrize("gevent", [False, True])
def test_an_awaited_error_is_not_raised_again(tmp_path, gevent):
    if gevent:
        pytest.importorskip("gevent")

    async def main(engine):
        sink = FAILING.sink_parquet(tmp_path / "out", lazy=True)
        result = sink.collect_async(engine=engine, gevent=gevent)
        with pytest.raises(InvalidOperationError):
            result.get() if gevent else await result

    on_ranks(lambda engine: asyncio.run(main(engine)))


def test_a_sink_that_one_rank_has_cancelled_is_not_reported(tmp_path):
    cancelled = threading.Event()
    held = TABLE.lazy().map_batches(lambda rows: cancelled.wait(20) and rows, schema=TABLE.schema)

    def work(engine):
        query = held.sink_csv(tmp_path / "out", lazy=True).collect(engine=engine, background=True)
        if engine.rank == 1:
            query.cancel()
            cancelled.set()

    on_ranks(work, fallback="silent")


def test_an_exit_with_status_0_waits_for_the_sink(tmp_path):
    def run(comm):
        with pytest.raises(SystemExit), spmd.SPMDEngine(comm) as engine:  # noqa: PT012
            STARTS[0](TABLE.lazy().sink_parquet(tmp_path / "out", lazy=True), engine)
            sys.exit(0)

    spmd.run_threads(run, 3)
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), TABLE)


def test_a_sink_is_reported_if_another_rank_has_exited_before_it(tmp_path):
    def run(comm):
        expected = SystemExit if comm.rank == 1 else spmd.SPMDError
        with pytest.raises(expected), spmd.SPMDEngine(comm) as engine:  # noqa: PT012
            comm.barrier()
            if comm.rank == 1:
                sys.exit(0)
            STARTS[0](TABLE.lazy().sink_parquet(tmp_path / "out", lazy=True), engine)

    spmd.run_threads(run, 3)


def never_closed(path, dtype, engine="spmd.SPMDEngine()", end=""):
    """A script whose sink can only go on once the script has ended."""
    return f"""
        import os, sys, time
        import polars as pl
        import polars_spmd as spmd
        from tests.support.local_ray import started_ray

        def hold(series):
            while not os.path.exists({f"{path}.ended"!r}):
                time.sleep(0.01)
            time.sleep(0.3)
            return series

        engine = {engine}
        column = pl.col("a").map_batches(hold, pl.String, is_elementwise=True).cast(pl.{dtype})
        sink = pl.LazyFrame({{"a": ["x"]}}).select(column).sink_csv({str(path)!r}, lazy=True)
        query = sink.collect(engine=engine, background=True)
        open({f"{path}.ended"!r}, "w").close()
        {end}
    """


def run_alone(script):
    return run_command([sys.executable, "-c", textwrap.dedent(script)], check=False, timeout=90)


@pytest.mark.parametrize(
    ("ranks", "dtype"), [*product(["alone", "mpi"], ["String", "Int64"]), ("ray", "Int64")]
)
def test_a_script_that_ends_without_closing(tmp_path, ranks, dtype):
    path = tmp_path / "out.csv"
    if ranks == "mpi":
        job = run_script(never_closed(path, dtype), 3, check=False)
    elif ranks == "ray":
        job = run_alone(never_closed(path, dtype, "started_ray() and spmd.RayEngine(2)"))
    else:
        job = run_alone(never_closed(path, dtype))
    if dtype == "String":
        assert job.returncode == 0, job.stderr
        assert path.read_text() == "a\nx\n"
    else:
        assert job.returncode != 0
        assert "InvalidOperationError" in job.stderr
        assert "never fetched or awaited" in job.stderr
        assert not path.exists()


def test_a_script_that_fails_keeps_its_status(tmp_path):
    assert run_alone(never_closed(tmp_path / "out", "Int64", end="sys.exit(3)")).returncode == 3


def test_closing_a_ray_engine_raises(tmp_path):
    started_ray()
    engine = spmd.RayEngine(2)
    with pytest.raises(InvalidOperationError):
        STARTS[0](FAILING.sink_csv(tmp_path / "seen", lazy=True), engine).fetch_blocking()
    STARTS[3](pl.scan_csv(tmp_path / "missing").sink_csv(tmp_path / "out", lazy=True), engine)
    with pytest.raises(FileNotFoundError, match="never fetched or awaited"):
        engine.close()
