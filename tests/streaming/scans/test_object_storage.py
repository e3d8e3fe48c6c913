"""Scans of a local S3 server. The keys are made up, and every request goes to loopback."""

import io
import itertools
import sys
import threading
import traceback
from subprocess import DEVNULL, PIPE, Popen

import boto3
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.common.secrets import identity_of, redacted
from polars_spmd.streaming.dsl.fingerprint import describe
from polars_spmd.streaming.dsl.steps import StepReader
from tests.streaming.scans.support import assert_spread, heights, table
from tests.support.ranks import on_ranks

KEY, SECRET = "made-up-key", "made-up-secret"


# In a process of its own, since Polars holds the GIL during some of its requests.
SERVER = """
import sys
from moto.server import ThreadedMotoServer

server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("aws") / "missing")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", nowhere)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
        patch.setenv("NO_PROXY", "127.0.0.1")
        command = [sys.executable, "-c", SERVER]
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as server:
            try:
                url = f"http://127.0.0.1:{int(server.stdout.readline())}"
                fill_bucket(url)
                yield url
            finally:
                server.kill()


def fill_bucket(url):
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    client.create_bucket(Bucket="data")
    for part in range(6):
        rows = table(30, 30 * part)
        for kind in ("parquet", "ipc", "csv", "ndjson") if part < 3 else ("parquet",):
            buffer = io.BytesIO()
            getattr(rows, f"write_{kind}")(buffer)
            name = f"{kind}/part={part}/rows.{kind}"
            client.put_object(Bucket="data", Key=name, Body=buffer.getvalue(), ACL="public-read")


def storage(endpoint, **changes):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return {"aws_endpoint_url": endpoint, "aws_region": "us-east-1", **keys, **changes}


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("kind", ["parquet", "ipc", "csv", "ndjson"])
def test_every_rank_reads_a_share(endpoint, kind):
    scan = getattr(pl, f"scan_{kind}")
    options = {"storage_options": storage(endpoint), "include_file_paths": "file"}
    assert_spread(scan(f"s3://data/{kind}/*/*.{kind}", row_index_name="at", **options))


def test_one_file_of_a_hive_table_is_shared(endpoint):
    query = pl.scan_parquet("s3://data/parquet/", storage_options=storage(endpoint))
    assert heights(query.filter(pl.col("part") == 4), 2) == [15, 15]


def test_a_credential_provider_that_cannot_be_pickled(endpoint):
    lock = threading.Lock()

    def provider():
        with lock:
            return {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}, None

    options = {"aws_endpoint_url": endpoint, "aws_region": "us-east-1"}
    path = "s3://data/parquet/"
    assert_spread(pl.scan_parquet(path, storage_options=options, credential_provider=provider))


def test_ranks_may_have_keys_of_their_own(endpoint):
    def work(engine):
        options = storage(endpoint, aws_secret_access_key=f"{SECRET}-{engine.rank}")
        query = pl.scan_parquet("s3://data/parquet/", storage_options=options)
        return query.collect(engine=engine).height

    assert on_ranks(work, 2) == [180, 180]


def scans_with_secrets(endpoint, name):
    with_password = endpoint.replace("//", f"//{KEY}:{SECRET}@")
    return [
        pl.scan_parquet(f"s3://data/{name}", storage_options=storage(endpoint)),
        pl.scan_parquet(f"{endpoint}/data/{name}?token={SECRET}"),
        pl.scan_parquet(f"{with_password}/data/{name}"),
    ]


def test_plans_and_mismatch_reports_show_no_credentials(endpoint):
    for query in scans_with_secrets(endpoint, "parquet/part=0/rows.parquet")[:2]:

        def work(engine, query=query):
            with pytest.raises(spmd.CollectiveMismatchError) as caught:
                (query if engine.rank else pl.LazyFrame({"a": [1]})).collect(engine=engine)
            return engine.explain(query) + shown(caught.value)

        for text in [*on_ranks(work, 2), describe([StepReader().read(query)])]:
            assert "rows.parquet" in text
            assert KEY not in text
            assert SECRET not in text


def test_errors_show_no_credentials(endpoint):
    for query in scans_with_secrets(endpoint, "missing.parquet"):

        def work(engine, query=query):
            texts = []
            for call in (engine.explain, lambda query: query.collect(engine=engine)):
                with pytest.raises((OSError, pl.exceptions.PolarsError)) as caught:
                    call(query)
                texts.append(shown(caught.value))
            return texts

        for text in itertools.chain(*on_ranks(work, 2)):
            assert "missing.parquet" in text
            assert KEY not in text
            assert SECRET not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://u:p@host/a?sig=1&b=2 failed", "GET https://***@host/a?*** failed"),
        ("/a?t=1 not found: GET http://host/a?t=1", "/a?*** not found: GET http://host/a?***"),
        (
            "http://host/a: <AWSAccessKeyId>key</AWSAccessKeyId>",
            "http://host/a: <AWSAccessKeyId>***</AWSAccessKeyId>",
        ),
        ("https://token@host/a", "https://***@host/a"),
        ("s3://key:secret@bucket/a?.csv", "s3://***@bucket/a?.csv"),
        ("abfss://container@account/a", "abfss://container@account/a"),
        ("data/me@home/a?.csv", "data/me@home/a?.csv"),
    ],
)
def test_what_counts_as_a_secret(text, expected):
    assert redacted(text) == expected


def test_a_url_is_known_by_its_query_but_not_by_its_signature():
    first, signed_again, other = (
        identity_of(f"https://host/get?id={number}&X-Amz-Signature={signature}")
        for number, signature in [(1, "a"), (1, "b"), (2, "a")]
    )
    assert first == signed_again != other
