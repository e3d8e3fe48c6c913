"""Resolves the scan of a Delta table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import polars as pl

from polars_spmd.common import polars_compat, polars_tables
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion

# Some writers cut a longer maximum off, and write decimals by way of a double.
_WHOLE_STRING = 32
_EXACT_DIGITS = 15
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def version_of(table: Any) -> TableVersion:
    return TableVersion(table.metadata().id, table.version())


def resolve(handle: Any, schema: Schema, columns: Sequence[str]) -> TableSnapshot:
    """The version that the handle has loaded, with the bounds of `columns`."""
    table = polars_tables.loaded_table(handle)
    version = version_of(table)
    scan = polars_tables.resolved_scan(handle, columns)
    snapshot = TableSnapshot.of("Delta", version, schema, scan)
    if polars_compat.IS_POLARS_1 and snapshot.paths and table.metadata().partition_columns:
        _check_folders(pl.DataFrame(table.get_add_actions()))
    if snapshot.statistics is None:
        return snapshot
    safe = [bound for name in columns for bound in _safe_bounds(name, schema[name])]
    return replace(snapshot, statistics=snapshot.statistics.with_columns(safe))


def _check_folders(files: pl.DataFrame) -> None:
    """Polars 1 takes partition values from the paths, which need not have them."""
    for path, values in files.select("path", "partition").iter_rows():
        parts = (each.partition("=") for each in unquote(path).split("/")[:-1])
        folders = {unquote(name): unquote(text) for name, _, text in parts}
        for name, value in values.items():
            is_other = value and isinstance(value, str) and folders.get(name) != value
            if name not in folders or is_other or value == NULL_PARTITION:
                raise NotImplementedError(
                    f"Polars 1 would misread the partition column {escaped(name)} of the Delta "
                    f"file {escaped(path)}, whose path does not have its value. Use Polars 2"
                )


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
