"""The faults to rule out. Each case runs on thread ranks, under MPI, and some on a driver.

A case gets a table that does not exist yet, and `job`, which is the same on all its ranks.
"""

import math
from contextlib import contextmanager
from datetime import UTC, datetime

import deltalake
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import LongType

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.streaming.lakehouse.support import (
    Delta,
    Iceberg,
    numbered,
    same_rows,
    spread,
    takes_predicates,
    upserted,
)

CASES = []


def case(*formats):
    def add(function):
        CASES.extend((function, kind) for kind in formats or (Delta, Iceberg))
        return function

    return add


class Job:
    """Lets rank 0 act alone, between the ranks' queries."""

    def __init__(self, engine):
        self.engine = engine

    def alone(self, action):
        comm = self.engine.comm
        comm.barrier()
        return comm.broadcast(action() if comm.rank == 0 else None)

    def do(self, action):
        self.alone(lambda: action() and None)

    def rows(self, rows):
        return spread(self.engine, rows)

    def collect(self, lf):
        return lf.collect(engine=self.engine)

    @contextmanager
    def refused(self, table, error, match):
        """Nothing is committed, and no file is left."""
        before = self.alone(lambda: (table.commits(), table.stored_files()))
        with pytest.raises(error, match=match):
            yield
        assert self.alone(lambda: (table.commits(), table.stored_files())) == before

    @contextmanager
    def around_commit(self, table, wrapper):
        """`wrapper(send)` stands in for the first commit that the library is asked for."""
        owner, name = (deltalake.DeltaTable, "create_write_transaction")
        if isinstance(table, Iceberg):
            owner, name = SqlCatalog, "commit_table"
        original = self.engine.rank == 0 and getattr(owner, name)

        def once(*arguments, **options):
            setattr(owner, name, original)
            return wrapper(lambda: original(*arguments, **options))

        self.do(lambda: setattr(owner, name, once))
        try:
            yield
        finally:
            self.do(lambda: setattr(owner, name, original))

    def racing(self, table, other_writer):
        """The other writer commits when ours has written its files."""
        return self.around_commit(table, lambda send: (other_writer(), send())[1])


def on_one_rank(write):
    """As another job."""

    def run(comm):
        with spmd.SPMDEngine(comm) as engine:
            write(engine)

    return lambda: spmd.run_threads(run, 1)


@case()
def deleted_rows_stay_deleted(job, table):
    gone = [0, 3, 32, 33, 50, 98, 99]
    job.do(lambda: table.create(numbered(0, 100)).delete_positions(gone))
    expected = numbered(0, 100).filter(~pl.col("id").is_in(gone))
    assert_frame_equal(job.collect(table.scan()), expected)
    assert job.collect(table.scan().select(pl.len())).item() == 93
    assert_frame_equal(job.collect(table.scan().with_row_index()), expected.with_row_index())
    assert_frame_equal(job.collect(table.scan().head(40)), expected.head(40))
    assert 0 < job.engine.collect_local(table.scan()).height < 93


@case(Iceberg)
def columns_are_matched_by_field_id(job, table):
    def evolve():
        table.create(numbered(0, 10, 1))
        with table.load().update_schema() as schema:
            schema.rename_column("part", "piece").delete_column("value")
        with table.load().update_schema() as schema:
            schema.add_column("value", LongType())
        table.add(numbered(10, 20, 2).rename({"part": "piece"}))

    job.do(evolve)
    expected = pl.concat([numbered(0, 10, None), numbered(10, 20, 2)]).rename({"part": "piece"})
    same_rows(job.collect(table.scan()), expected)
    assert job.collect(table.scan().filter(pl.col("value") == 1)).is_empty()
    changes = numbered(5, 15, 3).rename({"part": "piece"})
    table.upsert(job.engine, job.rows(changes))
    job.do(lambda: table.check(upserted(expected, changes)))


@case()
def all_ranks_read_one_version(job, table):
    job.do(lambda: table.create(numbered(0, 30)))
    for rank in range(job.engine.size):
        if job.engine.rank == rank:
            scan = table.scan()
            scan.collect_schema()  # It loads the table.
        job.do(lambda rank=rank: table.add(numbered(100 * rank + 100, 100 * rank + 130)))
    same_rows(job.collect(scan), numbered(0, 30))


