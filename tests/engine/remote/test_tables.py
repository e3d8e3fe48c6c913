"""Delta and Iceberg tables from a driver, also when ranks are killed."""

import os
import pickle
import random
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import deltalake
import polars as pl
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from sqlalchemy.pool import StaticPool

import polars_spmd as spmd
from polars_spmd.common import polars_tables
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.steps import StepReader
from tests.streaming.lakehouse.cases import on_one_rank
from tests.streaming.lakehouse.support import (
    FORMATS,
    Delta,
    Iceberg,
    by_name,
    numbered,
    same_rows,
    takes_predicates,
    upserted,
)

pytestmark = pytest.mark.filterwarnings("error::polars_spmd.FallbackWarning")


@pytest.fixture(params=FORMATS)
def lake(request, tmp_path):
    return FORMATS[request.param](tmp_path)


def test_scans_writes_and_upserts(engine, lake):
    rows, changes = numbered(0, 30_000), numbered(20_000, 40_000, 1)
    lake.create(rows.clear(), "part")
    lake.append(engine, rows.lazy())
    loaded = lake.load()
    old = (pl.scan_delta if isinstance(lake, Delta) else pl.scan_iceberg)(loaded)
    own = lake.load()
    engine.upsert(changes.lazy(), own, on="id", delete=pl.col("id") % 5 == 0)
    expected = upserted(rows, changes, deleted=pl.col("id") % 5 == 0)
    lake.check(expected)
    assert len(lake.files()) == 3
    same_rows(old.collect(engine=engine), rows)
    same_rows(
        (pl.scan_delta if isinstance(lake, Delta) else pl.scan_iceberg)(own).collect(engine=engine),
        expected,
    )
    with pytest.raises(spmd.CommitConflictError, match="changed since"):
        lake.overwrite(engine, old)
    lake.overwrite(engine, lake.scan().filter(pl.col("value") == 1))
    lake.check(expected.filter(pl.col("value") == 1))


def test_a_scan_keeps_its_version(engine, lake):
    lf = by_name(lake.create(numbered(0, 30)))
    assert lf.collect(engine=engine).height == 30
    lake.add(numbered(30, 40))
    queries = lf, lf.sql("FROM self"), lake.scan()
    assert [each.collect(engine=engine).height for each in queries] == [30, 30, 40]
    assert lf.collect().height == 30  # Only now does the driver load the table.
    assert lf.collect(engine=engine).height == 30


def test_queries_sent_at_once_read_one_version(lake):
    handle = StepReader().read(by_name(lake.create(numbered(0, 30)))).handle
    copies = [pickle.loads(pickle.dumps(handle)) for _ in range(2)]
    for copy in copies:
        polars_tables.follow(copy, partial(polars_tables.keep_version, handle))
        polars_tables.load(copy)
        lake.add(numbered(30, 40))
    assert len({polars_tables.loaded_version(copy) for copy in copies}) == 1


def test_a_scan_whose_schema_the_driver_has_resolved(engine, lake):
    lake.create(rows := numbered(0, 30))
    for lf in (lake.scan(), by_name(lake)):
        lf.collect_schema()
        same_rows(lf.collect(engine=engine), rows)


def test_a_scan_keeps_its_columns(engine, tmp_path):
    loaded = Delta(tmp_path).create(numbered(0, 30)).load()
    lf, plain = pl.scan_delta(loaded), pl.scan_delta(loaded)
    same_rows(lf.collect(engine=engine), plain.collect())
    wider = numbered(30, 40).with_columns(new=1)
    deltalake.write_deltalake(loaded, wider, mode="append", schema_mode="merge")
    same_rows(lf.collect(engine=engine), plain.collect())


@pytest.mark.parametrize("is_object", [False, True])
def test_a_scan_of_a_table_that_was_rebuilt_is_refused(engine, tmp_path, is_object):
    delta = Delta(tmp_path).create(numbered(0, 30))
    lf = pl.scan_delta(delta.load() if is_object else delta.uri)
    assert lf.collect(engine=engine).height == 30
    shutil.rmtree(delta.folder)
    delta.create(numbered(0, 5)).add(numbered(5, 9))
    with pytest.raises(FileNotFoundError, match="replaced by another"):
        lf.collect(engine=engine)
    with pytest.raises(FileNotFoundError):
        lf.collect()


@pytest.mark.skipif(IS_POLARS_1, reason="Polars 1 does not refuse it")
def test_a_scan_whose_column_was_renamed_is_refused(engine, tmp_path):
    loaded = Iceberg(tmp_path).create(numbered(0, 30)).load()
    lf = pl.scan_iceberg(loaded).select("id")
    assert lf.collect(engine=engine).height == 30
    for old, new in ("id", "old"), ("value", "id"):
        loaded.update_schema().rename_column(old, new).commit()
    with pytest.raises(pl.exceptions.ComputeError, match="schema changed"):
        lf.collect(engine=engine)


