"""Modes, types, partitions and fallbacks of the writes, read back by other programs."""

import json
import os
import threading
from datetime import UTC, date, datetime, time
from decimal import Decimal
from urllib.parse import unquote

import deltalake
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from pyiceberg import transforms
from pyiceberg.schema import Schema
from pyiceberg.table.sorting import NullOrder
from pyiceberg.types import LongType, NestedField, UUIDType

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.lakehouse.sink import TableSink
from polars_spmd.streaming.lakehouse.write_folder import WriteFolder
from tests.streaming.lakehouse.support import numbered, same_rows, spread, upserted
from tests.support.ranks import on_ranks

needs_polars_2 = pytest.mark.skipif(IS_POLARS_1, reason="Polars 1 lacks this argument")

TYPES = pl.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "flag": [True, False, None, True],
        "small": pl.Series([-7, 0, None, 2**31 - 1], dtype=pl.Int32),
        "real": [-0.5, float("inf"), None, 1e-30],
        "amount": pl.Series(
            [Decimal("-1.25"), Decimal("99.99"), None, Decimal(0)], dtype=pl.Decimal(9, 2)
        ),
        "day": [date(1969, 12, 31), date(2026, 2, 28), None, date(1, 1, 1)],
        "local": [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2026, 1, 1), None, None],
        "utc": [
            datetime(1960, 5, 1, 1, 2, 3, 4, UTC),
            None,
            datetime(2026, 1, 1, tzinfo=UTC),
            None,
        ],
        "text": ["é" * 3, "x", None, "long" * 30],
        "bytes": [b"\x00\xff", b"", None, b"abc"],
        "items": [[1, None], [], None, [3]],
        "point": [{"x": 1.5, "y": "a"}, None, {"x": None, "y": None}, {"x": 0.0, "y": "b"}],
    }
)


def write(how, rows, *arguments, ranks=3, settings=None, **options):
    return on_ranks(
        lambda e: how(e, spread(e, rows), *arguments, **options), ranks, settings=settings
    )


def sink_delta(engine, lf, target, **options):
    engine.sink_delta(lf, target, **options)


def test_all_types(table):
    table.create(TYPES.clear())
    write(table.append, TYPES.select(reversed(TYPES.columns)))
    write(table.upsert, TYPES.tail(2))
    table.check(TYPES)


@pytest.mark.parametrize("name", ["flag", "small", "real", "amount", "day", "local", "utc"])
def test_partitions_of_every_type(table, name):
    rows = TYPES.select("id", name)
    if name == "amount":  # deltalake itself cannot read a negative one.
        rows = rows.with_columns(pl.col(name).abs())
    table.create(rows.clear(), name)
    write(table.append, rows)
    write(table.upsert, rows.head(2))
    same_rows(table.rows(), rows)
    same_rows(pl.DataFrame(table.by_library()).cast(rows.schema), rows)


TRANSFORMS = {
    "id": [transforms.BucketTransform(3), transforms.TruncateTransform(2)],
    "small": [transforms.BucketTransform(5), transforms.TruncateTransform(10)],
    "amount": [transforms.BucketTransform(4), transforms.TruncateTransform(50)],
    "day": [transforms.YearTransform(), transforms.DayTransform(), transforms.BucketTransform(7)],
    "local": [transforms.MonthTransform(), transforms.DayTransform(), transforms.HourTransform()],
    "utc": [transforms.HourTransform(), transforms.BucketTransform(9)],
    "text": [transforms.BucketTransform(8), transforms.TruncateTransform(2)],
    "bytes": [transforms.BucketTransform(8), transforms.TruncateTransform(1)],
}


@pytest.mark.parametrize("turn", range(3))
def test_icebergs_transforms(iceberg, turn):
    rows = TYPES.select(*TRANSFORMS)
    with iceberg.create(rows.clear()).load().update_spec() as spec:
        for name, choices in TRANSFORMS.items():
            spec.add_field(name, choices[turn % len(choices)])
    write(lambda engine, lf: iceberg.upsert(engine, lf), rows)
    table = iceberg.load()
    for task in table.scan().plan_files():
        row = pl.read_parquet(task.file.file_path).row(0, named=True)
        for field, value in zip(table.spec().fields, task.file.partition, strict=True):
            source = table.schema().find_field(field.source_id)
            assert value == field.transform.transform(source.field_type)(row[source.name]), field
    write(iceberg.upsert, rows.head(3))
    iceberg.check(rows)