@case()
def partition_values_come_back(job, table):
    values = [None, "a b", "100%", "%2F", "a/b", "a=b", "é?#*[", "..", " "]
    values += [""] if isinstance(table, Iceberg) else []
    rows = pl.DataFrame({"id": range(2 * len(values)), "key": values * 2})
    job.do(lambda: table.create(rows.clear(), "key"))
    table.append(job.engine, job.rows(rows))
    same_rows(job.collect(table.scan()), rows)
    assert len(table.files()) == len(values)
    changes = rows.head(len(values)).with_columns(pl.col("key").reverse())
    table.upsert(job.engine, job.rows(changes))
    job.do(lambda: table.check(upserted(rows, changes)))


@case(Delta)
def an_empty_partition_value_is_not_turned_into_null(job, table):
    rows = pl.DataFrame({"id": range(6), "key": ["a", None, "b", "a", "b", ""]})
    job.do(lambda: table.create(rows.head(1), "key"))
    with job.refused(table, ValueError, "key has an empty string"):
        table.append(job.engine, job.rows(rows))


@case()
def other_readers_find_rows_by_our_statistics(job, table):
    last = datetime(2026, 1, 1, 0, 0, 0, 7250)
    rows = pl.DataFrame(
        {
            "id": range(4),
            "at": [*(datetime(2025, month, 1) for month in (1, 2, 3)), last],
            "x": [1.0, 2.0, 3.0, math.nan],
            "text": ["a", "b" * 200, "c", "\U0001f600" * 100 + "z"],
        }
    ).with_columns(utc=pl.col("at").dt.replace_time_zone("UTC"))
    job.do(lambda: table.create(rows.clear()))
    table.append(job.engine, job.rows(rows))
    is_delta, text = isinstance(table, Delta), rows["text"][3]
    time = last.isoformat()
    tests = [f"\"at\" >= '{time}'", f"utc = '{time}+00:00'", f"text = '{text}'"]

    def read():
        for where in tests:
            assert len(table.by_library(where)) == len(table.by_duckdb(where)) == 1, where
        assert len(table.by_library("isnan(x)" if is_delta else "x is nan")) == 1
        assert len(table.by_duckdb("x > 5")) == 1
        for test in (pl.col("x") > 5, pl.col("at") >= last, pl.col("text") >= text):
            assert table.scan().filter(test).collect()["id"].to_list() == [3]
        if is_delta:
            files = pl.DataFrame(table.load().get_add_actions()).sort("num_records")["max"].struct
            assert files["x"].to_list() == [1.0, None]
            assert files["utc"].max() >= last.replace(tzinfo=UTC)
        else:
            files = sorted((t.file for t in table.load().scan().plan_files()), key=_record_count)
            assert [3 in each.upper_bounds for each in files] == [True, False]

    job.do(read)


def _record_count(file):
    return file.record_count


@case()
def an_overwrite_removes_exactly_the_matching_rows(job, table):
    if not takes_predicates(table):
        return
    rows = pl.DataFrame({"id": range(12), "x": [10, 20, None, 30] * 3, "y": [0, 1] * 6})
    job.do(lambda: table.create(rows, "y"))
    if isinstance(table, Iceberg):

        def change_spec():
            with table.load().update_spec() as spec:
                spec.remove_field("y").add_identity("x")

        job.do(change_spec)
    table.append(job.engine, job.rows(rows.with_columns(pl.col("id") + 100)))
    before = job.alone(table.rows)
    new = pl.DataFrame({"id": [1000, 1001], "x": 20, "y": [0, 1]}, rows.schema)
    table.overwrite(job.engine, job.rows(new), "x = 20")
    expected = pl.concat([before.filter(pl.col("x").ne_missing(20)), new])
    job.do(lambda: table.check(expected))
    table.overwrite(job.engine, job.rows(new.clear()), pl.col("x") != 10)
    job.do(lambda: table.check(expected.filter(pl.col("x").is_null() | (pl.col("x") == 10))))


@case()
def a_key_twice_is_an_error(job, table):
    job.do(lambda: table.create(numbered(0, 10)))
    rows = pl.concat([numbered(5, 20), numbered(5, 6)])
    with job.refused(table, pl.exceptions.DuplicateError, "id = 5 twice"):
        table.upsert(job.engine, job.rows(rows))


