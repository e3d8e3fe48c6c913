"""`from_map` and `pl.scan_database` with one driver."""

import os
import sqlite3
import warnings

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.engine.remote.support import die
from tests.support.sqlite import needs_scan_database, write_table

SCHEMA = {"item": pl.Int64, "process": pl.Int64}


def test_every_worker_loads_items_and_each_once(engine, tmp_path):
    def load(item):
        (tmp_path / str(item)).touch(exist_ok=False)
        yield pl.DataFrame({"item": item, "process": os.getpid()})

    source = spmd.from_map(load, iter([5, 1, 4, 2]), schema=SCHEMA)
    with warnings.catch_warnings(action="error"):
        rows = pl.concat([source, source.filter(pl.col("item") > 3)]).collect(engine=engine)
    assert rows["item"].to_list() == [5, 1, 4, 2, 5, 4]
    assert len(set(rows["process"]) - {os.getpid()}) == 3


def test_a_frame_that_does_not_match_names_its_item(engine):
    source = spmd.from_map(lambda item: pl.DataFrame({"item": item}), [7], schema=SCHEMA)
    with pytest.raises(pl.exceptions.SchemaError, match=r"for item 0 \(7\), returned"):
        source.collect(engine=engine)


def test_items_are_not_loaded_again_after_a_loss(engine):
    with pytest.raises(spmd.RankLostError, match="Python source had begun"):
        spmd.from_map(lambda _: die(), [1], schema=SCHEMA).collect(engine=engine)


@needs_scan_database
def test_a_database_is_read_by_a_worker_or_else_by_the_driver(engine, rows, tmp_path):
    uri = write_table(tmp_path / "a.db", rows)
    with pytest.warns(spmd.FallbackWarning, match="scan_database.*one query"):
        assert_frame_equal(pl.scan_database("t", uri).collect(engine=engine), rows)

    def connect():
        return sqlite3.connect(tmp_path / "a.db", check_same_thread=False)

    for connection in (connect, live := connect()):
        with pytest.warns(spmd.FallbackWarning, match="give it a URI.*The driver runs it"):
            assert_frame_equal(pl.scan_database("t", connection).collect(engine=engine), rows)
    live.close()
