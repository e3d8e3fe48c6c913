"""Checks the arguments of the calls that write to a table, and makes a `TableWrite` of each."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.streaming.lakehouse.delta.target import DeltaTarget
from polars_spmd.streaming.lakehouse.extras import require_library
from polars_spmd.streaming.lakehouse.iceberg.target import IcebergTarget
from polars_spmd.streaming.lakehouse.request import DELETE, TableWrite
from polars_spmd.streaming.lakehouse.target import TableTarget
from polars_spmd.streaming.udfs.libraries import is_instance

Options = Mapping[str, Any] | None

_DELTA_MODES = ("error", "append", "overwrite", "ignore")
_PARQUET_OPTIONS = ("compression", "compression_level", "row_group_size")


def sink_delta(
    rows: pl.LazyFrame,
    target: Any,
    mode: Any,
    partition_by: str | Sequence[str] | None,
    predicate: str | pl.Expr | None,
    schema_mode: Any,
    storage_options: Options,
) -> tuple[pl.LazyFrame, TableWrite]:
    if mode not in _DELTA_MODES:
        hint = "; to merge by key, use engine.upsert" if mode == "merge" else ""
        raise ValueError(f"mode must be one of {_DELTA_MODES}, not {mode!r}{hint}")
    if schema_mode not in (None, "merge", "overwrite"):
        raise ValueError(f"schema_mode must be 'merge', 'overwrite' or None, not {schema_mode!r}")
    if not isinstance(predicate, str | pl.Expr | None):
        raise TypeError(f"predicate must be SQL text or an expression, not {predicate!r}")
    if mode != "overwrite" and (predicate is not None or schema_mode == "overwrite"):
        raise ValueError("a predicate and schema_mode='overwrite' each need mode='overwrite'")
    if predicate is not None and schema_mode == "overwrite":
        raise ValueError("schema_mode='overwrite' replaces all rows, so it takes no predicate")
    names = None if partition_by is None else _names(partition_by, "partition_by")
    table = _delta_target(target, storage_options, "a path, a URL or a DeltaTable")
    return rows, TableWrite(table, mode, schema_mode, names, predicate)


def upsert(
    rows: pl.LazyFrame,
    table: Any,
    on: str | Sequence[str],
    delete: pl.Expr | str | None,
    storage_options: Options,
) -> tuple[pl.LazyFrame, TableWrite]:
    if not (keys := _names(on, "on")):
        raise ValueError("on must name at least one key column")
    if not isinstance(delete, pl.Expr | str | None):
        raise TypeError(f"delete must be an expression or a column's name, not {delete!r}")
    reads = None
    if delete is not None:
        delete = pl.col(delete) if isinstance(delete, str) else delete
        rows, reads = rows.with_columns(delete.alias(DELETE)), sorted({*delete.meta.root_names()})
    target: TableTarget
    if is_instance(table, "pyiceberg.table", "Table"):
        if type(table).__name__ == "StaticTable":
            raise TypeError("a StaticTable cannot be written; load the table from its catalog")
        target = IcebergTarget(table.catalog, table.name(), table, storage_options or {})
    else:
        kinds = "a Delta table's path or URL, a DeltaTable or a PyIceberg table"
        target = _delta_target(table, storage_options, kinds)
    return rows, TableWrite(target, "upsert", on=keys, delete_reads=reads, in_order=False)


def of_polars_sink(kind: str, state: Mapping[str, Any]) -> TableWrite:
    """For `LazyFrame.sink_delta` and `sink_iceberg`, given the fields of Polars' state."""
    if kind == "Delta":
        delta = DeltaTarget(state["table_uri"], state["storage_options"])
        return TableWrite(delta, state["mode"], parquet_options={"compression": "zstd"})
    iceberg = IcebergTarget(
        *polars_tables.catalog_and_table(state),
        storage_options=state["iceberg_storage_properties"],
        properties=state["snapshot_properties"],
        creates=state.get("create_if_not_exists", False),
        creates_namespace=state.get("create_namespace_if_not_exists", False),
        on_result=state["commit_result_df"].set,
    )
    return TableWrite(
        iceberg,
        state["mode"],
        state["schema_mode"],
        predicate=state.get("overwrite_filter"),
        is_dynamic=state.get("dynamic_partition_overwrite", False),
        in_order=state.get("maintain_order", True),
        parquet_options={name: state[name] for name in _PARQUET_OPTIONS if name in state},
    )


def _names(given: object, argument: str) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{argument} must be a column's name or a list of them, not {given!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} names a column twice: {given!r}")
    return [*names]


def _delta_target(table: Any, storage_options: Options, kinds: str) -> DeltaTarget:
    if is_instance(table, "deltalake", "DeltaTable"):
        options = {**(table._storage_options or {}), **(storage_options or {})}
        return DeltaTarget(table.table_uri, options, table)
    if not isinstance(table, str | os.PathLike) or not os.fspath(table):
        raise TypeError(f"the table must be {kinds}, not {type(table).__name__}")
    require_library("Delta")
    return DeltaTarget(os.fspath(table), storage_options or {})