def test_times_and_uuids_in_iceberg(iceberg):
    iceberg.catalog.create_namespace("space")
    table = iceberg.catalog.create_table(iceberg.NAME, Schema(NestedField(1, "id", UUIDType())))
    with table.update_schema() as schema:
        schema.union_by_name(pa.schema([("at", pa.time64("us"))]))
    rows = pl.DataFrame({"id": [b"a" * 16, b"b" * 16], "at": [time(1, 2, 3, 4), None]})
    write(iceberg.append, rows)
    write(iceberg.upsert, rows.tail(1).with_columns(at=time(5)))
    assert sorted(iceberg.by_library()["at"].to_pylist()) == [time(1, 2, 3, 4), time(5)]


def test_every_rank_writes_and_order_is_kept(iceberg):
    iceberg.create(numbered(0, 0))
    results = write(iceberg.append, numbered(0, 30))
    assert [each.item() for each in results] == [iceberg.load().metadata_location] * 3
    assert len(iceberg.files()) == 2
    assert_frame_equal(iceberg.rows(), numbered(0, 30))


def test_a_small_partition_gets_one_file_and_a_large_one_a_file_on_each_rank(table):
    rows = numbered(0, 900).with_columns(
        part=pl.when(pl.col("id") % 3 > 0).then(-1).otherwise("id")
    )
    table.create(rows.clear(), "part")
    settings = {"partition_bytes": 1 << 10, "batch_rows": 16}
    write(table.append, rows, ranks=2, settings=settings)
    assert len(table.files()) == 300 + 2
    same_rows(table.rows(), rows)


@pytest.mark.parametrize("strategy", ["by size", "spill"])
def test_large_and_small_partitions_side_by_side(table, strategy):
    part = pl.when(pl.col("id") % 1000 == 7).then("id").when(pl.col("part") > 0).then("part")
    rows = numbered(0, 60_000).with_columns(part=part)
    table.create(rows.clear(), "part")
    on_ranks(lambda engine: table.append(engine, spread(engine, rows)), 3, strategy)
    assert len(table.files()) == 60 + 3
    same_rows(table.rows(), rows)
    assert all(pl.read_parquet(path)["id"].is_sorted() for path in table.files())


@pytest.mark.parametrize("strategy", ["spill", "shuffle", "bloom filter", "stealing", "unforced"])
def test_an_upsert_by_any_join_strategy(table, strategy):
    rows = numbered(0, 60).with_columns(name=pl.format("n{}", pl.col("id") % 7))
    table.create(rows, "part")
    changes = rows.tail(30).with_columns(pl.col("id") + 14, value=pl.lit(5, pl.Int64))
    on_ranks(lambda e: table.upsert(e, spread(e, changes), on=["name", "id"]), 3, strategy)
    same_rows(table.rows(), upserted(rows, changes, ["name", "id"]))
    assert len(table.files()) == 3


def test_an_upsert_that_only_deletes_needs_only_keys(table):
    table.create(numbered(0, 9))
    write(table.upsert, numbered(0, 5).select("id"), delete=pl.lit(True))
    with pytest.raises(pl.exceptions.SchemaError, match="lack part, value"):
        write(table.upsert, numbered(5, 8).select("id"), delete=pl.col("id") < 7)
    write(table.upsert, numbered(5, 7, 1), delete=pl.col("part") == 0)
    table.check(pl.concat([numbered(5, 6, 1), numbered(7, 9)]))
    write(table.upsert, numbered(0, 0))
    write(table.upsert, numbered(0, 9).select("id"), delete=pl.lit(True))
    assert (table.rows().height, table.commits()) == (0, 4)


