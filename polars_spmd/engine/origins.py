"""Remembers which files the rows of a spread table come from, so that no sink doubles them."""

import weakref
from collections.abc import Hashable
from contextlib import suppress

import polars as pl

from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.schemas import refuse_objects
from polars_spmd.streaming.spread_table import Origin, SpreadTable
from polars_spmd.streaming.storage.snapshot import Snapshot

# By the `id` of a result of `collect_local`, while that frame lives.
_origins: dict[int, Origin] = {}


def remember(rows: pl.DataFrame, origin: Origin) -> pl.DataFrame:
    if origin:
        _origins[id(rows)] = origin
        weakref.finalize(rows, _origins.pop, id(rows), None)
    return rows


def spread(name: Hashable, owner: object, data: pl.DataFrame | pl.LazyFrame) -> SpreadTable:
    """This rank's `data` as its part of a table."""
    snapshot = Snapshot()
    if isinstance(data, pl.LazyFrame) and _may_scan(data):
        StepReader(snapshot.add_scan).read(data)
        snapshot.raise_error()
    rows = data.clone()
    schema = rows.collect_schema()
    refuse_objects(schema)
    snapshot.is_final()
    origin = _origins.get(id(data)) or {file.url: file.format for file in snapshot.files}
    return SpreadTable(name, owner, rows, schema, origin, snapshot.files)


def _may_scan(data: pl.LazyFrame) -> bool:
    """Saves serialising a plan that holds only frames, which may be large."""
    with suppress(OSError, pl.exceptions.PolarsError):  # Perhaps the markers of a commit.
        return " SCAN " in data.clone().explain(optimized=False)
    return True