def test_polars_own_sink_delta(engine, table, rows, tmp_path):
    if not IS_POLARS_1:
        table.sink_delta(tmp_path / "native", engine=engine)
        assert len(deltalake.DeltaTable(tmp_path / "native").file_uris()) == 3
        same_rows(pl.read_delta(str(tmp_path / "native")), rows)
    with pytest.warns(spmd.FallbackWarning, match=r"engine\.sink_delta"):
        table.sink_delta(tmp_path / "left", delta_write_options={"name": "t"}, engine=engine)
    same_rows(pl.read_delta(str(tmp_path / "left")), rows)


def test_a_catalog_that_only_the_driver_has(engine, table, rows, tmp_path):
    import sqlalchemy

    catalog = SqlCatalog("catalog", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    options = {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}
    catalog.engine = sqlalchemy.create_engine("sqlite://", **options)
    catalog.create_tables()
    catalog.create_namespace("space")
    target = catalog.create_table("space.table", rows.to_arrow().schema)
    result = table.sink_iceberg(target, mode="append", engine=engine)
    assert result.item() == target.metadata_location
    assert len(target.snapshots()) == 1
    assert target.scan().to_arrow().to_pydict() == rows.to_dict(as_series=False)


def arm(rank_engine, victim, point, folder):
    """In a worker: at that point of the next write, wait for the other writer or die."""
    from polars_spmd.streaming.lakehouse.commit import Committer
    from polars_spmd.streaming.lakehouse.sink import TableSink

    owner, name = (Committer, "commit") if "commit" in point else (TableSink, point.split()[1])
    original = getattr(owner, name)

    def once(*arguments):
        setattr(owner, name, original)
        result = None if point.startswith("before") else original(*arguments)
        Path(folder, "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
        return result

    if rank_engine.rank == victim:
        setattr(owner, name, once)


KILLS = [(0, "after commit"), (2, "after write"), (0, "before commit"), (1, "after publish")]


@pytest.mark.timeout(600)
def test_random_writes_with_a_second_writer_and_killed_ranks(engine, lake, tmp_path, monkeypatch):
    """`SPMD_TEST_TABLE_STEPS` makes it longer."""
    steps = int(os.environ.get("SPMD_TEST_TABLE_STEPS", 8))
    if steps == 8 and isinstance(engine, spmd.RayEngine) == isinstance(lake, Delta):
        pytest.skip("a killed worker takes seconds to replace, so each format gets one backend")
    seed = random.Random(steps)
    model = numbered(0, 50)
    lake.create(model, "part")

    def draw(value):
        """A write, and what it does to the model."""
        ids = pl.Series("id", seed.sample(range(120), seed.randrange(1, 40)), pl.Int64)
        rows = ids.to_frame().with_columns(part=ids % 3, value=pl.lit(value, pl.Int64))
        kind = seed.choice(["append", "upsert", "upsert", "overwrite", "replace"])
        if kind == "append":
            return lambda e: lake.append(e, rows.lazy()), lambda m: pl.concat([m, rows])
        if kind == "upsert":
            gone = pl.col("id") % seed.randrange(2, 9) == 0
            return (
                lambda e: lake.upsert(e, rows.lazy(), delete=gone),
                lambda m: upserted(m, rows, deleted=gone),
            )
        if kind == "overwrite" or not takes_predicates(lake):
            return lambda e: lake.overwrite(e, rows.lazy()), lambda m: rows
        where = seed.choice([pl.col("part") == 1, pl.col("id") < 40])
        return (
            lambda e: lake.overwrite(e, rows.filter(where).lazy(), where),
            lambda m: pl.concat([m.filter(~where), rows.filter(where)]),
        )

    for step in range(steps):
        ours, apply = draw(step)
        if step % 2 == 0:
            engine.run(arm, *KILLS[step // 2 % len(KILLS)], tmp_path)
            ours(engine)
            (tmp_path / "killed").unlink()
            model = apply(model)
        else:
            theirs, apply_theirs = draw(-step)
            model = apply_theirs(model)
            if racing(engine, ours, on_one_rank(theirs), tmp_path):
                model = apply(model)
        same_rows(lake.rows(), model)
    lake.check(model)


def pause_before_commit(rank_engine, reached, resumed):
    from polars_spmd.streaming.lakehouse.write_folder import WriteFolder

    verify = WriteFolder.verify

    def paused(*arguments):
        WriteFolder.verify = verify
        Path(reached).write_text("")
        Path(resumed).read_text()
        return verify(*arguments)

    if rank_engine.rank == 0:
        WriteFolder.verify = paused


def racing(engine, ours, theirs, folder):
    """The other writer commits between our files and our commit. Whether ours has gone through."""
    pipes = folder / "reached", folder / "resumed"
    for pipe in pipes:
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe)

    def meanwhile():
        pipes[0].read_text()
        try:
            theirs()
        finally:
            pipes[1].write_text("")

    engine.run(pause_before_commit, *pipes)
    other = threading.Thread(target=meanwhile, daemon=True)
    other.start()
    try:
        ours(engine)
    except spmd.CommitConflictError:
        return False
    other.join()
    return True