def test_the_users_table_object_follows(table):
    table.create(numbered(0, 3))
    scan = pl.scan_delta if isinstance(table.load(), deltalake.DeltaTable) else pl.scan_iceberg

    def work(engine):
        own = table.load()
        for start in (2, 4):
            engine.upsert(numbered(start, start + 3).lazy(), own, on="id")
        return scan(own).collect().height

    assert on_ranks(work) == [7] * 3


@pytest.mark.parametrize(
    ("rows", "options", "error", "text"),
    [
        (numbered(0, 3), {"on": []}, ValueError, "at least one"),
        (numbered(0, 3), {"on": pl.col("id")}, TypeError, "column's name"),
        (numbered(0, 3), {"on": "key"}, pl.exceptions.ColumnNotFoundError, "'key'"),
        (numbered(0, 3), {"delete": pl.col("id")}, TypeError, "true or false"),
        (numbered(0, 3).with_columns(z=1), {}, pl.exceptions.SchemaError, "have z"),
        (numbered(0, 3).drop("value"), {}, pl.exceptions.SchemaError, "lack value"),
        (numbered(0, 3).with_columns(value=0.5), {}, pl.exceptions.SchemaError, "value is Float64"),
    ],
)
def test_bad_upserts(table, rows, options, error, text):
    table.create(numbered(0, 3))
    with pytest.raises(error, match=text):
        write(table.upsert, rows, **options)
    assert table.commits() == 1


def test_a_null_in_a_required_column(table):
    fields = [pa.field("id", pa.int64(), nullable=False), pa.field("value", pa.int64())]
    rows = pl.DataFrame({"id": [1, 2, None], "value": 0}, dict.fromkeys(["id", "value"], pl.Int64))
    table.create(
        pa.schema(fields) if hasattr(table, "catalog") else pa.schema(fields).empty_table()
    )
    with pytest.raises(ValueError, match="id has a null"):
        write(table.append, rows)
    assert not table.stored_files()


def test_new_columns_in_the_same_commit(table):
    old = numbered(0, 4).with_columns(point=pl.struct(x="id"))
    new = (
        numbered(4, 8)
        .drop("value")
        .with_columns(point=pl.struct(y="part", x="id"), note=pl.lit("n"))
    )
    table.create(old)
    write(table.append, new, schema_mode="merge")
    assert table.commits() == 2
    widened = old.with_columns(point=pl.struct(x="id", y=pl.lit(None, pl.Int64)))
    new = new.with_columns(point=pl.struct(x="id", y="part"))
    table.check(pl.concat([widened, new], how="diagonal"))
    write(table.overwrite, TYPES, schema_mode="overwrite")
    table.check(TYPES)


def test_deltas_modes(delta):
    rows = numbered(0, 9)
    with pytest.raises(FileNotFoundError, match=r"engine\.sink_delta"):
        write(delta.upsert, rows)
    write(sink_delta, rows, delta.folder, partition_by=["part"])
    assert (len(delta.files()), delta.load().metadata().partition_columns) == (3, ["part"])
    with pytest.raises(FileExistsError, match="already exists"):
        write(sink_delta, rows, delta.folder)
    write(sink_delta, rows, delta.folder.as_uri(), mode="ignore")
    assert delta.commits() == 1
    write(delta.overwrite, rows.head(1).with_columns(z=1), "part = 0", schema_mode="merge")
    kept = rows.filter(pl.col("part") > 0)
    delta.check(pl.concat([kept, rows.head(1).with_columns(z=1)], how="diagonal"))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mode": "merge"}, "engine.upsert"),
        ({"mode": "append", "predicate": "id = 1"}, "need mode='overwrite'"),
        ({"mode": "append", "partition_by": "id"}, "partitioned by"),
        ({"mode": "overwrite", "predicate": "id < 2"}, "does not meet the predicate"),
        ({"mode": "overwrite", "predicate": "id / 2 = 0"}, "may not mean here"),
        ({"mode": "overwrite", "predicate": "id + 100 > 0"}, "may not mean here"),
        ({"mode": "overwrite", "predicate": "id > 1 + 2"}, "may not mean here"),
        ({"mode": "overwrite", "predicate": "id * 0.5 > 0"}, "may not mean here"),
        ({"mode": "overwrite", "predicate": r"'a' LIKE 'a\_b'"}, "backslash"),
        ({"mode": "overwrite", "schema_mode": "overwrite", "partition_by": "id"}, "partitioned by"),
        ({"mode": "overwrite", "predicate": "true) AS a, (false"}, "cannot be used"),
        ({"mode": "overwrite", "predicate": " OR ".join(["id = 1"] * 300)}, "nested too deeply"),
        ({"mode": "overwrite", "predicate": "nothing = 1"}, "nothing"),
        ({"mode": "overwrite", "predicate": pl.col("id") >= pl.col("id").min()}, "each row alone"),
    ],
)
def test_bad_delta_writes(delta, options, text):
    delta.create(numbered(0, 9), "part")
    with pytest.raises(ValueError, match=text):
        write(sink_delta, numbered(0, 9), delta.uri, **options)
    assert (delta.commits(), len(delta.stored_files())) == (1, 3)


