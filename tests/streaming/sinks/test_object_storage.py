"""Sinks to a local S3 server."""

import threading
import traceback

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.storage import objects
from tests.streaming.sinks.support import SPLITS, TABLE, during_the_query, failing_on, sink, spread
from tests.support.ranks import on_ranks
from tests.support.s3 import SECRET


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
    # Polars cuts by bytes only between batches, so then each rank with rows has one part.
    assert len(parts) > (3 if "max_rows_per_file" in limit else 1)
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


def read(bucket, prefix):
    parts = [rows for name, rows in sorted(bucket.contents(prefix).items()) if ".parquet" in name]
    return pl.concat(map(pl.read_parquet, parts)).sort("n")


@pytest.mark.parametrize("prefix", ["out", "o[u]t*", "a b/%20?#"])
@pytest.mark.parametrize("key", [None, {"all": pl.lit(1)}], ids=["no keys", "keys"])
def test_a_smaller_run_replaces_earlier_parts_and_no_other_object(bucket, prefix, key):
    target = pl.PartitionBy(f"{bucket.url}/{prefix}", key=key, max_rows_per_file=2)
    others = {f"{prefix}/20250101.csv": b"mine", "out2/00000005.parquet": b"mine"}
    bucket.restore(others)
    sink("sink_parquet", target, **bucket.access)
    sink("sink_parquet", target, TABLE.head(3), **bucket.access)
    assert_frame_equal(read(bucket, f"{prefix}/").select(TABLE.columns), TABLE.head(3))
    assert others.items() <= bucket.contents().items()
    assert len(bucket.contents()) == 4


def test_a_daily_load_and_an_update_in_place(bucket):
    target = pl.PartitionBy(f"{bucket.url}/t/", key="day")
    for day in (1, 2, 2):
        rows = TABLE.with_columns(pl.col("n") + 100 * day, day=pl.lit(day, pl.Int64))
        sink("sink_parquet", target, rows, **bucket.access)
    both = read(bucket, "t/")
    assert both.group_by("day").len().sort("day").rows() == [(1, 20), (2, 20)]

    def update(**columns):
        scan = pl.scan_parquet(f"{bucket.url}/t/", **bucket.access).with_columns(**columns)
        on_ranks(lambda engine: scan.sink_parquet(target, engine=engine, **bucket.access))

    with pytest.raises(FileExistsError, match="would stay beside"):
        update(day=pl.lit(2, pl.Int64))
    update(n=pl.col("n") + 1)
    assert_frame_equal(read(bucket, "t/"), both.with_columns(pl.col("n") + 1))
    assert len(bucket.contents()) == 2


def test_a_rank_whose_uploads_are_refused_leaves_nothing(bucket, s3):
    target = pl.PartitionBy(f"{bucket.url}/out", max_rows_per_file=2)
    sink("sink_parquet", target, TABLE.head(5), **bucket.access)
    before = bucket.contents()
    s3.intercept = lambda method, path: 403 if "-2/00000003" in path else None

    def work(engine):
        with pytest.raises(OSError, match="rank 2"):
            spread(engine).sink_parquet(target, engine=engine, **bucket.access)
        return bucket.contents()

    assert on_ranks(work) == [before] * 3


@pytest.mark.parametrize("refused", ["recover.parquet", "out/00000001.parquet", "records/commit"])
def test_a_key_that_the_bucket_refuses_leaves_the_earlier_output(bucket, s3, refused):
    target = pl.PartitionBy(f"{bucket.url}/out", max_rows_per_file=9)
    sink("sink_parquet", target, **bucket.access)
    before = bucket.contents()
    s3.intercept = lambda method, path: 403 if method == "PUT" and path.endswith(refused) else None
    with pytest.raises(PermissionError, match=refused):
        sink("sink_parquet", target, TABLE.reverse(), **bucket.access)
    assert bucket.contents() == before


def test_credentials_that_may_not_delete_write_nothing(bucket, s3):
    s3.intercept = lambda method, path: 403 if method == "DELETE" or "?delete" in path else None
    with pytest.raises(PermissionError, match="must be allowed to"):
        sink("sink_csv", f"{bucket.url}/out", **bucket.access)
    assert bucket.contents() == {}


