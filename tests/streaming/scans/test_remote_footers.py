"""Parquet in object storage is weighed and placed by its footers, as local files are."""

import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans import footers
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.storage.credentials import CloudOptions
from tests.streaming.scans.support import heights, table
from tests.support.ranks import on_ranks

c = pl.col


def object_at(served, key, tag="any"):
    config = {name.removeprefix("aws_"): each for name, each in served.storage_options.items()}
    del config["allow_http"]
    size = served.path(key).stat().st_size
    return File(f"{served.url}/{key}", size, etag=tag, options=CloudOptions(config))


@pytest.mark.parametrize(("row_groups", "requests"), [(4, 1), (500, 2)])
def test_a_footer_is_fetched_alone_and_once_for_each_version(served, row_groups, requests):
    rows = pl.select(pl.int_range(100_000).hash(seed).alias(str(seed)) for seed in range(3))
    rows.write_parquet(served.path("t"), row_group_size=100_000 // row_groups)
    for tag, expected in [("first", requests), ("first", 0), ("second", requests)]:
        file = object_at(served, "t", tag)
        assert footers.footer_of(file).num_row_groups == row_groups
        made = served.take_requests()
        assert len(made) == expected
        assert sum(each.length for each in made) < file.size / 8


def test_a_failed_request_is_not_taken_for_a_file_without_a_footer(served):
    served.path("t").write_bytes(b"not Parquet")
    assert footers.footer_of(object_at(served, "t")) is None
    gone = object_at(served, "t", "other")
    served.path("t").unlink()
    with pytest.raises(FileNotFoundError):
        footers.footer_of(gone)


def test_row_groups_that_a_filter_skips_do_not_count(served):
    table(120).write_parquet(served.path("t.parquet"), row_group_size=10)
    assert heights(served.scan(pl.scan_parquet, "t.parquet").filter(c("id") >= 90)) == [10] * 3


def test_the_ranks_divide_the_footers_of_many_files(served, monkeypatch):
    for number in range(40):
        table(10, 1000 + 10 * number).write_parquet(served.path(f"t/{number:02}.parquet"))
    read, original = [], footers._read
    monkeypatch.setattr(footers, "_read", lambda file: read.append(file.path) or original(file))
    monkeypatch.setattr(footers, "remembered", lambda _files, _question, find, _size: find())
    query = served.scan(pl.scan_parquet, "t/").filter(c("id") >= 1280)
    assert heights(query, 4) == [30] * 4
    # Each rank also looks at the first file, and at those in which its partition may end.
    assert 40 <= len(read) <= 40 + 4 * 3


def test_sorted_objects_are_joined_in_place(served):
    for name in "ab":
        table(120).write_parquet(served.path(f"{name}.parquet"), row_group_size=10)
    left, right = (served.scan(pl.scan_parquet, f"{name}.parquet") for name in "ab")
    query = left.join(right, on="id")
    parts = on_ranks(lambda engine: engine.collect_local(query), 3, "by range")
    assert_frame_equal(pl.concat(parts), query.collect(), check_row_order=False)
    assert [(part["id"].min(), part["id"].max()) for part in parts] == [
        (0, 39),
        (40, 79),
        (80, 119),
    ]


def test_small_tables_are_fetched_before_their_turn(served, monkeypatch):
    for name in "abc":
        table(30).write_parquet(served.path(f"{name}.parquet"), row_group_size=10)
    a, b, last = (served.scan(pl.scan_parquet, f"{name}.parquet") for name in "abc")
    query = a.filter(c("id") < 20).join(b.select("id"), on="id").join(last, on="id", how="semi")
    expected, execute = query.sort("id").collect(), FileScan.execute
    collect, fetched = ExecutionContext.collect, [threading.Semaphore(0) for _ in range(2)]

    def counting(context, frame):
        rows = collect(context, frame)
        if threading.current_thread().name == "spmd-prefetch":
            fetched[context.rank].release()
        return rows

    def waiting(scan, context):
        """No scan has its turn until all three have been read."""
        own = fetched[context.rank]
        assert all(own.acquire(timeout=10) for _ in range(3))
        own.release(3)
        return execute(scan, context)

    monkeypatch.setattr(ExecutionContext, "collect", counting)
    monkeypatch.setattr(FileScan, "execute", waiting)
    for rows in on_ranks(lambda engine: query.sort("id").collect(engine=engine), 2):
        assert_frame_equal(rows, expected)
