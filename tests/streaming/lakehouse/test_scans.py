"""Scans of tables against plain Polars: pruning, time travel, and what is refused."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import deltalake
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pyiceberg.types import LongType

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.engine.agreement import row_orders
from polars_spmd.engine.agreement.credentials import has_credentials
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.lakehouse import extras
from tests.streaming.lakehouse.support import by_name, numbered, same_rows
from tests.support.ranks import ON_FILES, on_ranks


def filled(table, partition_by=None):
    table.create(numbered(0, 40), partition_by)
    for start in (40, 80, 120, 160):
        table.add(numbered(start, start + 40, start))
    return table


def collected(lf, *arguments, **options):
    return on_ranks(lambda engine: lf.collect(engine=engine), *arguments, **options)[0]


@pytest.mark.parametrize("partition_by", [None, "part"])
def test_queries_equal_plain_polars(table, partition_by):
    scan = filled(table, partition_by).scan()
    few = scan.filter(pl.col("id").is_between(50, 60)).select("id", other="value")
    ordered = [scan, scan.with_row_index("n", 5).filter(pl.col("id") > 90), scan.tail(7), few]
    ordered += [scan.select("part"), scan.filter(pl.col("id") < 0), scan.select(pl.len())]
    ordered += [pl.concat([scan.with_row_index().drop("index"), scan]).head(230)]
    unordered = [scan.join(few, on="id"), scan.group_by("part").agg(pl.col("value").sum())]
    for strategy in ("by size", "unforced", *ON_FILES[:-1]):
        queries = ordered + unordered if strategy in ("by size", "unforced") else unordered
        found = on_ranks(lambda e, q=queries: [lf.collect(engine=e) for lf in q], 3, strategy)[0]
        for query, rows in zip(queries, found, strict=True):
            in_order = any(query is each for each in ordered)
            assert_frame_equal(rows, query.collect(), check_row_order=in_order)


def test_ranks_read_equal_shares(table):
    scan = filled(table).scan()
    heights = on_ranks(lambda engine: engine.collect_local(scan).height, 2)
    assert sum(heights) == 200
    assert min(heights) >= 80


@pytest.mark.parametrize(
    ("partition_by", "test"), [("part", pl.col("part") == 1), (None, pl.col("id") >= 165)]
)
def test_files_that_are_ruled_out_are_not_read(table, partition_by, test):
    expected = filled(table, partition_by).rows().filter(test)
    for path in table.files():
        if not pl.read_parquet(path)["id"].is_in(expected["id"].implode()).any():
            os.remove(path)
    same_rows(collected(table.scan().filter(test)), expected)
    assert all(on_ranks(lambda engine: engine.collect_local(table.scan().filter(test)).height))


def test_an_empty_table(table):
    rows = table.create(numbered(0, 0), "part").scan()
    assert_frame_equal(collected(rows), numbered(0, 0))
    assert collected(rows.filter(pl.col("id") > 1).select(pl.len())).item() == 0


def test_time_travel(table):
    first = table.create(numbered(0, 10)).version()
    loaded = table.load()
    table.add(numbered(10, 20))
    scan_of = pl.scan_delta if isinstance(loaded, deltalake.DeltaTable) else pl.scan_iceberg
    for old in (table.scan(first), scan_of(loaded)):
        same_rows(collected(old), numbered(0, 10))
        same_rows(collected(table.scan().join(old, on="id", how="anti")), numbered(10, 20))


def test_threads_do_not_swap_two_versions(delta):
    delta.create(numbered(0, 10)).add(numbered(10, 20))

    def work(engine):
        tables = [deltalake.DeltaTable(delta.uri, version) for version in (0, 1)]
        futures = {}

        def start(version):
            futures[version] = pl.scan_delta(tables[version]).collect(
                engine=engine, background=True
            )

        for version in (engine.rank, 1 - engine.rank):
            thread = threading.Thread(target=start, args=(version,))
            thread.start()
            thread.join()
        return [futures[version].fetch_blocking().height for version in (0, 1)]

    assert on_ranks(work, 2) == [[10, 20]] * 2


@pytest.mark.parametrize(
    "first_use", [collected, pl.LazyFrame.collect, pl.LazyFrame.collect_schema]
)
def test_a_scan_keeps_its_columns(delta, first_use):
    loaded = delta.create(numbered(0, 30)).load()
    lf, plain = pl.scan_delta(loaded), pl.scan_delta(loaded)
    first_use(lf)
    plain.collect()
    wider = numbered(20, 40).with_columns(new=1)
    deltalake.write_deltalake(loaded, wider, mode="append", schema_mode="merge")
    for query in (lambda f: f, lambda f: f.unique().select(pl.len()), lambda f: f.sql("FROM self")):
        same_rows(collected(query(lf)), query(plain).collect())


def test_a_scan_keeps_one_version_on_all_ranks(table):
    table.create(numbered(0, 30))

    def work(engine):
        lf = by_name(table)
        lf.collect(engine=engine)
        if engine.rank == 0:
            table.add(numbered(30, 40))
        engine.comm.barrier()
        own = engine.partitioned(lf.filter(pl.col("id") % 2 == engine.rank))
        return [each.collect(engine=engine).height for each in (own, lf, lf.sql("FROM self"))]

    assert on_ranks(work, 2) == [[30] * 3] * 2


def test_a_thread_may_scan_what_only_one_rank_has_loaded(table):
    table.create(numbered(0, 30))

    def work(engine):
        lf = by_name(table)
        if engine.rank == 0:
            lf.collect_schema()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lf.collect, engine=engine).result().height

    assert on_ranks(work, 2) == [30, 30]


def test_scans_of_two_versions_that_ranks_pair_are_refused(delta):
    delta.create(numbered(0, 30))

    def work(engine):
        old = delta.scan()
        old.collect(engine=engine)
        if engine.rank == 0:
            delta.add(numbered(30, 40))
        with pytest.raises(spmd.ScopeError, match="different versions"):
            (old if engine.rank else delta.scan()).collect(engine=engine)

    on_ranks(work, 2)


def test_threads_with_table_objects_of_two_versions_are_refused(delta, monkeypatch):
    monkeypatch.setattr(row_orders, "PATIENCE", 0.2)
    delta.create(numbered(0, 10)).add(numbered(10, 20))

    def work(engine):
        lf = pl.scan_delta(deltalake.DeltaTable(delta.uri, engine.rank))
        lf.collect()
        with ThreadPoolExecutor(1) as pool, pytest.raises(spmd.ScopeError, match="table object"):
            pool.submit(lf.collect, engine=engine).result()

    on_ranks(work, 2)


@pytest.mark.skipif(IS_POLARS_1, reason="Polars 1 follows the table's schema")
def test_a_schema_that_has_changed_under_a_scan_is_refused(iceberg):
    loaded = iceberg.create(numbered(0, 10)).load()
    lf = pl.scan_iceberg(loaded)
    lf.collect()
    for old, new in [("id", "other"), ("value", "id"), ("other", "value")]:
        loaded.update_schema().rename_column(old, new).commit()
    with pytest.raises(pl.exceptions.ComputeError, match="schema changed"):
        collected(lf)


def test_time_travel_to_before_a_column_was_added(iceberg):
    first = iceberg.create(numbered(0, 10)).version()
    iceberg.load().update_schema().add_column("i", LongType()).commit()
    iceberg.add(iceberg.rows())
    assert collected(iceberg.scan(first).filter(pl.col("id") > 7).select("id")).height == 2


@pytest.mark.parametrize("text", ["東" * 30, "__HIVE_DEFAULT_PARTITION__"])
def test_a_partition_value_that_the_path_does_not_have(delta, text):
    rows = numbered(0, 4).with_columns(part=pl.lit(text))
    on_ranks(lambda engine: delta.append(engine, rows.lazy(), partition_by="part"))
    if IS_POLARS_1:
        with pytest.raises(NotImplementedError, match="Use Polars 2"):
            on_ranks(lambda engine: delta.upsert(engine, rows.head(1).lazy()))
    else:
        same_rows(collected(delta.scan()), rows)


def test_options_of_several_kinds_on_another_thread():
    options = {"aws_allow_http": "true", "aws_region": "here"}
    scan = pl.scan_parquet("s3://bucket/a.parquet", storage_options=options)
    assert has_credentials([StepReader().read(scan)])


def test_a_column_that_older_files_lack(delta):
    delta.create(numbered(0, 10).drop("value"))
    deltalake.write_deltalake(delta.uri, numbered(10, 20, 1), mode="append", schema_mode="merge")
    assert_frame_equal(collected(delta.scan()), delta.rows())
    assert collected(delta.scan().filter(pl.col("value").is_null())).height == 10


def test_inexact_bounds_in_the_log_lose_no_row(delta):
    rows = pl.DataFrame(
        {
            "at": [datetime(2026, 1, 1, 0, 0, 0, 250)],
            "text": ["t" * 40],
            "amount": [Decimal("12345678901234567.89")],
            "day": [date(2026, 1, 1)],
        }
    )
    log = delta.create(rows).folder / "_delta_log" / f"{0:020}.json"
    actions = [*map(json.loads, log.read_text().splitlines())]
    (add,) = (each["add"] for each in actions if "add" in each)
    cut = {"at": "2026-01-01T00:00:00.000", "text": "t" * 32, "amount": 12345678901234567.89}
    add["stats"] = json.dumps({"numRecords": 1, "minValues": cut, "maxValues": cut})
    log.write_text("\n".join(map(json.dumps, actions)))
    for name in rows.columns:
        assert collected(delta.scan().filter(pl.col(name) == rows[name][0])).height == 1
        on_ranks(lambda engine, name=name: delta.upsert(engine, rows.lazy(), on=name))
        assert delta.rows().height == 1
        (delta.folder / "_delta_log" / f"{1:020}.json").unlink()


@pytest.mark.parametrize("claimed", [0, 7, 1000])
def test_false_counts_in_the_log_lose_no_row(delta, claimed):
    for log in (filled(delta).folder / "_delta_log").glob("*.json"):
        log.write_text(log.read_text().replace(r"numRecords\":40", rf"numRecords\":{claimed}"))
    assert pl.DataFrame(delta.load().get_add_actions())["num_records"].sum() == 5 * claimed
    scan = delta.scan()
    queries = [scan, scan.with_row_index(), scan.select(pl.len()), scan.join(scan, on="id")]
    queries.append(scan.join(scan.select("id"), how="cross").select(pl.len()))
    for strategy in ("by size", "by range"):
        for query in queries:
            same_rows(collected(query, 3, strategy), query.collect())


def test_what_polars_refuses_is_refused_by_name(delta):
    delta.create(numbered(0, 3))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": ["columnMapping"], "writerFeatures": ["columnMapping"]}
    (delta.folder / "_delta_log" / f"{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(Exception, match="columnMapping"):
        delta.rows()
    with pytest.raises(spmd.RemoteError, match=r"DeltaProtocolError.*columnMapping"):
        collected(delta.scan())


def test_a_table_that_polars_reads_through_pyarrow_falls_back(delta):
    scan = pl.scan_delta(delta.create(numbered(0, 9)).uri, use_pyarrow=True)
    with pytest.raises(spmd.FallbackError, match=r"Delta table.*through pyarrow"):
        collected(scan)
    assert_frame_equal(collected(scan, fallback="silent"), numbered(0, 9))


def test_explain_shows_the_table(table):
    scan = filled(table).scan()
    text = on_ranks(lambda engine: engine.explain(scan.filter(pl.col("id") > 3)))[0]
    assert f"scan {type(table).__name__} table" in text
    assert "FALLBACK" not in text


def test_a_missing_library_is_named(delta, monkeypatch):
    scan = delta.create(numbered(0, 3)).scan()
    monkeypatch.setitem(extras._LIBRARIES, "Delta", "no_such_library")
    with pytest.raises(ModuleNotFoundError, match="extra `delta`"):
        collected(scan)
    with pytest.raises(ModuleNotFoundError, match="extra `delta`"):
        on_ranks(lambda engine: delta.append(engine, numbered(0, 3).lazy()))
