"""Resolves a table's scan to a snapshot, whatever its format."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.schemas import schema_of
from polars_spmd.streaming.dsl.steps import StepReader, TableScanStep
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.lakehouse.delta import scan as delta
from polars_spmd.streaming.lakehouse.extras import require_library
from polars_spmd.streaming.lakehouse.iceberg import scan as iceberg
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, UnsplitTable

_FORMATS: dict[Any, Any] = {"Delta": delta, "Iceberg": iceberg}


def resolve(
    step: TableScanStep, is_filtered: Callable[[str], bool]
) -> TableSnapshot | UnsplitTable:
    """With the bounds of the columns that may be filtered. It loads the table if need be."""
    table_format = polars_tables.format_of(step.handle)
    require_library(str(table_format))
    polars_tables.load(step.handle)
    found = _resolve(step, _FORMATS[table_format], is_filtered)
    return replace(found, loaded_version=polars_tables.loaded_version(step.handle))


def loaded_version(step: TableScanStep) -> tuple[str, str]:
    """The ID of the table, and the version that the scan reads."""
    table_format = polars_tables.format_of(step.handle)
    require_library(str(table_format))
    polars_tables.load(step.handle)
    version = _FORMATS[table_format].version_of(polars_tables.loaded_table(step.handle))
    return version.table_id, polars_tables.loaded_version(step.handle)


def _resolve(
    step: TableScanStep, library: Any, is_filtered: Callable[[str], bool]
) -> TableSnapshot | UnsplitTable:
    arguments = step.node["Scan"]["unified_scan_args"]
    schema = schema_of(step.on(unified_scan_args=arguments | {"row_index": None}))
    current = polars_tables.current_schema(step.handle, schema)
    flat = [n for n, dtype in schema.items() if current.get(n) == dtype and not dtype.is_nested()]
    # Any column brings the numbers of rows with it.
    columns = [*filter(is_filtered, flat)] or flat[:1]
    try:
        for name in filter(arguments.get, ("pre_slice", "include_file_paths")):
            raise Unsupported(f"its option {name} is not known")
        snapshot: TableSnapshot = library.resolve(step.handle, schema, columns)
    except Unsupported as reason:
        version = library.version_of(polars_tables.loaded_table(step.handle))
        return UnsplitTable(version, str(reason))
    return snapshot


def snapshot_of(scan: pl.LazyFrame, columns: Collection[str] | None) -> TableSnapshot:
    """For a write, which has to tell the table's files apart."""
    step = StepReader().read(scan)
    assert isinstance(step, TableScanStep)
    found = resolve(step, lambda name: columns is None or name in columns)
    if isinstance(found, UnsplitTable):
        raise NotImplementedError(f"some of this table's rows cannot be replaced: {found.reason}")
    return found


def access_for(step: TableScanStep, snapshot: TableSnapshot) -> StorageArguments:
    access: StorageArguments = _FORMATS[snapshot.format].access(step.handle, snapshot)
    return access
