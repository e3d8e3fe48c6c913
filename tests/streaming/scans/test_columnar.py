"""Parquet and IPC scans."""

import datetime
import decimal
import io

import polars as pl
import pyarrow.parquet
import pytest

from polars_spmd.streaming.scans.operator import FileScan
from tests.streaming.scans.support import (
    assert_spread,
    fragment_of_each_rank,
    heights,
    shares,
    table,
)

FORMATS = {
    "parquet": (
        lambda frame, path: frame.write_parquet(path, row_group_size=10),
        pl.scan_parquet,
    ),
    "ipc": (
        lambda frame, path: frame.write_ipc(path, record_batch_size=10, compression="zstd"),
        pl.scan_ipc,
    ),
}
both_formats = pytest.mark.parametrize(("write", "scan"), FORMATS.values(), ids=FORMATS)
write_parquet = FORMATS["parquet"][0]


def write_files(write, folder, frames):
    """`frames` gives the rows for each path under `folder`."""
    for name, frame in frames.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(frame, folder / name)
    return folder


def numbered(*sizes):
    return {f"{at:04}.data": table(rows, sum(sizes[:at])) for at, rows in enumerate(sizes)}


@both_formats
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("sizes", [[0], [2], [90], [3, 0, 80], [0, 0, 5, 0, 60, 1, 0], [4] * 23])
def test_shares_make_up_the_table(tmp_path, write, scan, sizes, ranks):
    write_files(write, tmp_path, numbered(*sizes))
    assert sum(heights(scan(tmp_path / "*.data"), ranks)) == sum(sizes)


def test_parquet_is_cut_between_row_groups(tmp_path):
    write_parquet(table(100), tmp_path / "a")
    assert heights(pl.scan_parquet(tmp_path / "a")) == [30, 40, 30]


def test_a_row_group_is_cut_rather_than_leave_ranks_idle(tmp_path):
    table(9000).write_parquet(tmp_path / "a")
    assert min(heights(pl.scan_parquet(tmp_path / "a"), strategy="unforced")) > 2900


@both_formats
def test_a_tiny_table_stays_on_rank_0(tmp_path, write, scan):
    write_files(write, tmp_path, numbered(*[10] * 6))
    assert heights(scan(tmp_path), strategy="unforced") == [60, 0, 0]


@both_formats
@pytest.mark.parametrize(
    "options",
    [
        {"n_rows": 0},
        {"n_rows": 37},
        {"n_rows": 1000},
        {"row_index_name": "at", "row_index_offset": 5},
        {"row_index_name": "at", "n_rows": 61, "include_file_paths": "file"},
    ],
    ids=str,
)
def test_positions_and_paths(tmp_path, write, scan, options):
    query = scan(write_files(write, tmp_path, numbered(25, 0, 40, 7)), **options)
    assert sum(heights(query)) == min(72, options.get("n_rows", 72))
    shares(query.filter(pl.col("id") > 30))
    shares(query.select(pl.first()))
    shares(query.select(pl.len()))
    shares(query.slice(20, 30))
    shares(query, strategy="unforced")


def test_a_long_head_is_shared_evenly(tmp_path):
    write_parquet(table(300), tmp_path / "a")
    assert heights(pl.scan_parquet(tmp_path / "a").head(90)) == [30, 30, 30]


@both_formats
def test_a_short_head_opens_no_later_file(tmp_path, write, scan):
    write_files(write, tmp_path, numbered(5000))
    for number in range(1, 40):
        (tmp_path / f"{number:04}.data").write_bytes(b"broken" * 10_000)
    assert heights(scan(tmp_path).head(5), strategy="unforced") == [5, 0, 0]


@both_formats
def test_buffers(write, scan):
    buffers = [io.BytesIO(), io.BytesIO()]
    for buffer in buffers:
        write(table(45), buffer)
    contents = [buffer.getvalue() for buffer in buffers]
    assert_spread(scan(contents[0]))
    assert_spread(scan(contents, include_file_paths="file", row_index_name="at"))


@both_formats
def test_names_that_look_like_globs(tmp_path, write, scan):
    write_files(
        write, tmp_path, {"a[1].data": table(30), "b*.data": table(30), "_x.data": table(3)}
    )
    assert_spread(scan(tmp_path))
    assert_spread(scan([tmp_path / "b*.data", tmp_path / "a[1].data"], glob=False))
    assert_spread(scan((tmp_path / "_x.data").as_uri()))


def test_hidden_files(tmp_path):
    write_files(write_parquet, tmp_path, {"_a.data": table(5), "b.data": table(30)})
    assert sum(heights(pl.scan_parquet(tmp_path, hidden_file_prefix="_"))) == 30


@both_formats
def test_hive_keys_have_the_types_of_the_whole_scan(tmp_path, write, scan):
    keys = ["1", "2", "__HIVE_DEFAULT_PARTITION__", "a%20b"]
    frames = {f"key={key}/day=2024-01-0{at + 1}/a": table(30) for at, key in enumerate(keys)}
    folder = write_files(write, tmp_path / "outer=1" / "sales", frames)
    assert shares(scan(folder), 4)[0].schema["key"] == pl.String
    assert_spread(scan(folder, try_parse_hive_dates=False))
    assert_spread(scan(folder, hive_schema={"key": pl.Categorical, "day": pl.Datetime("ms")}))
    assert_spread(scan(folder, hive_partitioning=False))
    assert_spread(scan(folder / "**" / "a", hive_partitioning=True))
    assert_spread(scan(folder, row_index_name="at").filter(pl.col("key").is_in(["1", "a b"])), 2)


