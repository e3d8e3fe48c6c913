"""CSV, NDJSON and line scans."""

import gzip
import json
import zlib

import polars as pl
import pyarrow
import pytest

from polars_spmd.streaming.scans.records import Records
from tests.streaming.scans.support import assert_spread, heights, shares, table
from tests.support.ranks import on_ranks

FORMATS = {
    "csv": (lambda frame: frame.write_csv().encode(), pl.scan_csv),
    "ndjson": (lambda frame: frame.write_ndjson().encode(), pl.scan_ndjson),
    "lines": (lambda frame: frame.write_csv(include_header=False).encode(), pl.scan_lines),
}
all_formats = pytest.mark.parametrize(("encode", "scan"), FORMATS.values(), ids=FORMATS)
ROWS = "".join(f"{number},n{number},{number}.5\n" for number in range(12))
PLAIN = f"id,name,price\n{ROWS}"


def saved(folder, *contents):
    paths = [folder / f"{at:03}.txt" for at in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


@all_formats
@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("sizes", [[1], [20], [3, 20, 1], [2] * 11])
def test_shares_make_up_the_table(tmp_path, encode, scan, sizes, ranks):
    saved(tmp_path, *(encode(table(rows, 100 * at)) for at, rows in enumerate(sizes)))
    assert sum(heights(scan(tmp_path / "*.txt"), ranks)) == sum(sizes)


@all_formats
def test_a_large_file_is_shared_evenly_and_a_tiny_one_is_not(tmp_path, encode, scan):
    large, tiny = saved(tmp_path, encode(table(240_000, 100_000)), encode(table(50)))
    assert heights(scan(large), 2, "unforced") == pytest.approx([120_000] * 2, rel=0.05)
    assert heights(scan(tiny), 2, "unforced") == [50, 0]
    assert sum(heights(scan(large, n_rows=100_001, row_index_name="at"), 2, "unforced")) == 100_001


@all_formats
@pytest.mark.parametrize(
    "options",
    [{"n_rows": 0}, {"n_rows": 17}, {"row_index_name": "at", "include_file_paths": "file"}],
    ids=str,
)
def test_positions_and_paths(tmp_path, encode, scan, options):
    query = scan(saved(tmp_path, encode(table(12)), encode(table(15))), **options)
    assert sum(heights(query)) == options.get("n_rows", 27)
    shares(query.select(pl.first()))
    shares(query.select(pl.last()).tail(4))
    shares(query.select(pl.len()))
    shares(query.filter(pl.last().cast(pl.String).str.contains("1")).head(6))


@all_formats
def test_buffers(encode, scan):
    assert_spread(scan(encode(table(12))))
    assert_spread(scan([encode(table(4))] * 4, include_file_paths="file"))


@all_formats
@pytest.mark.parametrize(
    "compress", [gzip.compress, zlib.compress, lambda text: pyarrow.compress(text, "zstd", True)]
)
def test_compressed_files_go_to_one_rank_each(tmp_path, encode, scan, compress):
    paths = saved(tmp_path, *[compress(encode(table(10)))] * 3)
    assert heights(scan(paths, row_index_name="at")) == [10, 10, 10]
    assert sorted(heights(scan(paths[0]))) == [0, 0, 10]


def test_a_short_head_looks_at_no_byte_range(tmp_path, monkeypatch):
    (path,) = saved(tmp_path, table(20_000).write_csv())
    monkeypatch.delattr(Records, "quoting_at")
    for query in (pl.scan_csv(path, n_rows=5), pl.scan_csv(path).with_columns(a=1).head(5)):
        assert heights(query, strategy="unforced") == [5, 0, 0]


CSV_CASES = {
    "no final line end": (PLAIN.rstrip(), {}),
    "byte-order mark and CRLF": ("\ufeff" + PLAIN.replace("\n", "\r\n"), {}),
    "CR": (PLAIN.replace("\n", "\r"), {"eol_char": "\r"}),
    "semicolons": (
        PLAIN.replace(",", ";").replace(".", ","),
        {"separator": ";", "decimal_comma": True},
    ),
    "title rows": (f'\n"Sales\n2024"\nby shop\n{PLAIN}', {"skip_rows": 2}),
    "title with an open quote": (f'5" disks\n{PLAIN}', {"skip_lines": 1}),
    "units under the header": (f"id,name,price\n-,-,EUR\n{ROWS}", {"skip_rows_after_header": 1}),
    "comments with quotes": (
        '\ufeff// 5" disks\n' + PLAIN.replace("\n", '\n// say "\n'),
        {"comment_prefix": "//"},
    ),
    "comment marks in a field": ("a,b\n" + '1,"x\n#y"\n#"\n' * 9, {"comment_prefix": "#"}),
    "blank lines": (PLAIN.replace("\n", "\n\n"), {}),
    "fields that look like rows": ("a,b\n" + '1,"x\n2,y\n3,""z""\n"\n' * 9, {}),
    "another quote": ("a,b\n" + "1,'x\n\"'\n" * 9, {"quote_char": "'"}),
    "no quoting": ("a,b\n" + '1,"x\n' * 9, {"quote_char": None}),
    "no header": (ROWS, {"has_header": False}),
    "rows that start like zlib": ("a\n" + "x^2\n" * 9, {}),
    "rows that start with a mark": ("a\n" + "\ufeffb\n" * 9, {"has_header": False}),
    "short rows": ("1,2,3\n" + "4\n" * 12, {"has_header": False}),
    "a short first row": ("1\n" + "2,3\n" * 20, {"has_header": False}),
    "long rows": ("a,b\n" + "1,2,3\n" * 9, {"truncate_ragged_lines": True}),
    "equal names": (f"a,a,a\n{ROWS}", {}),
    "new names": (PLAIN, {"new_columns": ["x", "y", "z"], "schema_overrides": {"x": pl.Int8}}),
    "changed names": (PLAIN, {"with_column_names": lambda names: [n.upper() for n in names]}),
    "types by position": (PLAIN, {"schema_overrides": [pl.UInt8, pl.Categorical, pl.Float32]}),
    "a schema": (PLAIN, {"schema": {"id": pl.Int8, "name": pl.String, "price": pl.Decimal(9, 2)}}),
    "no inference": (PLAIN, {"infer_schema": False}),
    "a late float": ("a\n" + "1\n" * 150 + "2.5\n", {"infer_schema_length": None}),
    "an early string": ("a\nx\n" + "01\n" * 12, {}),
    "null values": (PLAIN, {"null_values": ["n3", "11"]}),
    "null values by column": (PLAIN, {"null_values": {"name": "n9"}}),
    "empty strings": ("a,b\n" + "1,\n2,x\n" * 6, {"empty_string_is_null": False}),
    "dates": ("a,b\n" + "2024-01-31,2024-01-31T10:00:00\n" * 9, {"try_parse_dates": True}),
    "bad values": ("a\n1\n" + "x\n2\n" * 6, {"infer_schema_length": 1, "ignore_errors": True}),
    "bad bytes": (b"a\n" + b"caf\xe9\n" * 9, {"encoding": "utf8-lossy"}),
}


@pytest.mark.parametrize(("text", "options"), CSV_CASES.values(), ids=CSV_CASES)
def test_csv_as_people_save_it(tmp_path, text, options):
    paths = saved(tmp_path, text, text, text)
    assert_spread(pl.scan_csv(paths[0], **options))
    assert_spread(pl.scan_csv(paths, row_index_name="at", **options), 2)


def test_a_field_that_is_longer_than_a_share(tmp_path):
    (path,) = saved(tmp_path, 'a,b\n1,x\n2,"' + "long\n" * 3000 + '"\n3,y\n')
    assert heights(pl.scan_csv(path), 4) == [2, 0, 0, 1]


@pytest.mark.parametrize("text", ["", "a,b", "a,b\n"])
def test_csv_without_rows(tmp_path, text):
    assert heights(pl.scan_csv(saved(tmp_path, text), raise_if_empty=False)) == [0, 0, 0]


def test_csv_files_share_one_schema(tmp_path):
    paths = saved(tmp_path, "a,b\n1,2\n", "a,b\n1.5,x\n", "a,b\n3,4\n")
    assert shares(pl.scan_csv(paths))[0].schema == {"a": pl.Float64, "b": pl.String}


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_csv_files_with_other_columns(tmp_path, ranks):
    paths = saved(tmp_path, "a,b\n" + "1,2\n" * 4, "b,a\n" + "3,4\n" * 4, "c\n" + "x\n" * 8)
    assert sum(heights(pl.scan_csv(paths, missing_columns="insert"), ranks)) == 16
    assert sum(heights(pl.scan_csv(paths[:2], infer_schema_files=1), ranks)) == 8
    with pytest.raises(pl.exceptions.PolarsError):
        on_ranks(lambda engine: pl.scan_csv(paths, infer_schema_files=1).collect(engine=engine))


def test_a_bad_value_names_the_file_and_the_rank(tmp_path):
    (path,) = saved(tmp_path, "a\n" + "1\n" * 120 + "oops\n")
    with pytest.raises(pl.exceptions.ComputeError, match="oops") as caught:
        on_ranks(lambda engine: pl.scan_csv(path).collect(engine=engine))
    assert str(path) in str(caught.value)
    assert "rank 2" in caught.value.__notes__[0]
    assert sum(heights(pl.scan_csv(path).select(pl.len()))) == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"infer_schema_length": 1, "ignore_errors": True},
        {"schema": {"a": pl.Float32, "z": pl.String}},
        {"schema_overrides": {"a": pl.Int32}, "batch_size": 2, "low_memory": True},
    ],
    ids=str,
)
def test_ndjson_with_uneven_objects_and_blank_lines(tmp_path, options):
    rows = [{"a": 1, "b": {"c": ['x\n"']}}, *[{"a": 2}, {"late": True}] * 5]
    text = "\n" + "\r\n \n".join(map(json.dumps, rows))
    query = pl.scan_ndjson(saved(tmp_path, text, text), row_index_name="at", **options)
    assert_spread(query)
