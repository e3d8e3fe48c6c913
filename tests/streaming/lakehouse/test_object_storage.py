"""Tables on an S3 server."""

import logging
from collections import Counter

import polars as pl
import pytest

from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.streaming.lakehouse import cases
from tests.streaming.lakehouse.support import FORMATS, Delta, numbered, same_rows, spread
from tests.support.ranks import on_ranks
from tests.support.s3 import SECRET


@pytest.fixture(params=FORMATS)
def table(request, tmp_path, bucket):
    return FORMATS[request.param](tmp_path, bucket)


def data_files(bucket):
    return {name for name in bucket.contents() if name.endswith(".parquet")}


def test_partition_values_come_back(table):
    on_ranks(lambda engine: cases.partition_values_come_back(cases.Job(engine), table))


@pytest.mark.parametrize("name", ["my sales", "é", "my%20sales", "a%23b%3Fc"])
def test_files_land_in_a_table_whose_url_is_encoded(tmp_path, bucket, name):
    table = Delta(tmp_path, bucket)
    table.uri += f"/{name}"
    on_ranks(lambda e: table.append(e, spread(e, numbered(0, 3))))
    loaded = [table.load() for _ in range(3)]
    on_ranks(lambda e: e.sink_delta(spread(e, numbered(3, 6)), loaded[e.rank], mode="append"))
    assert len({each.split("/")[1] for each in bucket.contents()}) == 1
    same_rows(pl.DataFrame(table.by_library()), numbered(0, 6))


@pytest.mark.parametrize("name", ["a#b", "a?b"])
def test_a_url_that_deltalake_would_cut_off(tmp_path, bucket, name):
    table = Delta(tmp_path, bucket)
    table.uri += f"/{name}"
    with pytest.raises(ValueError, match="%3F and %23"):
        on_ranks(lambda e: table.append(e, spread(e, numbered(0, 3))))
    assert not bucket.contents()


def test_a_failed_write_removes_its_objects(table, bucket):
    table.create(numbered(0, 10), "part")
    before = data_files(bucket)
    with pytest.raises(pl.exceptions.DuplicateError):
        on_ranks(lambda e: table.upsert(e, spread(e, pl.concat([numbered(0, 9)] * 2))))
    rows = (
        numbered(0, 9)
        .cast({"value": pl.String})
        .with_columns(pl.col("value").shift(-1, fill_value="x"))
    )
    with pytest.raises(pl.exceptions.InvalidOperationError):
        on_ranks(lambda e: table.append(e, spread(e, rows).cast({"value": pl.Int64})))
    assert data_files(bucket) == before


def test_a_commit_whose_reply_is_lost(tmp_path, bucket, s3, monkeypatch):
    table = Delta(tmp_path, bucket).create(numbered(0, 10))
    serve, dropped = s3._moto, []

    def drops_reply(environ, start_response):
        if dropped or environ["REQUEST_METHOD"] != "PUT" or ".json" not in environ["PATH_INFO"]:
            return serve(environ, start_response)
        dropped.append(list(serve(environ, lambda *_: None)))
        start_response("503 Service Unavailable", [("Content-Length", "0")])
        return []

    monkeypatch.setattr(s3, "_moto", drops_reply)
    on_ranks(lambda engine: table.append(engine, spread(engine, numbered(10, 20))))
    assert dropped
    same_rows(table.rows(), numbered(0, 20))
    assert table.commits() == 2


def test_metadata_requests_do_not_grow_with_the_ranks(table, s3):
    table.create(numbered(0, 300).with_columns(part=pl.col("id") // 10), "part")
    location = table.uri if isinstance(table, Delta) else table.load().metadata_location
    scan = pl.scan_delta if isinstance(table, Delta) else pl.scan_iceberg
    options = table.options if isinstance(table, Delta) else table.where | table.options
    options = {name: value for name, value in options.items() if name not in ("uri", "warehouse")}

    def requests(ranks):
        seen = Counter()

        def count(method, path):
            # Polars 1 cannot be told a file's size, so each rank that reads it asks.
            is_data = (method == "GET" or IS_POLARS_1) and path.endswith(".parquet")
            seen[method] += not is_data

        def work(engine):
            rows = scan(location, storage_options=options).filter(pl.col("id") >= 50)
            return rows.select(pl.col("id").sum()).collect(engine=engine).item()

        s3.intercept = count
        assert on_ranks(work, ranks) == [sum(range(50, 300))] * ranks
        return +seen

    requests(1)  # The libraries keep some metadata.
    assert requests(2) == requests(5)


def test_secrets_are_shown_nowhere(table, s3, caplog):
    table.create(numbered(0, 10))
    caplog.set_level(logging.DEBUG, "polars_spmd")

    def work(engine):
        table.upsert(engine, table.scan().with_columns(pl.col("value") + 1))
        shown = engine.explain(table.scan()) + engine.profiles().write_json()
        engine.comm.barrier()
        s3.intercept = lambda method, path: method == "PUT" and 403
        with pytest.raises(Exception, match=r"403|ermission") as raised:
            table.append(engine, spread(engine, numbered(0, 9)))
        return shown + repr(raised.value) + "".join(raised.value.__notes__)

    assert SECRET not in "".join(on_ranks(work)) + caplog.text
    assert table.commits() == 2
