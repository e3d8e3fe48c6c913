"""`pl.PartitionBy` in a file system."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.storage.staging import LocalStaging, Staging
from tests.streaming.sinks.support import SPLITS, TABLE, contents, fails_cleanly, sink, spread
from tests.support.ranks import on_ranks


def directories(base):
    return {name for name, content in contents(base).items() if content is None}


@pytest.mark.parametrize("heights", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize(
    "layout",
    [
        {"max_rows_per_file": 3},
        {"approximate_bytes_per_file": 100},
        {"key": "key"},
        {"key": {"odd": pl.col("n") % 2, "name": pl.col("key")}, "max_rows_per_file": 2},
        {"key": "key", "include_key": False},
    ],
    ids=lambda layout: "+".join(layout),
)
def test_reading_back_gives_what_it_gives_after_plain_polars(tmp_path, layout, heights):
    plain, ranks = tmp_path / "plain", tmp_path / "ranks"
    TABLE.lazy().sink_parquet(pl.PartitionBy(plain, **layout))
    sink("sink_parquet", pl.PartitionBy(ranks, **layout), heights=heights)
    assert sorted(tmp_path.iterdir()) == [plain, ranks]
    assert directories(ranks) == directories(plain)
    assert_frame_equal(pl.scan_parquet(ranks).collect(), pl.scan_parquet(plain).collect())
    sizes = [len(pl.read_parquet(part)) for part in ranks.rglob("*.parquet")]
    assert 0 < min(sizes) <= max(sizes) <= layout.get("max_rows_per_file", len(TABLE))


def test_every_rank_writes_its_own_rows_and_rank_0_reports_them(tmp_path):
    reports = []
    target = pl.PartitionBy(tmp_path, max_rows_per_file=5)
    sink("sink_parquet", target, sinked_paths_callback=reports.append)
    (report,) = reports
    assert [each.num_rows for each in report.paths] == [5, 2, 2, 5, 5, 1]
    assert [each.path for each in report.paths] == [f"{tmp_path}/{n:08x}.parquet" for n in range(6)]
    assert all(each.num_bytes == Path(each.path).stat().st_size for each in report.paths)


@pytest.mark.parametrize("method", ["sink_parquet", "sink_ipc", "sink_csv", "sink_ndjson"])
@pytest.mark.parametrize(
    ("table", "layout"),
    [
        (TABLE.clear(), {"key": "key"}),
        (TABLE.clear(), {"max_rows_per_file": 2}),
        (TABLE, {"key": "n"}),
    ],
)
def test_the_same_files_as_plain_polars(tmp_path, method, table, layout):
    getattr(table.lazy(), method)(pl.PartitionBy(tmp_path / "plain", **layout))
    sink(method, pl.PartitionBy(tmp_path / "ranks", **layout), table)
    assert contents(tmp_path / "ranks") == contents(tmp_path / "plain")


def by_key(part):
    return f"k{part.partition_keys.item()}/part-{part.index_in_partition}.csv"


@pytest.mark.parametrize("max_rows", [None, 3])
def test_a_provider_with_keys_names_the_same_files_as_in_plain_polars(tmp_path, max_rows):
    layout = {"key": pl.col("n") % 3, "file_path_provider": by_key, "max_rows_per_file": max_rows}
    TABLE.lazy().sink_csv(pl.PartitionBy(tmp_path / "plain", **layout))
    sink("sink_csv", pl.PartitionBy(tmp_path / "ranks", **layout))
    assert contents(tmp_path / "ranks") == contents(tmp_path / "plain")


def numbered(base, rows):
    def provider(part):
        return base / f"part-{part.index_in_partition:02}.csv"

    return pl.PartitionBy(base, file_path_provider=provider, max_rows_per_file=rows)


def test_a_provider_without_keys_counts_through_the_ranks(tmp_path):
    sink("sink_csv", numbered(tmp_path, 5))
    assert sorted(contents(tmp_path)) == [f"part-{n:02}.csv" for n in range(6)]
    assert_frame_equal(pl.read_csv(tmp_path / "*.csv"), TABLE)


def test_a_provider_may_return_file_objects(tmp_path):
    def written(table, **options):
        files = {}

        def provider(part):
            return files.setdefault(part.partition_keys.item(), io.StringIO())

        table.sink_csv(pl.PartitionBy(tmp_path, key="key", file_path_provider=provider), **options)
        return {key: file.getvalue() for key, file in files.items()}

    by_rank = on_ranks(lambda engine: written(spread(engine), engine=engine))
    assert by_rank == [written(TABLE.lazy()), {}, {}]
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("same.csv", ValueError, "for two parts"),
        ("../out.csv", pl.exceptions.ComputeError, "parent dir"),
        ("{}/elsewhere.csv", pl.exceptions.ComputeError, "does not start with base path"),
    ],
)
def test_a_provider_with_bad_paths(tmp_path, path, error, message):
    target = pl.PartitionBy(
        tmp_path / "out", key="key", file_path_provider=lambda _: path.format(tmp_path)
    )
    fails_cleanly(
        tmp_path, lambda engine: spread(engine).sink_csv(target, engine=engine), error, message
    )


@pytest.mark.parametrize("key", [None, "key"])
def test_a_smaller_run_removes_old_parts_and_nothing_else(tmp_path, key):
    TABLE.lazy().sink_csv(pl.PartitionBy(tmp_path, key=key, max_rows_per_file=1))
    others = ["notes.csv", "00000063.parquet", "0000000.csv", "archive/00000063.csv"]
    (tmp_path / "archive").mkdir()
    for name in others:
        (tmp_path / name).write_text("mine")
    sink("sink_csv", pl.PartitionBy(tmp_path, key=key, max_rows_per_file=9), TABLE.head(9))
    for name in others:
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
    found = pl.read_csv(tmp_path / "**/*.csv", schema=TABLE.schema)
    assert_frame_equal(found, TABLE.head(9), check_row_order=key is None)


@pytest.mark.parametrize("layout", [{"key": "n"}, {"key": ["key", "n"]}, {"max_rows_per_file": 5}])
def test_partitions_by_other_keys_are_neither_mixed_in_nor_deleted(tmp_path, layout):
    TABLE.lazy().sink_csv(pl.PartitionBy(tmp_path / "out", key="key"))
    target = pl.PartitionBy(tmp_path / "out", **layout)
    fails_cleanly(
        tmp_path,
        lambda engine: spread(engine).filter(key="a").sink_csv(target, engine=engine),
        FileExistsError,
        "earlier run",
    )


def test_old_parts_of_a_provider_are_an_error_and_other_files_a_warning(tmp_path):
    TABLE.lazy().sink_csv(numbered(tmp_path / "out", 1))
    target = numbered(tmp_path / "out", 5)
    fails_cleanly(
        tmp_path,
        lambda engine: spread(engine).sink_csv(target, engine=engine),
        FileExistsError,
        "part-06.csv",
    )
    (tmp_path / "notes.csv").write_text("mine")
    with pytest.warns(UserWarning, match="notes.csv"):
        sink("sink_csv", numbered(tmp_path, 5))
    assert (tmp_path / "notes.csv").read_text() == "mine"


def test_it_may_overwrite_its_own_input(tmp_path):
    TABLE.lazy().sink_parquet(pl.PartitionBy(tmp_path, max_rows_per_file=2))
    target = pl.PartitionBy(tmp_path, max_rows_per_file=10)
    on_ranks(lambda engine: pl.scan_parquet(tmp_path).reverse().sink_parquet(target, engine=engine))
    assert_frame_equal(pl.read_parquet(tmp_path), TABLE.reverse())


def test_a_rank_on_another_file_system(tmp_path, monkeypatch):
    writing = LocalStaging.writing

    def unseen_by_rank_2(staging, name):
        elsewhere = replace(staging, path=str(tmp_path / "not mounted" / "staging"))
        return writing(elsewhere if name.endswith("-2") else staging, name)

    monkeypatch.setattr(LocalStaging, "writing", unseen_by_rank_2)
    target = pl.PartitionBy(tmp_path / "out", key="key")
    fails_cleanly(
        tmp_path,
        lambda engine: spread(engine).sink_csv(target, engine=engine),
        spmd.SPMDError,
        "rank 2 does not see",
    )
    at, unseen = Staging.at, str(tmp_path / "not mounted" / "staging")
    monkeypatch.setattr(Staging, "at", lambda target, _, holder: at(target, unseen, holder))
    sink("sink_csv", tmp_path / "single.csv")
    assert contents(tmp_path) == {"single.csv": TABLE.write_csv().encode()}


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux")
def test_a_late_writer_cannot_bring_the_staging_directory_back(tmp_path):
    (tmp_path / "staging").mkdir()
    with LocalStaging(None, str(tmp_path / "staging"), None).writing("0") as path:
        shutil.rmtree(tmp_path / "staging")
        with pytest.raises(FileNotFoundError):
            TABLE.lazy().sink_csv(pl.PartitionBy(path, key="key"))
    assert contents(tmp_path) == {}