@pytest.mark.parametrize(
    "predicate",
    [
        "day >= '2026-01-01' AND day < DATE '2027-01-01'",
        "day BETWEEN '1960-01-01' AND '2026-12-31' OR text IS NULL",
        "id NOT IN (1, 3) AND NOT flag",
        "NOT (id IN (1, 3)) AND NOT (text = 'cast(''a::b')",
        "day >= CAST('2026-01-01' AS DATE) OR day < '1970-01-01'::date",
        "\"text\" LIKE 'lo%' OR small = -7",
        "real > 0.5 OR amount = -1.25",
        "real BETWEEN -0.5 AND 0.5 AND text IN ('x', 'ééé')",
        "small NOT IN (0, NULL) OR id > 3.5",
        "local > '2000-01-01 00:00:00' OR amount < 0",
        pytest.param(
            "utc < '2000-01-01T00:00:00Z' OR utc > '2026-01-01T12:00:00+02:00'",
            marks=pytest.mark.skipif(IS_POLARS_1, reason="Polars 1 refuses it"),
        ),
    ],
)
def test_a_predicate_means_what_it_does_in_deltalake(delta, predicate):
    delta.create(TYPES.with_columns(pl.col("small").clip(-9, 9)))
    matching = pl.DataFrame(delta.by_library(predicate))["id"].to_list()
    write(delta.overwrite, TYPES.clear(), predicate)
    assert sorted([*delta.rows()["id"], *matching]) == [1, 2, 3, 4]


@pytest.mark.parametrize("logged", ["München", "a%3Db", "a%2Bb", "M%c3%bcnchen"])
def test_a_file_that_deltalake_would_not_remove(delta, logged):
    rows = numbered(0, 2)
    deltalake.DeltaTable.create(delta.uri, deltalake.Schema.from_arrow(rows.schema))
    rows.write_parquet(file := delta.folder / f"{unquote(logged)}.parquet")
    add = {"path": f"{logged}.parquet", "partitionValues": {}, "size": file.stat().st_size}
    add |= {"modificationTime": 1, "dataChange": True}
    (delta.folder / "_delta_log" / f"{1:020}.json").write_text(json.dumps({"add": add}))
    for how, *where in ([delta.upsert], [delta.overwrite], [delta.overwrite, "id = 0"]):
        with pytest.raises(NotImplementedError, match="spells that path"):
            write(how, numbered(0, 1, 1), *where)
    assert (delta.commits(), delta.stored_files()) == (2, {str(file)})
    write(delta.upsert, numbered(2, 3))
    same_rows(delta.rows(), numbered(0, 3))


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (pl.Float64, pl.Int64),
        (pl.Float32, pl.Int32),
        (pl.Float32, pl.Float64),
        (pl.Datetime("us"), pl.Datetime("ns")),
    ],
)
def test_a_key_is_never_rounded(table, stored, given):
    table.create(numbered(0, 3).cast({"id": stored}))
    with pytest.raises(pl.exceptions.SchemaError, match="Cast it yourself"):
        write(table.upsert, numbered(0, 3).cast({"id": given}))