@case()
def writers_of_the_same_rows_conflict(job, table):
    job.do(lambda: table.create(numbered(0, 10), "part"))
    expected = numbered(0, 10)
    writes = {
        "the same key": (table.upsert, numbered(3, 4, 1)),
        "one new key": (table.upsert, numbered(50, 51, 2)),
        "an overwrite": (table.overwrite, numbered(0, 9, 3)),
    }
    for write, rows in writes.values():
        theirs = on_one_rank(lambda engine, w=write, rows=rows: w(engine, rows.lazy()))
        with job.racing(table, theirs), pytest.raises(spmd.CommitConflictError, match="conflict"):
            write(job.engine, job.rows(rows.with_columns(value=pl.lit(-1, pl.Int64))))
        expected = upserted(expected, rows) if write == table.upsert else rows
        same_rows(job.alone(table.rows), expected)
    assert all(pl.read_parquet(path)["value"].min() >= 0 for path in table.stored_files())


@case()
def writers_of_other_rows_all_succeed(job, table):
    job.do(lambda: table.create(numbered(0, 10), "part"))
    with job.racing(table, lambda: table.add(numbered(10, 20))):
        table.append(job.engine, job.rows(numbered(20, 30)))
    with job.racing(table, lambda: table.add(numbered(30, 40))):
        table.upsert(job.engine, job.rows(numbered(5, 15, 1)))
    expected = upserted(numbered(0, 40), numbered(5, 15, 1))
    if takes_predicates(table):
        with job.racing(table, lambda: table.add(numbered(40, 41))):
            table.overwrite(job.engine, job.rows(numbered(0, 1, 2)), "part = 0")
        expected = pl.concat(
            [expected.filter(pl.col("part") > 0), numbered(40, 41), numbered(0, 1, 2)]
        )
    job.do(lambda: table.check(expected))


@case()
def an_overwrite_does_not_undo_what_its_scan_has_missed(job, table):
    job.do(lambda: table.create(numbered(0, 10)))
    scan = table.scan()
    scan.collect_schema()
    job.do(lambda: table.add(numbered(10, 20)))
    for write in (table.overwrite, table.upsert):
        with job.refused(table, spmd.CommitConflictError, "changed since the query's scan"):
            write(job.engine, scan.with_columns(pl.col("value") + 1))
    table.overwrite(job.engine, table.scan().with_columns(pl.col("value") + 1))
    same_rows(job.alone(table.rows), numbered(0, 20, 1))


@case()
def a_lost_reply_leaves_the_rows_there_once(job, table):
    def loses_reply(send):
        send()
        raise ConnectionResetError("the reply is lost")

    def loses_request(send):
        raise ConnectionResetError("the request is lost")

    job.do(lambda: table.create(numbered(0, 10)))
    for number, fault in enumerate([loses_reply, loses_request], 1):
        with job.around_commit(table, fault):
            table.append(job.engine, job.rows(numbered(10 * number, 10 * number + 10)))
    job.do(lambda: table.check(numbered(0, 30)))
    assert table.commits() == 3


@case()
def no_file_is_removed_while_the_outcome_is_unknown(job, table):
    owner, name = (SqlCatalog, "load_table")
    if isinstance(table, Delta):
        owner, name = deltalake.DeltaTable, "__init__"
    original = getattr(owner, name)

    def down(*_, **__):
        raise ConnectionResetError("the store is down")

    def goes_down(send):
        send()
        setattr(owner, name, down)
        down()

    job.do(lambda: table.create(numbered(0, 10)))
    try:
        with job.around_commit(table, goes_down), pytest.raises(OSError, match="down") as raised:
            table.append(job.engine, job.rows(numbered(10, 20)))
    finally:
        job.do(lambda: setattr(owner, name, original))
    assert "may have been made" in "".join(raised.value.__notes__)
    job.do(lambda: table.check(numbered(0, 20)))


