"""The driver's `pl.Config`, directory, time zone and umask travel with each query."""

import datetime as dt
import os
import time
from decimal import Decimal

import polars as pl
import pytest

import polars_spmd as spmd
from tests.engine.remote.support import gated, on_worker, wait_until

PRICES = pl.select(id=pl.int_range(30_000), price=Decimal("1.50"), ratio=1 / 3)


def test_a_sink_is_written_under_the_drivers_config(engine, tmp_path):
    query = PRICES.lazy().with_columns(text=pl.struct("ratio").cast(pl.String))
    for options in ({"trim_decimal_zeros": True}, {"float_precision": 2}, {}):
        with pl.Config(**options):
            query.sink_csv(tmp_path / "ours.csv", engine=engine)
            query.sink_csv(tmp_path / "plain.csv")
        assert (tmp_path / "ours.csv").read_bytes() == (tmp_path / "plain.csv").read_bytes()


def test_concurrent_queries_do_not_see_each_others_config(engine, tmp_path):
    def start(rows, name):
        sink = rows.sink_csv(tmp_path / name, lazy=True)
        return sink.collect(engine=engine, background=True)

    with pl.Config(trim_decimal_zeros=True):
        first = start(gated(PRICES.lazy(), tmp_path), "trimmed.csv")
        wait_until((tmp_path / "reached").exists)
        assert PRICES.lazy().select(pl.len()).collect(engine=engine).item() == 30_000
    cancelled, second = start(PRICES.lazy(), "never.csv"), start(PRICES.lazy(), "whole.csv")
    wait_until(lambda: len(engine._pool.environment_lock._queue) == 3)
    cancelled.cancel()
    with pytest.raises(spmd.QueryCancelledError):
        cancelled.fetch_blocking()
    (tmp_path / "open").touch()
    first.fetch_blocking(), second.fetch_blocking()
    for name, price in [("trimmed.csv", "1.5"), ("whole.csv", "1.50")]:
        assert set(pl.read_csv(tmp_path / name, infer_schema=False)["price"]) == {price}


def test_a_query_under_another_config_never_waits_for_its_own_caller(engine, table):
    def count(_batch=None):
        with pl.Config(trim_decimal_zeros=True):
            return table.select(pl.len()).collect(engine=engine).item()

    batches = table.collect_batches(engine=engine, chunk_size=100)
    assert next(batches).height == 100
    assert count() == 30_000
    assert sum(each.height for each in batches) == 29_900
    with pytest.raises(spmd.SPMDError, match=r"callback has started a query under another pl.Con"):
        table.sink_batches(count, engine=engine)


def test_directory_time_zone_umask_and_display_options(engine, tmp_path, monkeypatch):
    def seen(_value):
        return f"{dt.datetime.fromtimestamp(0)} {os.getcwd()} {pl.Series(range(99))}"

    query = pl.LazyFrame({"a": [1]}).select(pl.col("a").map_elements(seen, pl.String))
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o077)
    try:
        with monkeypatch.context() as patch, pl.Config(tbl_rows=2):
            patch.setenv("TZ", "XXX-9")
            time.tzset()
            query.sink_parquet("seen.parquet", engine=engine)
            assert pl.read_parquet("seen.parquet").item() == seen(0)
    finally:
        os.umask(umask)
        time.tzset()
    assert (tmp_path / "seen.parquet").stat().st_mode & 0o777 == 0o600
    assert query.collect(engine=engine).item() == seen(0)
    assert on_worker(engine, 2, lambda _: os.environ.get("TZ")) != "XXX-9"


def test_a_path_to_an_open_file_of_the_driver_is_read_there(engine, tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with open(tmp_path / "a.csv") as file, pytest.warns(spmd.FallbackWarning, match="open file"):
        assert pl.scan_csv(f"/dev/fd/{file.fileno()}").collect(engine=engine).item() == 1


def test_arrays_of_width_0_reach_the_workers_and_come_back(engine):
    for height in (3, 30_000):
        rows = pl.select(id=pl.int_range(height), v=pl.lit([], pl.List(pl.Int8)))
        rows = rows.with_columns(pl.col("v").list.to_array(0))
        got = rows.lazy().sort("id", descending=True).execute(engine=engine).lazy()
        got = got.collect(engine=engine)
        assert (got.schema, got.rows()) == (rows.schema, rows.rows()[::-1])