def test_integers_are_not_rounded_into_iceberg(iceberg):
    rows = numbered(0, 3).cast({"value": pl.Float64})
    iceberg.create(rows.clear())
    with pytest.raises(pl.exceptions.SchemaError, match="value is Int64"):
        write(iceberg.append, numbered(0, 3, 2**53 + 1))
    write(iceberg.append, rows.cast({"value": pl.Int32}))
    same_rows(iceberg.rows(), rows)


def test_local_times_keep_the_features_that_the_protocol_implied(delta):
    delta.create(numbered(0, 3), properties={"delta.appendOnly": "true"})
    rows = numbered(3, 5).with_columns(at=datetime(2026, 1, 1))
    write(delta.append, rows, schema_mode="merge")
    assert {*delta.load().protocol().writer_features} == {
        "appendOnly",
        "invariants",
        "timestampNtz",
    }
    delta.check(pl.concat([numbered(0, 3), rows], how="diagonal"))


def test_new_columns_after_nested_ones(delta):
    rows = TYPES.select("point", "items", "id")
    delta.create(rows.drop("id"))
    with pytest.raises(NotImplementedError, match="only nested columns"):
        write(delta.append, rows, schema_mode="merge")
    write(delta.overwrite, rows, schema_mode="merge")
    write(delta.append, rows.with_columns(z=1), schema_mode="merge")
    delta.check(pl.concat([rows, rows.with_columns(z=1)], how="diagonal"))


@pytest.mark.parametrize("point", [None, {"x": None}])
def test_a_null_in_a_required_field(table, point):
    schema = pa.schema([("point", pa.struct([pa.field("x", pa.int64(), nullable=False)]))])
    table.create(schema if hasattr(table, "catalog") else schema.empty_table())
    with pytest.raises(ValueError, match="a part of point"):
        write(table.append, pl.DataFrame({"point": [{"x": 1}, point]}))
    assert not table.stored_files()


def test_a_key_whose_name_looks_like_a_pattern(table):
    def named(rows):
        return rows.rename({"id": "^a.*$"})

    table.create(named(numbered(0, 4)))
    write(table.upsert, named(numbered(2, 6, 1)), on="^a.*$")
    assert sorted(table.rows().rows()) == [*numbered(0, 2).rows(), *numbered(2, 6, 1).rows()]


def test_replacing_files_whose_partition_value_is_nan(iceberg):
    rows = numbered(0, 4).with_columns(part=pl.Series([float("nan"), 1.0] * 2))
    iceberg.create(rows.clear(), "part")
    on_ranks(lambda engine: iceberg.append(engine, rows.lazy()))
    changes = rows.head(1).with_columns(pl.col("value") + 1)
    on_ranks(lambda engine: iceberg.upsert(engine, changes.lazy()))
    same_rows(iceberg.rows(), upserted(rows, changes))
    on_ranks(lambda engine: iceberg.overwrite(engine, changes.lazy()))
    same_rows(iceberg.rows(), changes)


def test_replacing_files_of_a_dropped_partition_column_is_refused(iceberg):
    rows = iceberg.create(numbered(0, 4), "part").rows().drop("part")
    iceberg.load().update_spec().remove_field("part").commit()
    iceberg.load().update_schema().delete_column("part").commit()
    with pytest.raises(NotImplementedError, match="partitioned by part, whose column has been"):
        on_ranks(lambda engine: iceberg.upsert(engine, rows.head(1).lazy()))
    same_rows(iceberg.rows(), rows)
    assert iceberg.stored_files() == iceberg.files()


def test_a_partition_column_whose_name_looks_like_a_pattern(delta):
    rows = numbered(0, 3).rename({"part": "*"})
    with pytest.raises(ValueError, match="for a pattern"):
        write(delta.append, rows, partition_by="*")
    delta.create(rows, "*")
    with pytest.raises(ValueError, match="for a pattern"):
        write(delta.upsert, rows)


