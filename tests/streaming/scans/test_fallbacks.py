"""Sources that rank 0 reads alone: the answer is right, and the user is told."""

import polars as pl
import pytest
from polars.io.plugins import register_io_source

import polars_spmd as spmd
from polars_spmd.streaming.translate import scan_options
from tests.streaming.scans.support import heights, table
from tests.support.ranks import on_ranks


def check_reported(query, reason):
    with pytest.raises(spmd.FallbackError, match=reason):
        on_ranks(lambda engine: query.collect(engine=engine))
    assert all(heights(query, fallback="silent"))
    assert sum(heights(query.filter(pl.col("id") < 6).select("name"), fallback="silent")) > 0


def recording_source(requests):
    def read(columns, predicate, limit, _batch_size):
        requests.append((columns, predicate is not None, limit))
        rows = table(30).head(limit or 30).select(columns or pl.all())
        yield rows if predicate is None else rows.filter(predicate)

    return register_io_source(read, schema=table(0).schema)


def test_a_python_source():
    check_reported(recording_source([]), "Python source")


def test_a_python_source_is_asked_once_and_only_for_what_is_needed():
    requests = []
    source = recording_source(requests)
    for query in (source.select("id").head(4), source.filter(pl.col("id") > 3).select("id")):
        on_ranks(lambda engine, query=query: query.collect(engine=engine), fallback="silent")
    assert requests == [(["id"], False, 4), (["id"], True, None)]


def test_an_open_file(tmp_path):
    table(30).write_parquet(tmp_path / "a")
    with open(tmp_path / "a", "rb") as stream:
        check_reported(pl.scan_parquet(stream), "open file")


def test_a_delta_table_beside_what_polars_cannot_serialise(tmp_path):
    table(30).write_delta(tmp_path / "delta")
    table(30).write_parquet(tmp_path / "a")
    unreadable = table(30).with_columns(pl.Series("none", [[]] * 30, pl.Array(pl.Int8, 0)))
    with open(tmp_path / "a", "rb") as stream:
        for other in (pl.scan_parquet(stream), unreadable.lazy()):
            query = pl.scan_delta(tmp_path / "delta").join(other, on="id").sort("id")
            assert sum(heights(query, fallback="silent")) == 30


def test_an_option_that_only_table_formats_set(tmp_path):
    table(30).write_parquet(tmp_path / "a")
    check_reported(pl.scan_parquet(tmp_path / "a", _row_count=(30, 0)), "row_count is not known")


def test_an_unknown_option_or_format(tmp_path, monkeypatch):
    table(30).write_csv(tmp_path / "a")
    query = pl.scan_csv(tmp_path / "a")
    forgotten = scan_options._CSV_PARSING.replace("decimal_comma", "")
    monkeypatch.setattr(scan_options, "_CSV_PARSING", forgotten)
    check_reported(query, "decimal_comma is not known")
    monkeypatch.delitem(scan_options._BY_FORMAT, "Csv")
    check_reported(query, "format is not known")


def test_a_directory_above_a_hive_table_that_is_named_like_a_column(tmp_path):
    table(30).write_parquet(tmp_path / "id=7" / "sales", partition_by="name", mkdir=True)
    check_reported(pl.scan_parquet(tmp_path / "id=7" / "sales"), "directory above")
