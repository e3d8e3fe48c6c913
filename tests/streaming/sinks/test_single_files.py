"""A sink to one path gives the file that plain Polars gives."""

import gzip
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import polars as pl
import pyarrow.ipc
import pyarrow.parquet
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.sinks.support import SPLITS, TABLE, contents, fails_cleanly, sink, spread
from tests.support.ranks import on_ranks

CSV = TABLE.write_csv().encode()
FORMATS = ["parquet", "ipc", "csv", "ndjson"]


@pytest.mark.parametrize("heights", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("kind", FORMATS)
def test_rows_keep_their_order(tmp_path, kind, heights):
    sink(f"sink_{kind}", tmp_path / "out", heights=heights, strategy="shuffle")
    assert os.listdir(tmp_path) == ["out"]
    assert_frame_equal(getattr(pl, f"read_{kind}")(tmp_path / "out"), TABLE)


@pytest.mark.parametrize("table", [TABLE, TABLE.clear()], ids=["rows", "no rows"])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sink_csv", {"include_bom": True, "separator": ";", "null_value": "NA"}),
        ("sink_csv", {"include_header": False, "float_precision": 1, "quote_style": "always"}),
        ("sink_ndjson", {"sync_on_close": "all"}),
        ("sink_parquet", {"row_group_size": 6, "compression": "snappy", "metadata": {"a": "b"}}),
    ],
)
def test_the_bytes_are_those_of_plain_polars(tmp_path, table, method, options):
    getattr(table.lazy(), method)(tmp_path / "plain", **options)
    sink(method, tmp_path / "ranks", table, **options)
    assert (tmp_path / "ranks").read_bytes() == (tmp_path / "plain").read_bytes()


def test_ipc_options(tmp_path):
    sink("sink_ipc", tmp_path / "out", record_batch_size=6, compat_level=pl.CompatLevel.oldest())
    table = pyarrow.ipc.open_file(tmp_path / "out").read_all()
    assert [len(batch) for batch in table.to_batches()] == [6, 6, 6, 2]
    assert table.schema.field("key").type == pyarrow.large_string()


@pytest.mark.parametrize("kind", ["parquet", "ipc"])
def test_types_survive(tmp_path, kind):
    table = pl.select(
        category=pl.Series(["x", "y", None] * 4, dtype=pl.Categorical),
        enum=pl.Series(["y", "x"] * 6, dtype=pl.Enum(["x", "y"])),
        nested=pl.Series([{"day": date(2020, 1, 1), "list": [1, None]}, None] * 6),
        decimal=pl.lit(Decimal("1.50")),
        nothing=None,
    )
    sink(f"sink_{kind}", tmp_path / "out", table)
    assert_frame_equal(getattr(pl, f"read_{kind}")(tmp_path / "out"), table)


@pytest.mark.parametrize("local_engine", ["streaming", "in-memory"])
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "unforced"), (2, "unforced"), (4, "shuffle")])
def test_after_exchanges(tmp_path, ranks, strategy, local_engine):
    query = TABLE.lazy().with_columns(total=pl.col("n").sum().over("key")).sort("total", "n")

    def work(engine):
        query.sink_csv(tmp_path / "out", engine=engine)
        return contents(tmp_path)

    expected = {"out": query.collect().write_csv().encode()}
    assert on_ranks(work, ranks, strategy, local_engine=local_engine) == [expected] * ranks


def test_without_maintain_order_no_row_is_lost(tmp_path):
    sink("sink_parquet", tmp_path / "out", maintain_order=False, strategy="shuffle")
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), TABLE, check_row_order=False)


def test_callbacks_run_once_and_see_the_real_path(tmp_path):
    path, reports = tmp_path / "out.parquet", []
    sink("sink_parquet", path, sinked_paths_callback=reports.append, metadata=lambda _: {"a": "b"})
    ((written,),) = (report.paths for report in reports)
    assert (written.path, written.num_rows) == (str(path), TABLE.height)
    assert written.num_bytes == path.stat().st_size
    assert pyarrow.parquet.read_metadata(path).metadata[b"a"] == b"b"