@pytest.mark.parametrize(
    ("dtype", "predicate"),
    [
        (pl.Float32, "value IN (0.1, 0.3)"),
        (pl.Float32, "value BETWEEN 0.1 AND 0.3"),
        (pl.Decimal(9, 2), "value = CAST(1.245 AS DECIMAL(9, 2))"),
        (pl.Decimal(9, 2), "value = CAST(1.24 AS REAL)"),
        (pl.Datetime("us"), "value >= '2020-01-01T12:00:00+02:00'"),
        (pl.Date, "value < TIMESTAMP '2020-01-01 12:00:00'"),
        (pl.Date, "value < TIMESTAMPTZ '2020-01-01 12:00:00'"),
        (pl.Date, "value = CAST('02/01/2024' AS DATE)"),
        (pl.Date, "value IN ('02/01/2024')"),
        (pl.Datetime("us"), "value >= CAST(1704067200 AS TIMESTAMP)"),
        (pl.Datetime("us"), "value >= 1704067200"),
        (pl.Datetime("us"), "value <= '2024-01-01 10:00:00.123456'::timestamp(3)"),
        (pl.Int64, "value < CAST(TIMESTAMP '2024-01-01 00:00:00' AS BIGINT)"),
    ],
)
def test_a_predicate_that_would_select_other_rows(delta, dtype, predicate):
    rows = numbered(0, 3).cast({"value": dtype})
    delta.create(rows)
    with pytest.raises(ValueError, match="pass a Polars expression"):
        write(delta.overwrite, rows.clear(), predicate)


def test_a_new_delta_table_has_the_types_that_deltalake_gives(delta, tmp_path):
    rows = pl.DataFrame(
        [
            pl.Series("count", [1, 2], pl.UInt32),
            pl.Series("kind", ["a", "b"], pl.Categorical),
            pl.Series("at", [1_000, 2_001], pl.Datetime("ns", "Asia/Tokyo")),
            pl.Series("pair", [[1, 2], None], pl.Array(pl.UInt8, 2)),
        ]
    )
    write(sink_delta, rows, delta.uri)
    rows.cast({"kind": pl.String, "pair": pl.List(pl.UInt8)}).write_delta(tmp_path / "plain")
    delta.check(pl.read_delta(str(tmp_path / "plain")))
    with pytest.raises(pl.exceptions.InvalidOperationError, match="count"):
        write(delta.append, rows.with_columns(pl.col("count") + 2**31))


def test_a_failed_create_leaves_no_folder(delta):
    with pytest.raises(ValueError, match="empty string"):
        write(sink_delta, pl.DataFrame({"a": 1, "b": ["x", ""]}), delta.uri, partition_by="b")
    assert not delta.folder.exists()


def test_two_appends_may_both_create_the_table(delta, monkeypatch):
    create = deltalake.transaction.create_table_with_add_actions

    def second(*arguments, **options):
        delta.add(numbered(0, 3))
        create(*arguments, **options)

    monkeypatch.setattr(deltalake.transaction, "create_table_with_add_actions", second)
    write(delta.append, numbered(3, 6))
    delta.check(numbered(0, 6))


@needs_polars_2
def test_polars_own_sink_delta(delta):
    for mode in ("error", "append", "overwrite", "append"):
        write(
            lambda e, lf, mode=mode: lf.sink_delta(delta.uri, mode=mode, engine=e), numbered(0, 6)
        )
    assert (delta.commits(), len(delta.files())) == (4, 4)
    delta.check(pl.concat([numbered(0, 6)] * 2))


def test_a_write_that_polars_leaves_to_deltalake_is_refused(delta):
    def work(engine):
        numbered(0, 3).lazy().sink_delta(
            delta.uri, delta_write_options={"name": "t"}, engine=engine
        )

    with pytest.raises(spmd.SPMDError, match=r"engine\.sink_delta"):
        on_ranks(work)
    assert not delta.folder.exists()
    on_ranks(work, 1)
    same_rows(delta.rows(), numbered(0, 3))


