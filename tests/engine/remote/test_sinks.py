import io
import os
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.engine.remote.support import hidden_files


def test_relative_paths_follow_the_drivers_directory(engine, table, rows, tmp_path, monkeypatch):
    for folder in (tmp_path / "one", tmp_path / "two"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        table.sink_parquet("out.parquet", engine=engine)
        scan = pl.scan_parquet("out.parquet", include_file_paths="path")
        assert_frame_equal(scan.collect(engine=engine), scan.collect())
        assert_frame_equal(pl.read_parquet(folder / "out.parquet"), rows)


def test_a_relative_path_is_refused_where_the_directory_is_missing(engine, table, monkeypatch):
    monkeypatch.setattr(os, "getcwd", lambda: "/only/on/the/driver")
    assert table.collect(engine=engine).height == 30_000
    with pytest.raises(spmd.SPMDError, match="give an absolute path"):
        table.sink_parquet("out.parquet", engine=engine)


def test_callbacks_of_a_partitioned_sink_run_on_the_driver(engine, table, rows, tmp_path):
    named, reports, lock = [], [], threading.Lock()

    def provide(part):
        with lock:
            named.append(part.partition_keys.item())
        return f"{named[-1]}.parquet"

    target = pl.PartitionBy(tmp_path, key="part", file_path_provider=provide)
    table.sink_parquet(target, sinked_paths_callback=reports.append, engine=engine)

    assert sorted(named) == [0, 1, 2]
    assert [[os.path.basename(each.path) for each in report.paths] for report in reports] == [
        ["0.parquet", "1.parquet", "2.parquet"]
    ]
    assert_frame_equal(pl.read_parquet(tmp_path / "*.parquet").sort("id"), rows)


def test_a_provider_must_return_paths(engine, table, tmp_path):
    target = pl.PartitionBy(tmp_path / "out", key="part", file_path_provider=lambda _: io.BytesIO())
    with pytest.raises(spmd.SPMDError, match="must return paths"):
        table.sink_parquet(target, engine=engine)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("height", [0, 30_000])
def test_file_objects_and_descriptors_are_the_drivers(engine, table, rows, tmp_path, height):
    text = io.StringIO()
    table.head(height).sink_csv(text, engine=engine)
    with open(tmp_path / "out.csv", "wb") as file:
        table.head(height).sink_csv(f"/dev/fd/{file.fileno()}", engine=engine)
    assert text.getvalue() == (tmp_path / "out.csv").read_text() == rows.head(height).write_csv()


def test_a_sink_to_a_file_object_raises_the_querys_error(engine, table):
    query = table.select(pl.when(pl.col("id") > 29_000).then("id").otherwise(0).cast(pl.Int8))
    with pytest.raises(pl.exceptions.InvalidOperationError, match="Raised on rank 2"):
        query.sink_csv(io.BytesIO(), engine=engine)


def test_a_lazy_sink_to_a_file_object_says_why_it_cannot_read_the_workers_rows(engine, table, rows):
    kept, text = table.execute(engine=engine).lazy(), io.StringIO()
    with pytest.warns(spmd.FallbackWarning), pytest.raises(Exception, match="leave out lazy=True"):
        kept.sink_csv(io.StringIO(), lazy=True).collect(engine=engine)
    kept.sink_csv(text, engine=engine)
    assert text.getvalue() == rows.write_csv()


def test_lazy_sinks_beside_a_result(engine, table, rows, tmp_path):
    batches = []
    queries = [
        table.sink_batches(batches.append, lazy=True),
        table.sink_ipc(tmp_path / "out.ipc", lazy=True),
        table.tail(2),
    ]
    *_, last = pl.collect_all(queries, engine=engine)

    assert_frame_equal(last, rows.tail(2))
    assert_frame_equal(pl.concat(batches), rows)
    assert_frame_equal(pl.read_ipc(tmp_path / "out.ipc"), rows)


def test_a_callback_can_stop_or_fail_the_query(engine, table, tmp_path):
    batches = []
    table.sink_batches(lambda batch: batches.append(batch) or True, chunk_size=10, engine=engine)
    assert [len(each) for each in batches] == [10]

    def fail(_):
        raise KeyError("from the driver")

    sinks = [table.sink_csv(tmp_path / "a.csv", lazy=True), table.sink_batches(fail, lazy=True)]
    with pytest.raises(KeyError, match="from the driver"):
        pl.collect_all(sinks, engine=engine)
    assert list(tmp_path.iterdir()) == hidden_files(tmp_path) == []


def test_rows_of_execute_that_leave_their_partition_are_refused(engine, table, tmp_path):
    table.sink_parquet(target := pl.PartitionBy(tmp_path, key="part"), engine=engine)
    kept = pl.scan_parquet(tmp_path).execute(engine=engine).lazy()
    with pytest.raises(FileExistsError, match="would stay beside"):
        kept.with_columns(part=pl.lit(0, pl.Int64)).sink_parquet(target, engine=engine)


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
def test_what_the_driver_runs_is_all_or_nothing_too(engine, table, rows, tmp_path):
    rows.write_parquet(tmp_path / "in")
    (out := tmp_path / "out").write_text("earlier")
    with (tmp_path / "in").open("rb") as file:
        good, bad = pl.scan_parquet(file), pl.scan_parquet(file).cast(pl.Int8)
        with pytest.raises(pl.exceptions.InvalidOperationError):
            bad.sink_csv(out, engine=engine)
        with pytest.raises(pl.exceptions.InvalidOperationError):
            pl.collect_all([table.sink_csv(out, lazy=True), bad], engine=engine)
        with pytest.raises(spmd.SPMDError, match="cannot be staged"):
            good.sink_csv(out, lazy=True).collect(engine=engine)
        assert out.read_text() == "earlier"
        good.sink_csv(out, engine=engine)
    assert out.read_text() == rows.write_csv()
