"""Sinks to a local S3 server."""

import logging
import traceback
import uuid

import boto3
import polars as pl
import pytest
from moto.server import ThreadedMotoServer
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.ranks import on_ranks
from tests.sinks.support import SPLITS, TABLE, failing_on, sink, spread

SECRET = "dummy-secret-key"


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="module")
def client(endpoint):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


class Bucket:
    def __init__(self, client, endpoint):
        self._client, self._name = client, uuid.uuid4().hex
        client.create_bucket(Bucket=self._name)
        self.url = f"s3://{self._name}"
        storage_options = {
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": SECRET,
            "aws_region": "us-east-1",
            "aws_endpoint_url": endpoint,
        }
        self.access = {"storage_options": storage_options, "credential_provider": None}

    def contents(self, prefix=""):
        listing = self._client.list_objects_v2(Bucket=self._name, Prefix=prefix)
        names = [each["Key"] for each in listing.get("Contents", [])]
        return {name.removeprefix(prefix): self._read(name) for name in names}

    def _read(self, name):
        return self._client.get_object(Bucket=self._name, Key=name)["Body"].read()


@pytest.fixture
def bucket(client, endpoint):
    return Bucket(client, endpoint)


def test_one_object(bucket):
    reports = []
    sink("sink_csv", f"{bucket.url}/out", **bucket.access)
    assert bucket.contents() == {"out": TABLE.write_csv().encode()}
    sink("sink_parquet", f"{bucket.url}/out", sinked_paths_callback=reports.append, **bucket.access)
    assert_frame_equal(pl.read_parquet(bucket.contents()["out"]), TABLE)
    assert [each.path for report in reports for each in report.paths] == [f"{bucket.url}/out"]


def test_a_credential_provider(bucket):
    options = dict(bucket.access["storage_options"])
    keys = {name: options.pop(name) for name in ("aws_access_key_id", "aws_secret_access_key")}
    target = pl.PartitionBy(bucket.url, max_rows_per_file=20)
    sink("sink_ipc", target, storage_options=options, credential_provider=lambda: (keys, None))
    assert_frame_equal(pl.concat(map(pl.read_ipc, bucket.contents().values())), TABLE)


def test_several_sinks_together(bucket):
    def work(engine):
        table = spread(engine)
        sinks = [table.sink_csv(f"{bucket.url}/{n}", lazy=True, **bucket.access) for n in "ab"]
        pl.collect_all(sinks, engine=engine)

    on_ranks(work)
    assert bucket.contents() == dict.fromkeys("ab", TABLE.write_csv().encode())


def by_key(part):
    return f"{part.partition_keys.item()}-{part.index_in_partition}.csv"


@pytest.mark.parametrize(
    ("table", "layout"),
    [
        (TABLE, {"key": "key", "max_rows_per_file": 2}),
        (TABLE, {"key": pl.col("n") % 3, "file_path_provider": by_key}),
        (TABLE.clear(), {"key": "key"}),
        (TABLE.clear(), {"max_rows_per_file": 2}),
    ],
)
def test_the_same_parts_as_plain_polars(bucket, table, layout):
    table.lazy().sink_csv(pl.PartitionBy(f"{bucket.url}/plain", **layout), **bucket.access)
    sink("sink_csv", pl.PartitionBy(f"{bucket.url}/ranks", **layout), table, **bucket.access)
    assert bucket.contents("ranks") == bucket.contents("plain")


@pytest.mark.parametrize("heights", [SPLITS["uneven"], SPLITS["first empty"]])
@pytest.mark.parametrize("limit", [{"max_rows_per_file": 5}, {"approximate_bytes_per_file": 120}])
def test_parts_are_numbered_in_the_order_of_the_table(bucket, limit, heights):
    sink("sink_parquet", pl.PartitionBy(bucket.url, **limit), heights=heights, **bucket.access)
    parts = bucket.contents()
    assert len(parts) > 3
    assert list(parts) == [f"{n:08x}.parquet" for n in range(len(parts))]
    assert_frame_equal(pl.concat(map(pl.read_parquet, parts.values())), TABLE)


@pytest.mark.parametrize("failing", ["the sink's rows", "another result"])
@pytest.mark.parametrize("partitioned", [False, True])
def test_a_failure_uploads_nothing(bucket, partitioned, failing):
    path = f"{bucket.url}/out"
    TABLE.lazy().head(1).sink_csv(path, **bucket.access)
    before = bucket.contents()
    target = pl.PartitionBy(f"{path}s", max_rows_per_file=2) if partitioned else path

    def work(engine):
        good, bad = spread(engine), failing_on(2, engine)
        first, *others = [good, bad] if failing == "another result" else [bad]
        queries = [first.sink_csv(target, lazy=True, **bucket.access), *others]
        with pytest.raises(pl.exceptions.InvalidOperationError, match="rank 2"):
            pl.collect_all(queries, engine=engine)

    on_ranks(work)
    assert bucket.contents() == before


@pytest.mark.parametrize("layout", [{"key": "key"}, {"max_rows_per_file": 9}])
def test_earlier_parts_are_an_error_and_other_objects_are_not(bucket, layout):
    target = pl.PartitionBy(f"{bucket.url}/out", **layout)
    TABLE.lazy().sink_csv(f"{bucket.url}/out/notes.csv", **bucket.access)
    sink("sink_csv", target, **bucket.access)
    before = bucket.contents()
    with pytest.raises(FileExistsError, match="earlier run"):
        sink("sink_csv", target, TABLE.head(3), **bucket.access)
    assert bucket.contents() == before


def test_credentials_stay_out_of_plans_and_errors(bucket):
    def work(engine):
        table = spread(engine)
        texts = [engine.explain(table.sink_csv(f"{bucket.url}/out", lazy=True, **bucket.access))]
        for path, kind in [
            (f"{bucket.url}/{engine.rank}", spmd.CollectiveMismatchError),
            (f"{bucket.url}-missing/out", OSError),
        ]:
            with pytest.raises(kind) as raised:
                table.sink_csv(path, engine=engine, **bucket.access)
            texts.extend(traceback.format_exception(raised.value))
        return "".join(texts)

    for text in on_ranks(work):
        assert bucket.url in text
        assert SECRET not in text
