"""`pl.scan_database` is one query, which rank 0 runs once."""

import logging
import socket
import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.scans.support import heights, table
from tests.support.ranks import on_ranks
from tests.support.sqlite import needs_scan_database, write_table

pytestmark = needs_scan_database
c = pl.col
ROWS = table(100)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("database") / "shop.db"
    write_table(path, ROWS)
    return path


@pytest.fixture
def uri(path):
    return f"sqlite:///{path}"


def traced(path, statements, **options):
    def connect():
        connection = sqlite3.connect(path, check_same_thread=False)
        connection.set_trace_callback(statements.append)
        return connection

    return pl.scan_database("t", spmd.rank_local(connect), **options)


def reads_among(statements):
    """The others ask for the schema."""
    return [each for each in statements if '"t"."id"' in each]


def test_it_is_reported_and_its_rows_are_spread_in_order(uri):
    scan = pl.scan_database("SELECT * FROM t WHERE id >= ? ORDER BY id DESC", uri, params=[10])
    with pytest.raises(spmd.FallbackError, match=r"scan_database.*one query.*from_map"):
        on_ranks(lambda engine: scan.collect(engine=engine))
    assert heights(scan, settings={"batch_rows": 16}, fallback="silent") == [30, 30, 30]
    assert heights(scan.filter(c("id") < 0), fallback="silent") == [0, 0, 0]


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.filter(c("id") > 7).join(t.filter(c("price") < 9), on="id").sort("id"),
        lambda t: pl.concat([t, t.head(3)]),
    ],
)
def test_it_runs_once_and_on_one_rank(path, query):
    def work(engine):
        statements = []
        rows = query(traced(path, statements)).collect(engine=engine)
        assert_frame_equal(rows, query(ROWS.lazy()).collect())
        return len(reads_among(statements))

    assert on_ranks(work, 3, "sampled", fallback="silent") == [1, 0, 0]


def test_the_database_is_asked_only_for_what_is_needed(path):
    statements = []
    scan = traced(path, statements).select("id")
    for query, height in ((scan.filter(c("id") > 89), 10), (scan.head(4), 4)):
        assert (
            sum(on_ranks(lambda e, q=query: len(e.collect_local(q)), fallback="silent")) == height
        )
    filtered, head = reads_among(statements)
    assert "89" in filtered
    assert "LIMIT 4" in head
    assert "price" not in filtered + head


def test_with_a_schema_only_rank_0_connects(path):
    def work(engine):
        statements = []
        rows = traced(path, statements, schema=ROWS.schema).collect(engine=engine)
        return rows.equals(ROWS), bool(statements)

    assert on_ranks(work, 2, fallback="silent") == [(True, True), (True, False)]


def test_one_rank_may_have_asked_for_the_schema(uri):
    def work(engine):
        one, other = pl.scan_database("t", uri), pl.scan_database("t", uri)
        if engine.rank == 0:
            one.collect_schema()
        return pl.concat([one, other]).collect(engine=engine).height

    assert on_ranks(work, fallback="silent") == [200] * 3


def test_an_open_connection_makes_the_whole_query_fall_back(path):
    def work(engine):
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            return pl.scan_database("t", connection).select(c("id").sum()).collect(engine=engine)

    with pytest.raises(spmd.FallbackError, match="open connection; give it a URI"):
        on_ranks(work)
    assert on_ranks(work, fallback="silent")[1].item() == 4950


def connecting_to(path):
    return lambda: sqlite3.connect(path, check_same_thread=False)


@pytest.mark.parametrize("what", ["database", "parameter", "factory"])
def test_ranks_that_scan_other_rows_are_refused(what, tmp_path):
    paths = [tmp_path / "0.db", tmp_path / "1.db"]
    uris = [write_table(path, table(2, rank)) for rank, path in enumerate(paths)]

    def work(engine):
        rank = engine.rank
        connection = {"database": uris[rank], "factory": connecting_to(paths[rank])}
        scan = pl.scan_database(
            "SELECT * FROM t WHERE id >= ?",
            connection.get(what, uris[0]),
            params=[rank if what == "parameter" else 0],
        )
        with pytest.raises(spmd.CollectiveMismatchError, match=r"engine\.partitioned"):
            scan.collect(engine=engine)
        return engine.partitioned(scan).collect(engine=engine).height

    assert on_ranks(work, 2, fallback="silent") == [3 if what == "parameter" else 4] * 2


def test_parameters_of_any_type_are_compared_by_value(uri):
    def work(engine):
        def scan(value):
            query = "SELECT * FROM t WHERE ? IS NOT NULL"
            return pl.scan_database(query, uri, params=[np.int64(value)])

        with pytest.raises(spmd.CollectiveMismatchError):
            scan(engine.rank).collect(engine=engine)
        return scan(7).collect(engine=engine).height

    assert on_ranks(work, 2, fallback="silent") == [100, 100]


def test_ranks_that_find_other_columns_are_refused(tmp_path):
    paths = [tmp_path / "0.db", tmp_path / "1.db"]
    write_table(paths[0], ROWS)
    write_table(paths[1], ROWS.cast({"id": pl.Float64}))

    def work(engine):
        connect = spmd.rank_local(connecting_to(paths[engine.rank]))
        pl.scan_database("t", connect).collect(engine=engine)

    with pytest.raises(spmd.CollectiveMismatchError, match="finds the columns id: Float64"):
        on_ranks(work, 2, fallback="silent")


def test_scans_on_other_threads_are_not_taken_for_each_other(uri):
    def work(engine):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(pl.scan_database("t", uri).collect, engine=engine).result()

    with pytest.raises(spmd.ScopeError):
        on_ranks(work, 2, fallback="silent")


@pytest.fixture
def refusing_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def test_a_password_is_never_shown(refusing_port, caplog):
    caplog.set_level(logging.DEBUG, "polars_spmd")
    address = f"127.0.0.1:{refusing_port}/shop"

    def work(engine):
        shown = []
        for uri, error in (
            (f"postgresql://ann:hunter2@{address}?password=hunter2", pl.exceptions.ComputeError),
            (f"postgresql://ann:hunter2{engine.rank}@{address}", spmd.CollectiveMismatchError),
        ):
            scan = pl.scan_database("t", uri, schema=ROWS.schema)
            with pytest.raises(error) as caught:
                scan.collect(engine=engine)
            shown += [*traceback.format_exception_only(caught.value), engine.explain(scan)]
        return "\n".join([*shown, engine.profiles().write_json()])

    shown = "\n".join(on_ranks(work, 2, fallback="silent")) + caplog.text
    assert "Connection refused" in shown
    assert "hunter2" not in shown