@case(Delta)
def features_are_honoured_or_refused(job, table):
    def with_column(metadata):
        fields = [deltalake.Field(name, "long") for name in ("id", "part")]
        schema = deltalake.Schema([*fields, deltalake.Field("value", "long", metadata=metadata)])
        return lambda each: deltalake.DeltaTable.create(each.uri, schema)

    def with_property(name):
        return lambda each: each.create(numbered(0, 5), properties={f"delta.{name}": "true"})

    def with_constraint(each):
        each.create(numbered(0, 5)).load().alter.add_constraint({"small": "id < 9"})

    def with_unknown_feature(each):
        each.create(numbered(0, 5))
        protocol = '{"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": ["novel"]}'
        (each.folder / "_delta_log" / f"{1:020}.json").write_text(f'{{"protocol": {protocol}}}')

    generated = with_column({"delta.generationExpression": "id * 2"})
    features = {
        "append-only": (with_property("appendOnly"), {"append"}),
        "change data feed": (with_property("enableChangeDataFeed"), {"append", "overwrite"}),
        "CHECK constraint small": (with_constraint, set()),
        "generated column in value": (generated, set()),
        "novel": (with_unknown_feature, set()),
    }
    for number, (feature, (create, honoured)) in enumerate(features.items()):
        each = Delta(table.folder / str(number))
        job.do(lambda each=each, create=create: create(each))
        for name in ("append", "overwrite", "upsert"):
            if name in honoured:
                getattr(each, name)(job.engine, job.rows(numbered(5, 10)))
                assert job.alone(each.rows).height == {"append": 10, "overwrite": 5}[name]
                continue
            with job.refused(each, NotImplementedError, feature):
                getattr(each, name)(job.engine, job.rows(numbered(3, 10)))


@case()
def a_failed_write_leaves_nothing(job, table):
    job.do(lambda: table.create(numbered(0, 10), "part"))
    text = numbered(5, 20).cast({"value": pl.String})
    text[-1, "value"] = "no number"
    for write in (table.append, table.overwrite, table.upsert):
        with job.refused(table, pl.exceptions.InvalidOperationError, "no number"):
            write(job.engine, job.rows(text).cast({"value": pl.Int64}))


@case()
def an_upsert_rewrites_only_the_files_with_its_keys(job, table):
    def create():
        table.create(numbered(0, 10))
        for start in (10, 20, 30):
            table.add(numbered(start, start + 10).filter(pl.col("id") != 15))
        by_start = {pl.read_parquet(path)["id"][0]: path for path in table.files()}
        return by_start, table.rows()

    files, before = job.alone(create)
    # Its bounds rule this file out, though it lies between the least and the greatest key.
    hidden = table.folder / "hidden"
    job.do(lambda: type(hidden)(files[20]).rename(hidden))
    changes = pl.concat([numbered(1, 4, 7), numbered(15, 16, 7), numbered(38, 42, 7)])
    changes = pl.concat(
        [changes, pl.DataFrame({"id": [None, None], "part": 0, "value": 7}, changes.schema)]
    )
    changes = changes.with_columns(op=pl.when(pl.col("id").is_in([2, 41])).then(pl.lit("D")))
    table.upsert(job.engine, job.rows(changes), delete=pl.col("op") == "D")
    job.do(lambda: hidden.rename(files[20]))
    job.do(lambda: table.check(upserted(before, changes, deleted=pl.col("op") == "D")))
    assert table.files() & {*files.values()} == {files[10], files[20]}
    assert table.commits() == 5


@case(Iceberg)
def an_upsert_keeps_rows_deleted(job, table):
    job.do(lambda: table.create(numbered(0, 20)).delete_positions([1, 2, 3]))
    before, changes = job.alone(table.rows), numbered(3, 6, 9)
    table.upsert(job.engine, job.rows(changes))
    job.do(lambda: table.check(upserted(before, changes)))
    assert table.rows().height == 18


@case(Delta)
def a_file_with_a_deletion_vector_is_not_half_removed(job, table):
    job.do(lambda: table.create(numbered(0, 20)).delete_positions([1, 2, 3]))
    with job.refused(table, NotImplementedError, "deletion vector"):
        table.upsert(job.engine, job.rows(numbered(3, 6, 9)))
    table.upsert(job.engine, job.rows(numbered(20, 26)))
    assert job.collect(table.scan()).height == 23
    table.overwrite(job.engine, job.rows(numbered(0, 5)))
    job.do(lambda: table.check(numbered(0, 5)))


@case(*[Iceberg] * (not IS_POLARS_1) or [Delta])
def one_delete_file_may_serve_several_data_files(job, table):
    def create():
        table.create(numbered(0, 20)).add(numbered(20, 40))
        table.delete_positions([1, 2], **({} if IS_POLARS_1 else {"in_one_file": True}))

    job.do(create)
    expected = numbered(0, 40).filter(~pl.col("id").is_in([1, 2, 21, 22]))
    same_rows(job.collect(table.scan()), expected)
    assert job.collect(table.scan().select(pl.len())).item() == 36
