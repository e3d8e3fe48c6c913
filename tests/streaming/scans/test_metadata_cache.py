"""What is remembered between queries is used again, and never for a file that has changed."""

import os

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.operators import statistics
from polars_spmd.streaming.scans import footers, metadata_cache
from polars_spmd.streaming.scans.files import File
from tests.support.ranks import on_ranks

c = pl.col
ROWS = pl.select(v=pl.int_range(3000)).with_columns(k=c("v") % 9)


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(metadata_cache, "_SETTLED_NS", 0)


def check(path, least=0):
    query = pl.scan_parquet(path).filter(c("v") >= least).group_by("k").agg(pl.all().sum())
    for answer in on_ranks(lambda engine: query.collect(engine=engine), 3, "sampled"):
        assert_frame_equal(answer, query.collect(), check_row_order=False)


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a: calls.append(1) or function(*a))
    return calls


def test_another_query_reads_no_footer_and_no_sample_of_its_keys(tmp_path, monkeypatch, settled):
    ROWS.write_parquet(tmp_path / "t", row_group_size=100)
    reads = counting(monkeypatch, footers, "_read")
    samples = counting(monkeypatch, statistics, "summarize")
    check(tmp_path / "t")
    assert reads
    assert samples
    reads.clear()
    samples.clear()
    check(tmp_path / "t", least=-5)
    assert not reads
    assert not samples


@pytest.mark.parametrize("later", [ROWS.reverse(), ROWS.head(7), ROWS.with_columns(w=1.5)])
def test_a_file_that_is_rewritten_with_its_old_time_is_read_anew(tmp_path, settled, later):
    path = tmp_path / "t"
    ROWS.write_parquet(path, row_group_size=100)
    before = path.stat()
    check(path)
    with path.open("r+b") as file:  # The inode stays.
        file.truncate()
        later.write_parquet(file, row_group_size=100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(path)


def test_one_relative_path_in_two_folders_names_two_files(tmp_path, monkeypatch, settled):
    for name, rows in [("a", ROWS), ("b", ROWS.with_columns(w=c("v") * 2))]:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        rows.write_parquet("t")
        check("t")


@pytest.mark.filterwarnings("ignore:.*xtension")
def test_a_scan_follows_the_extension_types_that_are_registered(tmp_path, settled):
    ROWS.with_columns(c("v").ext.to(pl.Extension("test.cached", pl.Int64))).write_parquet(
        tmp_path / "t"
    )

    def dtypes():
        return on_ranks(lambda e: pl.scan_parquet(tmp_path / "t").collect(engine=e).dtypes, 1)[0]

    assert dtypes() == pl.read_parquet(tmp_path / "t").dtypes
    pl.register_extension_type("test.cached", as_storage=True)
    try:
        assert dtypes() == [pl.Int64, pl.Int64]
    finally:
        pl.unregister_extension_type("test.cached")


def test_nothing_is_kept_of_a_file_that_has_just_changed(tmp_path):
    (tmp_path / "t").write_bytes(b"x")
    files = [File.at(str(tmp_path / "t"))]
    assert [metadata_cache.remembered(files, "n", lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_an_object_is_known_by_its_etag():
    def ask(etag, answer):
        return metadata_cache.remembered([File("s3://b/t", etag=etag)], "n", lambda: answer)

    assert [ask("a", 1), ask("a", 2), ask("b", 3), ask(None, 4), ask(None, 5)] == [1, 1, 3, 4, 5]


def test_the_oldest_answers_make_room():
    def ask(number, answer):
        files = [File("s3://b/t", etag="a")]
        size = metadata_cache._CAPACITY // 5
        return metadata_cache.remembered(files, number, lambda: answer, lambda _: size)

    for number in range(6):
        ask(number, "first")
    assert (ask(5, "second"), ask(0, "second")) == ("first", "second")
