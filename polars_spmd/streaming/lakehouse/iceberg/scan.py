"""Resolves the scan of an Iceberg table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.snapshot import KEEP_MASK, TableSnapshot, TableVersion
from polars_spmd.streaming.storage.paths import local_path


def version_of(table: Any) -> TableVersion:
    current = table.current_snapshot()
    return TableVersion(str(table.metadata.table_uuid), current and current.snapshot_id)


def without_history(metadata: Any) -> Any:
    """A table's schemas, specs and properties, which stay small however old it is."""
    empty: dict[str, Any] = {"snapshots": [], "snapshot_log": [], "metadata_log": [], "refs": {}}
    return metadata.model_copy(update={**empty, "current_snapshot_id": None})


def resolve(handle: Any, schema: Schema, columns: Sequence[str]) -> TableSnapshot:
    """The version that the handle has loaded, with the bounds of `columns`."""
    live = polars_tables.loaded_table(handle)
    # Another thread may commit through the user's object meanwhile.
    table = polars_tables.iceberg_table_like(live, live.metadata, live.metadata_location)
    handle = polars_tables.with_iceberg_table(handle, table)
    version = version_of(table)
    if polars_tables.travels_in_time(handle):
        named = tuple(vars(handle).get(name) or 0 for name in polars_tables.SNAPSHOT_FIELDS)
        version = version._replace(number=hash((version.number or 0, *named)))
        # Polars 1 has today's schema for an old snapshot too.
        known = table.scan(snapshot_id=handle.snapshot_id).projection().column_names
        columns = [name for name in columns if name in known]
    try:
        scan = polars_tables.resolved_scan(handle, columns)
        snapshot = TableSnapshot.of("Iceberg", version, schema, scan)
    except Unsupported:
        if not polars_tables.takes_file_tasks(handle):
            raise
        snapshot = _with_shared_deletes(handle, table, version, schema, columns)
    return replace(snapshot, access=(without_history(table.metadata), bool(table.config)))


def _with_shared_deletes(
    handle: Any, table: Any, version: TableVersion, schema: Schema, columns: Sequence[str]
) -> TableSnapshot:
    """Polars leaves a table to PyIceberg's reader if a delete file serves several data files."""
    from pyiceberg.io.pyarrow import _read_all_delete_files
    from pyiceberg.table import FileScanTask

    tasks = list(table.scan(snapshot_id=handle.snapshot_id).plan_files())
    bare = [FileScanTask(task.file) for task in tasks]
    handle = polars_tables.with_iceberg_table(handle, table, file_tasks=bare)
    scan = polars_tables.resolved_scan(handle, columns)
    snapshot = TableSnapshot.of("Iceberg", version, schema, scan)
    deleted, paths, masks = _read_all_delete_files(table.io, tasks), [], []
    for path, task in zip(snapshot.paths, tasks, strict=True):
        if task.delete_files and task.file.file_path in deleted:
            keeps = np.ones(task.file.record_count, np.bool_)
            for positions in deleted[task.file.file_path]:
                keeps[positions.to_numpy()] = False
            paths.append(path)
            masks.append(pl.Series(keeps))
    frame = pl.DataFrame({"path": paths, KEEP_MASK: masks})
    return replace(snapshot, masks=frame if paths else None)


def access(handle: Any, snapshot: TableSnapshot) -> StorageArguments:
    """This rank's own. It asks the catalog only if that hands out credentials for each table."""
    if not snapshot.paths or local_path(snapshot.paths[0]) is not None:
        return {}
    metadata, is_vended = snapshot.access
    return polars_tables.iceberg_access(handle, metadata, asks_catalog=is_vended)
