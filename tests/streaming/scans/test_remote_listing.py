"""Rank 0 lists a scan of object storage for all ranks."""

import datetime
import io
import logging
import os
import pickle
import shutil
import threading
import traceback

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor import pipeline
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import INPUTS_READ
from polars_spmd.streaming.scans import metadata_cache
from polars_spmd.streaming.storage.objects import LEASE
from polars_spmd.streaming.storage.paths import COMMIT, FOLDER
from polars_spmd.streaming.translate import resolution
from tests.streaming.scans.support import heights, shares, table
from tests.streaming.sinks.support import during_the_query
from tests.support.mpi_launch import run_script
from tests.support.ranks import on_ranks
from tests.support.s3_folder import FolderBuckets

c = pl.col


def write_days(served, kind="parquet", prefix="t", rows=6):
    for day in range(1, 5):
        path = served.path(f"{prefix}/day=2026-01-0{day}/n={day % 2}/a b%20.{kind}")
        getattr(table(rows, day * rows), f"write_{kind}")(path)


def collect(query, ranks=3, strategy="by size"):
    return on_ranks(lambda engine: query.collect(engine=engine), ranks, strategy)[0]


@pytest.mark.parametrize("kind", ["parquet", "ipc"])
def test_hive_keys_keep_their_types_and_rule_out_files(served, kind):
    write_days(served, kind, "outer=1/t")
    scan = getattr(pl, f"scan_{kind}")
    query = served.scan(scan, "outer=1/t/", include_file_paths="file")
    assert shares(query)[2].schema["day"] == pl.Date
    one_day = query.filter(c("day") == datetime.date(2026, 1, 3))
    assert all(heights(one_day))
    assert heights(query.filter(c("n") == 7)) == [0, 0, 0]
    shares(served.scan(scan, "outer=1/t/", row_index_name="at", n_rows=15).filter(c("n") == 0), 7)
    shares(served.scan(scan, "outer=1/t/**/*", hive_partitioning=True).head(3), 2, "unforced")


@pytest.mark.parametrize("kind", ["parquet", "ipc", "csv", "ndjson"])
def test_only_rank_0_lists(served, kind):
    write_days(served, kind)

    def listings(ranks):
        def work(engine):
            keys = served.storage_options | {"aws_access_key_id": f"rank-{engine.rank}"}
            query = served.scan(getattr(pl, f"scan_{kind}"), "t/**/*", storage_options=keys)
            return query.collect(engine=engine).height

        metadata_cache.forget_objects()
        assert on_ranks(work, ranks) == [24] * ranks
        requests = served.take_requests()
        assert {each.access_key for each in requests if each.kind == "GET"} > {"rank-0"}
        # Polars asks for the size of a file that it is about to read.
        asks_for_sizes = IS_POLARS_1 or kind in ("csv", "ndjson")
        kinds = ["LIST"] if asks_for_sizes else ["LIST", "HEAD"]
        return sorted((each.kind, each.access_key) for each in requests if each.kind in kinds)

    assert listings(2) == (on_five := listings(5))
    assert {key for _, key in on_five} == {"rank-0"}


def test_every_page_of_a_listing_is_read(served):
    table(1).write_parquet(content := io.BytesIO())
    for number in range(1050):
        served.path(f"t/k={number:04}/0.parquet").write_bytes(content.getvalue())
    query = served.scan(pl.scan_parquet, "t/").filter(c("k") % 100 == 49).select("k")
    assert collect(query)["k"].to_list() == list(range(49, 1050, 100))
    metadata_cache.forget_objects()
    served.take_requests()
    assert collect(served.scan(pl.scan_parquet, "t/").filter(c("k") >= 950)).height == 100
    # The check at the end lists these too, where a request for each would take a hundred.
    assert served.count_requests()["HEAD"] < 100 or IS_POLARS_1


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_repeated_query_lists_once_and_still_sees_every_change(served, ranks):
    def ids(name="id"):
        rows = collect(served.scan(pl.scan_parquet, "t/*.parquet").select(name), ranks)
        return rows[name].to_list()

    table(2).write_parquet(served.path("t/a.parquet"))
    assert ids() == [0, 1]
    served.take_requests()
    assert ids() == [0, 1]
    assert [e.kind for e in served.take_requests() if e.path == f"{served.name}/t/"] == ["LIST"]
    table(1, 5).write_parquet(served.path("t/b.parquet"))
    assert ids() == [0, 1, 5]
    served.path("t/a.parquet").unlink()
    assert ids() == [5]
    # With the earlier schema, this query cannot even be planned.
    pl.DataFrame({"new": [7]}).write_parquet(served.path("t/b.parquet"))
    assert ids("new") == [7]
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        ids()


