"""`examples/postgres_ranges.py` and `pl.scan_database` on a real server: `make test-postgres`."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from urllib.parse import urlsplit

import polars as pl
import psycopg
import pytest
from polars.testing import assert_frame_equal

from tests.support.mpi_launch import PROJECT, run_python
from tests.support.postgres import running_server
from tests.support.ranks import on_ranks
from tests.support.sqlite import needs_scan_database

PROGRAMS = os.environ.get("SPMD_TEST_POSTGRES")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="make test-postgres runs these")

EXAMPLE = PROJECT / "examples" / "postgres_ranges.py"
scan_ranges = runpy.run_path(EXAMPLE)["scan_ranges"]


@pytest.fixture(scope="module")
def uri():
    with running_server(PROGRAMS) as uri:
        yield uri


@pytest.fixture
def database(uri):
    with psycopg.connect(uri, autocommit=True) as connection:
        yield connection
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


def fill(database, key, rows=600):
    database.execute(f"CREATE TABLE t AS SELECT n, {key} AS key FROM generate_series(1, {rows}) n")


def parts_of(uri, table="t", key="key", ranks=3):
    def work(engine):
        with scan_ranges(engine.comm, uri, table, key) as rows:
            return engine.collect_local(rows)

    return on_ranks(work, ranks)


KEYS = {
    "some nulls": "nullif(n % 7, 0)",
    "only nulls": "null::int",
    "one value": "5",
    "floats": "(ARRAY['NaN', 'Infinity', '-Infinity', '-0', '0', '0.1', null])[n % 7 + 1]::float4",
    "equal numbers that print differently": "round(n / 200, n % 3)",
    "text": r"(ARRAY['', 'it''s', '%s', '\', '{}', 'NULL', '''); DROP TABLE t; --'])[n % 8 + 1]",
    "times": "timestamptz '2026-03-29' + n * interval '61.000001 seconds'",
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_every_row_comes_once(database, uri, key):
    fill(database, key)
    assert sorted(pl.concat(parts_of(uri))["n"]) == [*range(1, 601)]


def test_an_empty_table(database, uri):
    fill(database, "n", rows=0)
    assert_frame_equal(
        pl.concat(parts_of(uri)), pl.DataFrame(schema={"n": pl.Int32, "key": pl.Int32})
    )


def test_skewed_keys_are_shared_out(database, uri):
    fill(database, "exp(n / 10.0)")
    assert all(150 <= part.height <= 250 for part in parts_of(uri))


def test_names_are_quoted(database, uri):
    database.execute('CREATE TABLE "a""; --%s" AS SELECT generate_series(1, 9) AS "K {}%""ey"')
    rows = pl.concat(parts_of(uri, 'public.a"; --%s', 'K {}%"ey'))
    assert rows.to_dict(as_series=False) == {'K {}%"ey': [*range(1, 10)]}


def test_all_ranks_read_one_state_of_the_table(database, uri):
    fill(database, "n")

    def work(engine):
        with scan_ranges(engine.comm, uri, "t", "key") as rows:
            if engine.rank == 0:
                database.execute("UPDATE t SET key = -key; DELETE FROM t WHERE n > 300")
                with pytest.raises(psycopg.errors.LockNotAvailable):
                    database.execute("SET lock_timeout = 1; TRUNCATE t")
            return rows.collect(engine=engine)["key"].to_list()

    assert on_ranks(work) == [[*range(1, 601)]] * 3


def test_a_waiting_change_of_the_table_is_an_error_and_no_deadlock(database, uri):
    fill(database, "n")

    def work(engine):
        with scan_ranges(engine.comm, uri, "t", "key") as rows:
            if engine.rank == 0:
                pool.submit(other.execute, "ALTER TABLE t ADD more int")
                while not database.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
                    pass
            rows.collect(engine=engine)

    with (
        psycopg.connect(uri, autocommit=True) as other,
        ThreadPoolExecutor(1) as pool,
        pytest.raises(psycopg.errors.LockNotAvailable),
    ):
        on_ranks(work)


def test_the_example_under_mpirun(database, uri, tmp_path):
    database.execute(
        "CREATE TABLE t AS SELECT n::int8, nullif(n % 5, 0) AS key, n > 3 AS flag, 1.50 AS price, "
        "date '2026-02-03' AS day, timestamptz '2026-02-03 04:05+01' AS time, 'a'::bytea AS data "
        "FROM generate_series(1, 1000) n"
    )
    run_python([EXAMPLE, uri, "t", "key", tmp_path / "t.parquet"], 3)
    n = pl.int_range(1, 1001)
    expected = pl.select(
        n=n,
        key=(n % 5).replace(0, None).cast(pl.Int32),
        flag=n > 3,
        price=pl.lit("1.50"),
        day=date(2026, 2, 3),
        time=datetime(2026, 2, 3, 3, 5, tzinfo=UTC),
        data=b"a",
    )
    assert_frame_equal(pl.read_parquet(tmp_path / "t.parquet").sort("n"), expected)


@needs_scan_database
def test_scan_database_runs_its_query_once(uri):
    scan = pl.scan_database("SELECT n, random() AS drawn FROM generate_series(1, 500) n", uri)
    query = scan.join(scan.filter(pl.col("n") > 100), on="drawn").sort("n")
    options = {"settings": {"batch_rows": 64}, "fallback": "silent"}
    rows = on_ranks(lambda engine: query.collect(engine=engine), **options)[2]
    assert rows["n"].to_list() == [*range(101, 501)]


@needs_scan_database
def test_ranks_may_have_credentials_of_their_own(uri):
    parts = urlsplit(uri)

    def work(engine):
        login = {"user": parts.username, "password": parts.password + "x" * engine.rank}
        scan = pl.scan_database(
            "SELECT 1::int8 AS n",
            f"postgresql://{parts.hostname}:{parts.port}/postgres",
            credential_provider=lambda: login,
            schema={"n": pl.Int64},
        )
        return scan.collect(engine=engine).item()

    assert on_ranks(work, 2, fallback="silent") == [1, 1]


@needs_scan_database
def test_a_refused_password_is_not_shown(uri):
    scan = pl.scan_database("t", uri.replace("tester:", "tester:hunter2"))
    for call in (lambda engine: engine.explain(scan), lambda engine: scan.collect(engine=engine)):
        with pytest.raises(pl.exceptions.ComputeError, match="authentication failed") as caught:
            on_ranks(call, fallback="silent")
        assert "hunter2" not in caught.exconly()
