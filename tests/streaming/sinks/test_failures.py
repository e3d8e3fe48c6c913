"""A failure on one rank leaves the earlier output, and nothing else, when any rank raises."""

import contextlib
import os
import threading

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.engine.spmd.query import Query
from polars_spmd.streaming.storage.staging import LocalStaging
from tests.streaming.sinks.support import TABLE, contents, failing_on, fails_cleanly, spread
from tests.support.ranks import on_ranks

TARGETS = {
    "old file": lambda base: base / "file",
    "new file": lambda base: base / "new" / "file",
    "old parts": lambda base: pl.PartitionBy(base / "parts", max_rows_per_file=5),
    "new parts": lambda base: pl.PartitionBy(base / "new" / "parts", key="key"),
}


@pytest.fixture(params=TARGETS)
def target(request, tmp_path):
    earlier = TABLE.lazy().reverse()
    earlier.sink_parquet(tmp_path / "file")
    earlier.sink_parquet(pl.PartitionBy(tmp_path / "parts", max_rows_per_file=2))
    return TARGETS[request.param](tmp_path)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_one_rank_fails(tmp_path, target, rank):
    fails_cleanly(
        tmp_path,
        lambda engine: failing_on(rank, engine).sink_parquet(target, mkdir=True, engine=engine),
        pl.exceptions.InvalidOperationError,
        f"rank {rank}",
    )


def test_a_write_after_the_failure_lands_in_no_other_folder(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def noting(staging, name):
        with writing(staging, name) as folder:
            folders.append(folder)
            yield folder

    folders, writing = [], LocalStaging.writing
    monkeypatch.setattr(LocalStaging, "writing", noting)
    target = pl.PartitionBy(tmp_path / "parts", key="key")
    failing = TABLE.lazy().with_columns(pl.format("no {}", "n").cast(pl.Int64))
    with pytest.raises(pl.exceptions.InvalidOperationError):
        on_ranks(lambda engine: failing.sink_parquet(target, engine=engine), 1)

    with contextlib.ExitStack() as stack:
        for _ in range(100):  # These take any descriptor that has been closed.
            stack.callback(os.close, os.open(tmp_path, os.O_RDONLY))
        with pytest.raises((NotADirectoryError, FileNotFoundError)):
            os.mkdir(f"{folders[0]}/late")


def test_another_result_of_the_query_fails(tmp_path, target):
    def write(engine):
        sink = spread(engine).sink_parquet(target, mkdir=True, lazy=True)
        pl.collect_all([sink, failing_on(2, engine)], engine=engine)

    fails_cleanly(tmp_path, write, pl.exceptions.InvalidOperationError)


def test_a_failure_after_the_files_are_in_place_puts_the_old_ones_back(tmp_path, target):
    def reject(written):
        assert sum(len(pl.read_parquet(each.path)) for each in written.paths) == TABLE.height
        raise KeyError("rejected")

    def write(engine):
        spread(engine).sink_parquet(target, mkdir=True, sinked_paths_callback=reject, engine=engine)

    fails_cleanly(tmp_path, write, KeyError)


def test_a_file_that_is_overwritten_in_place_is_put_back_too(tmp_path):
    (tmp_path / "first").write_text("old")
    (tmp_path / "second").hardlink_to(tmp_path / "first")

    def write(engine):
        options = {"sinked_paths_callback": lambda _: 1 / 0, "engine": engine}
        spread(engine).sink_parquet(tmp_path / "first", **options)

    fails_cleanly(tmp_path, write, ZeroDivisionError)


def test_cancelling_does_not_wait_for_a_rank_that_is_stuck_in_polars(tmp_path, target):
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def write(engine):
        def hold_rank_0(batch):
            if engine.rank == 0:
                is_stuck.set()
                may_go_on.wait(60)
            return batch

        table = spread(engine).map_batches(hold_rank_0, streamable=True)
        sink = table.sink_parquet(target, mkdir=True, lazy=True)
        query = sink.collect(engine=engine, background=True)
        if engine.rank == 1:
            assert is_stuck.wait(60)
            query.cancel()
        query.fetch_blocking()

    before = contents(tmp_path)

    def work(engine):
        with pytest.raises(spmd.QueryCancelledError):
            write(engine)
        found = contents(tmp_path)
        engine.comm.barrier()
        may_go_on.set()
        return found

    try:
        assert on_ranks(work) == [before] * 3
    finally:
        may_go_on.set()
    for thread in threading.enumerate():
        if thread.name.startswith("query ") and not thread.name.startswith("query planner"):
            thread.join(60)
    assert contents(tmp_path) == before


def test_a_rank_fails_after_rank_0_has_finished(tmp_path, target, monkeypatch):
    before, has_finished = contents(tmp_path), threading.Event()
    finish, writing = QueryScope.finish, set()

    def finish_late_and_badly(scope, error):
        if scope.rank == 0 and 0 in writing:
            has_finished.set()
        if scope.rank == 1 and 1 in writing:
            assert has_finished.wait(60)
            error = KeyError("late")
        finish(scope, error)

    def work(engine):
        table = spread(engine)
        writing.add(engine.rank)
        with pytest.raises(KeyError, match="late"):
            table.sink_parquet(target, mkdir=True, engine=engine)

    monkeypatch.setattr(QueryScope, "finish", finish_late_and_badly)
    on_ranks(work)
    assert contents(tmp_path) == before


def test_ctrl_c_on_one_rank(tmp_path, target, monkeypatch):
    before, is_writing, may_go_on = contents(tmp_path), threading.Event(), threading.Event()
    execute = Query._execute

    def interrupted(query, observations, deliver):
        if query._scope.rank != 1:
            return execute(query, observations, deliver)
        threading.Thread(target=execute, args=(query, observations, deliver)).start()
        assert is_writing.wait(60)
        raise KeyboardInterrupt

    def hold(batch):
        is_writing.set()
        may_go_on.wait(60)
        return batch

    def work(engine):
        table = spread(engine).map_batches(hold, streamable=True)
        with pytest.raises(KeyboardInterrupt if engine.rank == 1 else spmd.QueryCancelledError):
            table.sink_parquet(target, mkdir=True, engine=engine)
        found = contents(tmp_path)
        engine.comm.barrier()
        may_go_on.set()
        return found

    monkeypatch.setattr(Query, "_execute", interrupted)
    try:
        assert on_ranks(work) == [before] * 3
    finally:
        may_go_on.set()