@pytest.mark.parametrize("folder", ["", "t/", "t/day=2026-01-02/"])
def test_an_earlier_listing_is_not_used_during_a_commit(served, folder):
    write_days(served)
    collect(scan := served.scan(pl.scan_parquet, "t/"))
    steps = [StepReader().read(scan)]
    assert resolution.guess(steps).is_current.result()
    served.path(f"{folder}{COMMIT}/{FOLDER}/locks/job/{LEASE}").touch()
    assert not resolution.guess(steps).is_current.result()


def test_named_objects_keep_their_order_and_need_no_extension(served):
    for name, first in [("b", 0), ("a", 10), ("c", 20)]:
        table(10, first).write_parquet(served.path(name))
    urls = [f"{served.url}/{name}" for name in "cabb"]
    query = pl.scan_parquet(urls, storage_options=served.storage_options, row_index_name="at")
    assert all(heights(query))


def test_the_schema_keeps_its_types(served):
    types = {"name": pl.Categorical(pl.Categories("listed")), "id": pl.Decimal(20, 2)}
    rows = table(9).cast(types).with_columns(kind=pl.lit("x", pl.Enum(["y", "x"])))
    rows.write_parquet(served.path("t/0.parquet"))
    assert_frame_equal(collect(served.scan(pl.scan_parquet, "t/")), rows)


@pytest.mark.parametrize("key", ["missing.parquet", "missing/", "t/*.none", "t/"])
def test_errors_are_those_of_polars(served, key):
    table(5).write_parquet(served.path("t/0.parquet"))
    table(5).write_csv(served.path("t/1.csv"))
    with pytest.raises((OSError, pl.exceptions.PolarsError)) as plain:
        served.scan(pl.scan_parquet, key).collect()
    with pytest.raises(plain.type) as caught:
        collect(served.scan(pl.scan_parquet, key))
    assert str(plain.value)[:30] in str(caught.value)


