"""Queries on more rows than their ranks have memory for."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.protocol.streams import Streams
from polars_spmd.streaming.memory.spill_file import SpillFile
from polars_spmd.streaming.runtime.intake import Intake
from tests.collectives.support import tuned
from tests.streaming.memory.support import check, on_ranks, open_files, sales, usage
from tests.support.ranks import cut

LIMIT = 2 << 20
WAIT = 30
ROWS = sales(72_000)
PARTS = cut(ROWS, 50_000, 0)
c = pl.col


def summary(table):
    """A small result that depends on every row, and on their order."""
    return (
        table.select(pl.struct(pl.all()).hash().alias("hash"))
        .with_row_index()
        .select((c("hash") % 1009 * c("index")).sum())
    )


def large_sort(table):
    return summary(table.sort("key", maintain_order=True))


QUERIES = {
    "sort": large_sort,
    "join": lambda t: summary(t.join(t, left_on="key", right_on="row", maintain_order="left")),
    "window": lambda t: summary(t.with_columns(gap=c("row").diff().over("key"))),
    "reverse": lambda t: summary(t.reverse()),
    "concat": lambda t: summary(pl.concat([t, t.filter(c("amount") < 500)])),
    "neighbours": lambda t: summary(
        t.with_columns(a=c("note").shift(3), b=c("key").cum_sum(), d=c("key").rolling_max(9))
    ),
    "as-of": lambda t: summary(t.join_asof(t.filter(c("amount") < 700), on="row")),
    "gather": lambda t: t.select(c("note").gather([5, -1, 60_000, 5])),
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_table_larger_than_memory_spills_and_finishes(name, tmp_path):
    usages = check(QUERIES[name], PARTS, memory_limit=LIMIT, spill_dir=tmp_path)
    assert any(each.spilled for each in usages)
    assert all(each.peak <= LIMIT for each in usages)
    assert not open_files(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_single_rank_keeps_the_limit_too():
    (alone,) = check(large_sort, [ROWS.head(40_000)], memory_limit=LIMIT)
    assert alone.spilled
    assert alone.peak <= LIMIT


def test_what_fits_touches_no_disk(tmp_path):
    usages = check(large_sort, PARTS, spill_dir=tmp_path / "unused")
    assert not any(each.spilled for each in usages)
    assert not (tmp_path / "unused").exists()


def test_one_rank_may_have_less_memory():
    def work(comm):
        with spmd.SPMDEngine(comm, memory_limit=LIMIT if comm.rank == 1 else None) as engine:
            result = large_sort(engine.partitioned(PARTS[engine.rank])).collect(engine=engine)
            assert_frame_equal(result, large_sort(ROWS.lazy()).collect())
            return usage(engine).spilled > 0

    assert spmd.run_threads(work, 3) == [False, True, False]


@pytest.mark.parametrize("key", [None, c("amount") % 12, c("row") < 0])
def test_a_partitioned_sink(key, tmp_path):
    def write(table, folder, **options):
        by = {"max_rows_per_file": 20_000} if key is None else {"key": key.alias("part")}
        target = pl.PartitionBy(tmp_path / folder, **by)
        table.sort("key", "row").sink_parquet(target, mkdir=True, **options)

    def work(engine):
        write(engine.partitioned(PARTS[engine.rank]), "spread", engine=engine)
        assert usage(engine).peak <= LIMIT

    on_ranks(work, memory_limit=LIMIT)
    write(ROWS.lazy(), "plain")
    spread, plain = (pl.read_parquet(tmp_path / each) for each in ("spread", "plain"))
    assert_frame_equal(spread, plain)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda t, e: t.collect(engine=e), "the query's result does not fit.*sink"),
        (lambda t, e: e.collect_local(t), "partition of the query's result does not fit"),
        (
            lambda t, e: t.map_batches(lambda rows: rows).head().collect(engine=e),
            "runs on rank 0 alone, does not fit",
        ),
        (
            lambda t, e: (
                t.rolling("row", period="2i").agg(c("note").max()).tail().collect(engine=e)
            ),
            "a window in time without keys reads does not fit",
        ),
    ],
)
def test_what_cannot_fit_says_so_on_all_ranks(run, message):
    def work(engine):
        table = engine.partitioned(PARTS[engine.rank])
        with pytest.raises(spmd.SPMDError, match=f"{message}") as raised:
            run(table, engine)
        assert "memory_limit is 2.0 MiB" in str(raised.value)
        assert table.select(pl.len()).collect(engine=engine).item() == len(ROWS)

    on_ranks(work, memory_limit=LIMIT, fallback="silent")


def test_queries_share_one_limit():
    """Each would fit alone. They meet while all hold their sorted rows."""
    queries, limit = 4, 16 << 20
    parts = cut(ROWS.head(70_000), 35_000)

    def work(engine):
        meeting, met = threading.Barrier(queries, timeout=WAIT), set()
        table = engine.partitioned(parts[engine.rank]).sort("key", maintain_order=True)

        def run(number):
            def meet(_batch):
                if number not in met:
                    met.add(number)
                    meeting.wait()

            with spmd.collective_id_scope(engine.comm, name=f"query {number}"):
                table.sink_batches(meet, engine=engine)

        assert len(engine.collect_local(table))
        assert usage(engine).spilled == 0
        with ThreadPoolExecutor(queries) as pool:
            list(pool.map(run, range(queries)))
        return usage(engine)

    root, _ = on_ranks(work, 2, memory_limit=limit)
    assert root.spilled > 0
    assert root.used == 0
    # Each query that finds the budget spent still gets a small piece.
    assert root.peak <= limit * (1 + queries / 32)


@pytest.fixture
def slow_disk(monkeypatch):
    """Writes of what an exchange has received wait for `go`; `waits` is set when one does."""
    waits, go, write = threading.Event(), threading.Event(), SpillFile.write

    def gated(file, *arguments):
        if threading.current_thread().name == "spmd-spill":
            waits.set()
            assert go.wait(WAIT)
        return write(file, *arguments)

    monkeypatch.setattr(SpillFile, "write", gated)
    yield waits, go
    go.set()


def test_files_are_private_and_cancelling_removes_them(slow_disk, tmp_path):
    (waits, go), folder = slow_disk, tmp_path / "spill"

    def work(engine):
        table = engine.partitioned(PARTS[engine.rank])
        query = large_sort(table).collect(engine=engine, background=True)
        assert waits.wait(WAIT)
        engine.comm.barrier()  # A stuck disk holds up nothing else.
        if engine.rank == 0:
            assert {stat.S_IMODE(os.stat(each).st_mode) for each in open_files(folder)} == {0o600}
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            query.cancel()
        with pytest.raises(spmd.QueryCancelledError):
            query.fetch_blocking()
        engine.comm.barrier()
        assert not open_files(folder)
        engine.comm.barrier()
        go.set()

    on_ranks(work, memory_limit=LIMIT, spill_dir=folder)


def test_a_failure_removes_the_files(tmp_path):
    def work(engine):
        table = engine.partitioned(PARTS[engine.rank]).sort("key").with_row_index()
        with pytest.raises(pl.exceptions.InvalidOperationError):
            summary(table.with_columns(c("index").cast(pl.Int8))).collect(engine=engine)
        assert usage(engine).spilled > 0

    on_ranks(work, memory_limit=LIMIT, spill_dir=tmp_path)
    assert not open_files(tmp_path)


def test_senders_wait_for_a_slow_disk(slow_disk, monkeypatch):
    window = 1 << 16
    small = tuned(
        window_bytes=window, min_window_bytes=window, max_frame_bytes=window, eager_bytes=0
    )
    monkeypatch.setattr(launch, "_settings", small)
    (_, go), most_queued, set_pace = slow_disk, [0], Intake._set_pace

    def noting_queue(intake):
        most_queued[0] = max(most_queued[0], intake._queued_bytes)
        set_pace(intake)

    def noting_pause(streams, key, index, peer, inflow):
        repay(streams, key, index, peer, inflow)
        # The sender has spent all its credit, so nothing more can come.
        port = streams._port(key, index)
        if port.is_paused and inflow.owed >= port.window:
            go.set()

    repay = Streams._repay
    monkeypatch.setattr(Intake, "_set_pace", noting_queue)
    monkeypatch.setattr(Streams, "_repay", noting_pause)
    check(QUERIES["reverse"], [ROWS, ROWS.clear()], memory_limit=LIMIT)
    assert 0 < most_queued[0] < LIMIT / 2


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()

    def work(engine):
        with pytest.raises(spmd.SPMDError, match=f"create a spill file in {tmp_path}.*spill_dir"):
            large_sort(engine.partitioned(PARTS[engine.rank])).collect(engine=engine)

    on_ranks(work, memory_limit=LIMIT, spill_dir=tmp_path / "file" / "spill")
