"""A table, and ways to compare what ranks write with what plain Polars writes."""

import threading
from pathlib import Path

import polars as pl
import pytest

from polars_spmd.streaming.executor import pipeline
from tests.support.ranks import cut, on_ranks

TABLE = pl.DataFrame(
    {
        "n": range(20),
        "key": ["a", "b/c d", None, "é=%"] * 5,
        "x": [0.5, None, -1.25, 3.0, 1e20] * 4,
    }
)
# The rows of three ranks.
SPLITS = {"uneven": (7, 2), "first empty": (0, 11), "middle empty": (9, 0), "last only": (0, 0)}


def spread(engine, table=TABLE, heights=SPLITS["uneven"]):
    return engine.partitioned(cut(table, *heights)[engine.rank])


def sink(method, target, table=TABLE, heights=SPLITS["uneven"], strategy="by size", **options):
    def work(engine):
        return getattr(spread(engine, table, heights), method)(target, engine=engine, **options)

    assert on_ranks(work, strategy=strategy) == [None] * 3


def failing_on(rank, engine):
    """The table, with a cast that fails for one of that rank's rows."""
    rows = cut(TABLE, *SPLITS["uneven"])[engine.rank].with_columns(pl.col("n").cast(pl.String))
    if engine.rank == rank:
        rows[-1, "n"] = "not a number"
    return engine.partitioned(rows).with_columns(pl.col("n").cast(pl.Int64))


def contents(directory):
    """Every file's bytes, and `None` for every directory, hidden ones included."""
    paths = Path(directory).rglob("*")
    return {str(p.relative_to(directory)): p.read_bytes() if p.is_file() else None for p in paths}


def fails_cleanly(directory, write, error, match=None):
    """Every rank raises `error`, and finds the directory as it was when it does."""
    before = contents(directory)

    def work(engine):
        with pytest.raises(error, match=match):
            write(engine)
        assert contents(directory) == before
        return spread(engine).select(pl.len()).collect(engine=engine).item()

    assert on_ranks(work) == [TABLE.height] * 3
    assert contents(directory) == before


def iceberg_catalog(folder):
    """It has the empty table `space.table`, with the columns of `TABLE`."""
    catalogs = pytest.importorskip("pyiceberg.catalog.sql")
    where = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}
    catalog = catalogs.SqlCatalog("catalog", **where)
    catalog.create_namespace("space")
    catalog.create_table("space.table", TABLE.to_arrow().schema)
    return catalog


def during_the_query(monkeypatch, action, *, after_its_work=False):
    """Calls `action` once in the next query, which has listed its files and not yet committed."""
    execute, once = pipeline.execute, threading.Lock()

    def interrupted(plan, context, *more):
        rows = execute(plan, context, *more) if after_its_work else None
        if context.is_root and once.acquire(blocking=False):
            action()
        return rows if after_its_work else execute(plan, context, *more)

    monkeypatch.setattr(pipeline, "execute", interrupted)