@pytest.mark.parametrize("after_its_work", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_an_object_that_changes_during_the_query(served, monkeypatch, kind, after_its_work):
    def write(name, first):
        getattr(table(30, first), f"write_{kind}")(served.path(f"t/{name}.{kind}"))

    write("a", 100), write("b", 200)
    query = served.scan(getattr(pl, f"scan_{kind}"), f"t/*.{kind}")
    during_the_query(monkeypatch, lambda: write("b", 300), after_its_work=after_its_work)
    with pytest.raises(spmd.SPMDError, match=rf"t/b\.{kind} was changed"):
        collect(query)
    assert collect(query)["id"].max() == 329


def test_rank_0_checks_the_objects_only_when_the_slowest_rank_has_read(served, monkeypatch):
    table(30).write_parquet(path := served.path("t.parquet"))
    execute, allgather, is_done = pipeline.execute, ExecutionContext.allgather, threading.Event()

    def noting(context, exchange, value):
        if context.is_root and exchange is INPUTS_READ:
            is_done.set()
        return allgather(context, exchange, value)

    def slow(plan, context, *more):
        rows = execute(plan, context, *more)
        if not context.is_root:
            assert is_done.wait(10)
            table(30, 1).write_parquet(path)
        return rows

    monkeypatch.setattr(ExecutionContext, "allgather", noting)
    monkeypatch.setattr(pipeline, "execute", slow)
    with pytest.raises(spmd.SPMDError, match=r"t\.parquet was changed"):
        collect(served.scan(pl.scan_parquet, "t.parquet"), 2)


def test_a_new_object_fails_no_query(served, monkeypatch):
    table(30).write_parquet(served.path("t/a.parquet"))
    during_the_query(monkeypatch, lambda: table(5).write_parquet(served.path("t/b.parquet")))
    query = served.scan(pl.scan_parquet, "t/")
    assert [collect(query).height for _ in range(2)] == [30, 35]


def test_a_rank_whose_options_name_another_server(served, tmp_path):
    write_days(served)
    with FolderBuckets(tmp_path) as others:
        other = others.new_bucket(served.name)

        def work(engine):
            bucket = other if engine.rank == 2 else served
            return bucket.scan(pl.scan_parquet, "t/").collect(engine=engine)

        # Its ETags are made of inodes, so links are the same objects.
        shutil.copytree(served.folder, other.folder, copy_function=os.link, dirs_exist_ok=True)
        assert_frame_equal(on_ranks(work)[2], served.scan(pl.scan_parquet, "t/").collect())
        (last := max(other.folder.rglob("*.parquet"))).unlink()
        table(6, 1000).write_parquet(last)
        with pytest.raises(spmd.CollectiveMismatchError, match=r"01-04.* ETag on rank 2"):
            on_ranks(work)


def test_what_rank_0_sends_holds_no_credentials(served, monkeypatch):
    write_days(served)
    sent, for_other_ranks = [], resolution.for_other_ranks

    def noting(found):
        sent.append(pickle.dumps(portable := for_other_ranks(found)))
        return portable

    monkeypatch.setattr(resolution, "for_other_ranks", noting)
    collect(served.scan(pl.scan_parquet, "t/"))
    assert b"day=2026-01-04" in b"".join(sent)
    assert b"made-up" not in b"".join(sent)


def test_sql_and_a_step_that_needs_the_schema(served):
    write_days(served)
    scan = served.scan(pl.scan_parquet, "t/")
    shares(scan.sql("SELECT id, day FROM self WHERE n = 1"))
    shares(scan.pipe_with_schema(lambda rows, schema: rows.select(list(schema)[::2])))


@pytest.mark.parametrize("how", ["parquet", "csv"])
def test_secrets_reach_no_log_profile_trace_or_error(served, tmp_path, caplog, monkeypatch, how):
    getattr(table(30), f"write_{how}")(path := served.path(f"t.{how}"))
    access = served.storage_options | {"aws_session_token": "made-up-token"}
    scan = served.scan(getattr(pl, f"scan_{how}"), f"t.{how}", storage_options=access)
    query = scan.join(scan.filter(c("id") > 3), on="id").select(pl.len())
    caplog.set_level(logging.DEBUG, "polars_spmd")

    def work(engine):
        assert query.collect(engine=engine).item() == 26
        shown = engine.explain(query)
        if engine.rank == 0:
            during_the_query(monkeypatch, path.unlink, after_its_work=True)
        engine.comm.barrier()
        for _ in range(2):
            with pytest.raises((OSError, spmd.SPMDError), match=rf"t\.{how}") as caught:
                query.collect(engine=engine)
            shown += "".join(traceback.format_exception(caught.value))
        if engine.rank == 0:
            engine.write_trace(tmp_path / "trace.json")
            shown += (tmp_path / "trace.json").read_text() + engine.profiles().write_json()
        engine.comm.barrier()
        return shown

    for text in [*on_ranks(work, 2), caplog.text]:
        assert f"t.{how}" in text
        assert "made-up" not in text


def test_under_mpirun(served):
    write_days(served, rows=3000)
    table(30_000).write_csv(served.path("t.csv"))
    script = f"""
        import polars as pl, polars_spmd as spmd
        from polars.testing import assert_frame_equal

        access = {{"storage_options": {served.storage_options!r}}}
        days = pl.scan_parquet("{served.url}/t/", **access)
        text = pl.scan_csv("{served.url}/t.csv", **access)
        query = days.join(text, on="id").group_by("day").len().sort("day")
        with spmd.SPMDEngine(fallback="raise") as engine:
            assert_frame_equal(query.collect(engine=engine), query.collect())
            print(0 < engine.collect_local(text).height < 30_000)
    """
    assert run_script(script, 3).stdout.count("True") == 3