@needs_polars_2
def test_iceberg_creates_the_table_with_its_rows(iceberg):
    def create(engine, lf):
        options = {"create_if_not_exists": True, "create_namespace_if_not_exists": True}
        options |= {"catalog": iceberg.catalog, "snapshot_properties": {"by": "me"}}
        lf.cast({"id": pl.UInt8}).sink_iceberg(
            iceberg.NAME, mode="append", engine=engine, **options
        )

    with pytest.raises(pl.exceptions.InvalidOperationError):
        write(create, numbered(250, 260))
    assert not iceberg.catalog.table_exists(iceberg.NAME)
    write(create, numbered(0, 9))
    assert iceberg.load().current_snapshot().summary["by"] == "me"
    iceberg.check(numbered(0, 9).cast({"id": pl.Int32}))


@needs_polars_2
def test_a_dynamic_overwrite(iceberg):
    rows = numbered(0, 12).with_columns(pl.col("part").replace(2, None))
    iceberg.create(rows.head(6))
    with iceberg.load().update_spec() as spec:
        spec.add_identity("part")
    iceberg.add(rows.tail(6))
    new = rows.filter(pl.col("id").is_in([0, 2]))
    write(iceberg.overwrite, new, partition_overwrite="dynamic")
    iceberg.check(pl.concat([rows.filter(pl.col("part") == 1), new]))


def test_icebergs_sort_order(iceberg):
    with iceberg.create(numbered(0, 0), "part").load().update_sort_order() as order:
        order.desc("id", transforms.IdentityTransform(), NullOrder.NULLS_LAST)
    for rows in (numbered(0, 30), numbered(20, 40)):
        write(iceberg.upsert, rows.sample(fraction=1, shuffle=True, seed=0))
    for task in iceberg.load().scan().plan_files():
        assert task.file.sort_order_id == iceberg.load().sort_order().order_id
        assert pl.read_parquet(task.file.file_path)["id"].is_sorted(descending=True)
    iceberg.check(numbered(0, 40))


def test_a_new_schema_meanwhile_is_a_conflict(iceberg, monkeypatch):
    iceberg.create(numbered(0, 3))
    verify = WriteFolder.verify

    def altered(*arguments):
        with iceberg.load().update_schema() as schema:
            schema.delete_column("value")
        with iceberg.load().update_schema() as schema:
            schema.add_column("value", LongType())
        return verify(*arguments)

    monkeypatch.setattr(WriteFolder, "verify", altered)
    with pytest.raises(spmd.CommitConflictError, match="another schema"):
        write(iceberg.append, numbered(3, 6))
    assert len(iceberg.stored_files()) == 1


def test_a_file_that_has_gone_is_not_committed(table, monkeypatch):
    table.create(numbered(0, 0))
    verify = WriteFolder.verify
    monkeypatch.setattr(
        WriteFolder, "verify", lambda *a: os.remove(min(table.stored_files())) or verify(*a)
    )
    with pytest.raises(spmd.SPMDError, match="does not see the file"):
        write(table.append, numbered(0, 9))
    assert (table.files(), table.stored_files()) == (set(), set())


def test_a_cancelled_write_removes_its_files(table, monkeypatch):
    table.create(numbered(0, 0))
    vote, all_have_written = TableSink.vote, threading.Barrier(3, timeout=60)

    def cancelled(sink, context):
        all_have_written.wait()
        if context.rank == 2:
            raise spmd.QueryCancelledError("enough")
        vote(sink, context)

    monkeypatch.setattr(TableSink, "vote", cancelled)
    with pytest.raises(spmd.QueryCancelledError):
        write(table.append, numbered(0, 9))
    assert (table.files(), table.stored_files()) == (set(), set())


def test_ranks_that_write_differently_are_refused(delta):
    delta.create(numbered(0, 9))
    with pytest.raises(spmd.CollectiveMismatchError):
        on_ranks(lambda e: delta.overwrite(e, numbered(0, 0).lazy(), pl.col("id") == e.rank))
    assert delta.commits() == 1