@pytest.mark.skipif(not hasattr(pl, "ParquetEncryptionProperties"), reason="needs Polars 2")
def test_encryption(tmp_path):
    key = b"0123456789abcdef"
    sink(
        "sink_parquet", tmp_path / "out", encryption=pl.ParquetEncryptionProperties(footer_key=key)
    )
    assert (tmp_path / "out").read_bytes().endswith(b"PARE")
    decryption = pl.ParquetDecryptionProperties(footer_key=key)
    assert_frame_equal(pl.scan_parquet(tmp_path / "out", decryption=decryption).collect(), TABLE)


def test_it_may_overwrite_its_own_input(tmp_path):
    path = tmp_path / "table.parquet"
    TABLE.write_parquet(path, row_group_size=3)
    on_ranks(lambda engine: pl.scan_parquet(path).reverse().sink_parquet(path, engine=engine))
    assert_frame_equal(pl.read_parquet(path), TABLE.reverse())


def test_the_input_may_be_an_open_file(tmp_path):
    TABLE.write_parquet(tmp_path / "in")

    def work(engine):
        with (tmp_path / "in").open("rb") as file:
            pl.scan_parquet(file).sink_csv(tmp_path / "out", engine=engine)

    on_ranks(work, fallback="silent")
    assert (tmp_path / "out").read_bytes() == CSV


def test_compression_and_the_check_of_the_extension(tmp_path):
    path = tmp_path / "out.csv.gz"
    fails_cleanly(
        tmp_path,
        lambda engine: spread(engine).sink_csv(path, engine=engine),
        pl.exceptions.InvalidOperationError,
        "check_extension",
    )
    sink("sink_csv", path, check_extension=False)
    assert path.read_bytes() == CSV
    sink("sink_csv", path, compression="gzip")
    assert gzip.decompress(path.read_bytes()) == CSV


@pytest.mark.parametrize("name", ["missing/out", ".", "new/", "file/out"])
def test_a_bad_path_raises_what_plain_polars_raises(tmp_path, name):
    (tmp_path / "file").touch()
    path = f"{tmp_path}/{name}"
    with pytest.raises(OSError, match=str(tmp_path)) as plain:
        TABLE.lazy().sink_csv(path)
    fails_cleanly(tmp_path, lambda engine: spread(engine).sink_csv(path, engine=engine), plain.type)


def test_mkdir_home_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sink("sink_csv", "~/a/b/out", mkdir=True)
    sink("sink_csv", f"file://{tmp_path}/c/out")
    assert contents(tmp_path) == {"a": None, "a/b": None, "a/b/out": CSV, "c": None, "c/out": CSV}


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(0o604)
    previous = os.umask(0o027)
    try:
        sink("sink_csv", tmp_path / "new")
        sink("sink_csv", tmp_path / "old")
    finally:
        os.umask(previous)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"new": 0o640, "old": 0o604}


def test_links_are_written_through(tmp_path):
    (tmp_path / "dangling").symlink_to("made")
    (tmp_path / "first").write_text("old")
    (tmp_path / "second").hardlink_to(tmp_path / "first")
    sink("sink_csv", tmp_path / "dangling")
    sink("sink_csv", tmp_path / "first")
    assert (tmp_path / "dangling").is_symlink()
    assert contents(tmp_path) == dict.fromkeys(["dangling", "made", "first", "second"], CSV)


def test_standard_output(capfd):
    sink("sink_csv", "/dev/stdout")
    assert capfd.readouterr().out.encode() == CSV


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    # Held open for writing too, so that no open waits and the pipe outlasts each writer.
    pipe = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    try:
        sink("sink_csv", tmp_path / "pipe")
        assert os.read(pipe, 1 << 16) == CSV
    finally:
        os.close(pipe)
    assert (tmp_path / "pipe").is_fifo()


def test_ranks_that_name_different_paths_raise(tmp_path):
    fails_cleanly(
        tmp_path,
        lambda engine: spread(engine).sink_csv(tmp_path / str(engine.rank), engine=engine),
        spmd.CollectiveMismatchError,
    )


def test_sinks_to_paths_may_start_on_any_thread_in_any_order(tmp_path):
    def work(engine):
        table, names = spread(engine), ["a", "b", "c"]
        together = threading.Barrier(3)

        def write(name):
            together.wait()
            table.sink_csv(tmp_path / name, engine=engine)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, names[engine.rank :] + names[: engine.rank]))

    on_ranks(work)
    assert contents(tmp_path) == dict.fromkeys("abc", CSV)