def test_hive_keys_that_the_files_hold_too(tmp_path):
    table(70).write_parquet(tmp_path, partition_by="name")
    assert_spread(pl.scan_parquet(tmp_path))


@both_formats
@pytest.mark.parametrize(("key", "expected"), [(7, [10, 10, 10]), (99, [0, 0, 0])])
def test_a_filter_on_a_hive_key_spreads_what_is_left(tmp_path, write, scan, key, expected):
    write_files(write, tmp_path, {f"key={key}/a": table(30) for key in range(9)})
    assert heights(scan(tmp_path).filter(pl.col("key") == key)) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    "condition",
    [
        pl.col("id") >= 540,
        pl.lit(60) > pl.col("id"),
        pl.col("id").is_between(100, 159),
        pl.col("id").is_in(list(range(200, 260))),
        (pl.col("id") < 30) | (pl.col("id") >= 570),
        (pl.col("day") >= datetime.date(1971, 6, 25)) & pl.col("name").str.starts_with("n"),
        pl.col("amount") < decimal.Decimal("60.00"),
    ],
    ids=str,
)
@pytest.mark.parametrize("files", [1, 20])
def test_a_filter_on_a_sorted_column_spreads_what_is_left(tmp_path, condition, files):
    rows = table(600).with_columns(
        day=pl.col("id").cast(pl.Date), amount=pl.col("id").cast(pl.Decimal(15, 2))
    )
    for at, part in enumerate(rows.iter_slices(600 // files)):
        write_parquet(part, tmp_path / f"{at:02}")
    assert heights(pl.scan_parquet(tmp_path).filter(condition), 2) == [30, 30]


def test_no_rank_reads_every_footer(tmp_path, monkeypatch):
    write_files(write_parquet, tmp_path, numbered(*[20] * 300))
    opened, original = [], pyarrow.parquet.ParquetFile
    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", lambda p: opened.append(p) or original(p))
    assert min(heights(pl.scan_parquet(tmp_path), strategy="unforced")) > 1800
    assert 0 < len(opened) < 10


def test_files_with_other_columns_and_types(tmp_path):
    narrow = table(30).select(pl.col("id").cast(pl.Int16), "price", extra=1)
    write_files(write_parquet, tmp_path, {"a": table(30), "b": narrow, "c": narrow})
    options = {
        "missing_columns": "insert",
        "extra_columns": "ignore",
        "cast_options": pl.ScanCastOptions(integer_cast="upcast"),
    }
    assert_spread(pl.scan_parquet(tmp_path, **options), 4)
    assert_spread(pl.scan_parquet(tmp_path, schema={"id": pl.Int64, "new": pl.Date}, **options))
    with pytest.raises((pl.exceptions.SchemaError, pl.exceptions.ColumnNotFoundError)):
        shares(pl.scan_parquet(tmp_path))


@both_formats
def test_later_files_with_columns_in_another_order_or_all_null(tmp_path, write, scan):
    odd = table(30).select("price", pl.lit(None).alias("name"), "id")
    assert_spread(scan(write_files(write, tmp_path, {"a": table(30), "b": odd, "c": odd})))


def test_a_glob_without_files(tmp_path):
    assert heights(pl.scan_parquet(tmp_path / "*.x", schema={"a": pl.Int8})) == [0, 0, 0]


def test_filter_and_projection_reach_each_ranks_scan(tmp_path, monkeypatch):
    table(20_000).write_parquet(tmp_path / "a", row_group_size=1000)
    query = pl.scan_parquet(tmp_path / "a").filter(pl.col("name") == "n3").select("id")
    for plan in fragment_of_each_rank(query, monkeypatch):
        assert "PROJECT 2/3 COLUMNS" in plan
        assert "SELECTION" in plan
        assert "FILTER" not in plan


@pytest.mark.skipif(pl.__version__.startswith("1."), reason="Polars 1 has no run-time filters")
def test_a_join_filter_reaches_a_share_of_several_files(tmp_path, monkeypatch):
    for at in range(3):
        rows = pl.select(id=pl.int_range(2_000_000))  # Polars does not filter small scans so.
        rows.write_parquet(tmp_path / f"{at}.data", compression="uncompressed")
    table(10).write_parquet(tmp_path / "few")
    frames, joined = [], FileScan._joined
    monkeypatch.setattr(FileScan, "_joined", lambda *a: frames.append(joined(*a)) or joined(*a))
    assert heights(pl.scan_parquet(tmp_path / "*.data").select(pl.len()), 2) == [1, 0]
    few = pl.scan_parquet(tmp_path / "few").filter(pl.col("id") < 5)
    plans = [frame.join(few, on="id").explain(engine="streaming") for frame in frames]
    assert [plan.count("dynamic_predicate") for plan in plans] == [2, 2]


@pytest.mark.skipif(pl.__version__.startswith("1."), reason="Polars 1 has no encryption")
def test_encrypted_parquet(tmp_path):
    key = b"made-up-16-bytes"
    for name in "ab":
        encryption = pl.ParquetEncryptionProperties(footer_key=key)
        table(30).write_parquet(tmp_path / name, encryption=encryption)
    query = pl.scan_parquet(tmp_path, decryption=pl.ParquetDecryptionProperties(footer_key=key))
    assert heights(query) == pytest.approx([20, 20, 20], abs=1)


def test_a_file_url_is_local_and_its_partitions_may_be_percent_encoded(tmp_path):
    table = pl.DataFrame({"n": range(6), "key": ["a b", "c/d"] * 3})
    table.lazy().sink_parquet(pl.PartitionBy(tmp_path, key="key"))
    shares(pl.scan_parquet(f"{tmp_path.as_uri()}/*/*.parquet"))