def test_the_ranks_of_a_scan_clear_up_after_a_killed_job(bucket, s3):
    target, states = pl.PartitionBy(f"{bucket.url}/t", max_rows_per_file=20), []
    s3.intercept = lambda *_: states.append(bucket.contents())
    sink("sink_parquet", target, **bucket.access)
    s3.intercept, written = None, bucket.contents()
    bucket.restore(staged := next(e for e in states if any(".spmd-part" in path for path in e)))
    with pytest.raises(pl.exceptions.ComputeError):
        pl.read_parquet(f"{bucket.url}/t/", **bucket.access)
    bucket.restore(staged | written)
    scan = pl.scan_parquet(f"{bucket.url}/t/", **bucket.access)
    assert_frame_equal(on_ranks(lambda engine: scan.collect(engine=engine))[0], TABLE)
    assert bucket.contents() == written


@pytest.mark.parametrize("fault", [503, "drop"])
def test_throttled_and_dropped_requests_are_repeated(bucket, s3, fault):
    target = pl.PartitionBy(f"{bucket.url}/out", max_rows_per_file=9)
    sink("sink_parquet", target, **bucket.access)
    seen = set()

    def fail_at_first(method, path):
        is_new = (method, path) not in seen
        seen.add((method, path))
        return fault if is_new else None

    s3.intercept = fail_at_first
    bucket.access["storage_options"]["retry_init_backoff_ms"] = 1
    sink("sink_parquet", target, TABLE.head(8), **bucket.access)
    assert_frame_equal(read(bucket, "out/"), TABLE.head(8))
    assert len(bucket.contents()) == 2
    assert {method for method, _ in seen} >= {"PUT", "GET", "POST"}


def test_ranks_upload_at_once_and_old_objects_go_last(bucket, s3):
    TABLE.lazy().sink_parquet(pl.PartitionBy(bucket.url, max_rows_per_file=2), **bucket.access)
    together, states = threading.Barrier(3), []

    def watch(method, path):
        if method == "PUT" and path.endswith(".spmd-part"):
            together.wait(60)
        states.append({k: v for k, v in bucket.contents().items() if k[0] == "0" and "!" not in k})

    s3.intercept = watch
    sink("sink_parquet", pl.PartitionBy(bucket.url, max_rows_per_file=20), **bucket.access)
    assert not together.broken
    assert all(state == bucket.contents() for state in states if len(state) < 10)


def test_a_scan_does_not_meet_staged_objects(bucket):
    target = pl.PartitionBy(f"{bucket.url}/t/", max_rows_per_file=20)
    sink("sink_parquet", target, **bucket.access)
    seen = []

    def look(part):
        scan = pl.scan_parquet(f"{bucket.url}/t/", **bucket.access)
        seen.extend(on_ranks(lambda engine: scan.collect(engine=engine).height, 1))
        return f"{part.index_in_partition:08x}.parquet"

    target = pl.PartitionBy(f"{bucket.url}/t/", file_path_provider=look, max_rows_per_file=20)
    sink("sink_parquet", target, **bucket.access)
    assert seen == [20] * 3


def test_a_callback_can_read_a_new_prefix_and_take_the_commit_back(bucket):
    def reject(_written):
        raise KeyError(pl.scan_parquet(f"{bucket.url}/t/", **bucket.access).collect().height)

    target = pl.PartitionBy(f"{bucket.url}/t/", max_rows_per_file=5)
    with pytest.raises(KeyError, match="20"):
        sink("sink_parquet", target, sinked_paths_callback=reject, **bucket.access)
    assert bucket.contents() == {}


def test_an_object_too_large_for_one_copy(bucket, monkeypatch):
    monkeypatch.setattr(objects, "_LARGEST_COPY", 0)
    monkeypatch.setattr(objects, "_CHUNK", 5 << 20)
    table = pl.select(n=pl.int_range(1_000_000))
    sink("sink_csv", f"{bucket.url}/out", table, **bucket.access)
    assert bucket.contents() == {"out": table.write_csv().encode()}


def test_an_object_that_is_replaced_during_the_query(bucket, monkeypatch):
    TABLE.lazy().sink_parquet(url := f"{bucket.url}/in.parquet", **bucket.access)
    during_the_query(monkeypatch, lambda: TABLE.lazy().reverse().sink_parquet(url, **bucket.access))
    query = pl.scan_parquet(url, **bucket.access)
    with pytest.raises(spmd.SPMDError, match=r"in\.parquet was changed"):
        on_ranks(lambda e: query.sink_csv(f"{bucket.url}/out", engine=e, **bucket.access))
    assert list(bucket.contents()) == ["in.parquet"]


def test_a_url_that_cannot_be_committed_to_is_refused():
    with pytest.raises(spmd.SPMDError, match="cannot be staged"):
        sink("sink_csv", "http://127.0.0.1:9/out.csv")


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
