"""Resolves the scan of a Delta table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion

# Some writers cut a longer maximum off, and write decimals by way of a double.
_WHOLE_STRING = 32
_EXACT_DIGITS = 15


def version_of(table: Any) -> TableVersion:
    return TableVersion(table.metadata().id, table.version())


def resolve(handle: Any, schema: Schema, columns: Sequence[str]) -> TableSnapshot:
    """The version that the handle has loaded, with the bounds of `columns`."""
    version = version_of(polars_tables.loaded_table(handle))
    scan = polars_tables.resolved_scan(handle, columns)
    snapshot = TableSnapshot.of("Delta", version, schema, scan)
    if snapshot.statistics is None:
        return snapshot
    safe = [bound for name in columns for bound in _safe_bounds(name, schema[name])]
    return replace(snapshot, statistics=snapshot.statistics.with_columns(safe))


def _safe_bounds(name: str, dtype: pl.DataType) -> list[pl.Expr]:
    """Widens the bounds that the protocol, or other writers, leave inexact."""
    low, high = column(f"{name}_min"), column(f"{name}_max")
    if isinstance(dtype, pl.Datetime):
        return [high + pl.duration(milliseconds=1)]
    if isinstance(dtype, pl.String):
        is_whole = high.str.len_bytes() < _WHOLE_STRING
        return [pl.when(is_whole).then(high).otherwise(high + "\U0010ffff")]
    if isinstance(dtype, pl.Decimal):
        limit = 10.0 ** (_EXACT_DIGITS - dtype.scale)
        return [pl.when(each.cast(pl.Float64).abs() < limit).then(each) for each in (low, high)]
    return []


def access(handle: Any, _snapshot: TableSnapshot) -> StorageArguments:
    return polars_tables.delta_access(handle)
