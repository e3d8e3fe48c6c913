"""Loads and commits to a Delta table, through `deltalake`."""

import json
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import Schema
from polars_spmd.common.secrets import identity_of, redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.lakehouse import scan
from polars_spmd.streaming.lakehouse.delta import add_actions, predicate
from polars_spmd.streaming.lakehouse.delta.layout import (
    DeltaDefinition,
    check_readable,
    layout_of,
    primitive_columns,
)
from polars_spmd.streaming.lakehouse.delta.scan import version_of
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion
from polars_spmd.streaming.lakehouse.target import (
    CommitInDoubt,
    CommitRejected,
    Layout,
    TableChange,
    TableTarget,
    WrittenFile,
)
from polars_spmd.streaming.storage.paths import as_scanned, local_path

# The characters that `deltalake` does not encode in the paths of its log.
_UNENCODED = "!$&'()+,/:;=@"
# By the writer version that first implies them. Later ones bring only features that are refused.
_IMPLIED_FEATURES = {
    2: ("AppendOnly", "Invariants"),
    3: ("CheckConstraints",),
    4: ("ChangeDataFeed", "GeneratedColumns"),
}
_VERSION_WITH_FEATURES = 7


class DeltaTarget(TableTarget):
    """The table at a path or URL. `table` is the user's `DeltaTable`, if there is one."""

    format = "Delta"
    checks_predicate = True

    def __init__(self, uri: str, storage_options: Mapping[str, Any], table: Any = None) -> None:
        self.shown, self.identity = escaped(redacted(uri)), identity_of(uri)
        path = local_path(as_scanned(uri))
        self._uri = uri.rstrip("/") if path is None else os.path.realpath(path)
        self._is_local = path is not None
        if path is None and {"?", "#"} & {*uri}:
            raise ValueError(
                f"deltalake would cut the URL {self.shown} off at its '?' or '#'. Write those as "
                "%3F and %23, and give credentials in storage_options"
            )
        self._options, self._table = dict(storage_options), table
        self._is_on_drivers_disk = False

    def __getstate__(self) -> dict[str, Any]:
        is_seen = self._is_local and os.path.isdir(os.path.join(self._uri, "_delta_log"))
        return vars(self) | {"_table": None, "_is_on_drivers_disk": is_seen}

    @property
    def _delta_options(self) -> dict[str, str]:
        own = polars_compat.storage_keys_of_polars
        return {name: str(value) for name, value in self._options.items() if name not in own}

    def load(self) -> Any:
        import deltalake

        if not self._is_local or os.path.isdir(os.path.join(self._uri, "_delta_log")):
            with suppress(deltalake.exceptions.TableNotFoundError):
                return deltalake.DeltaTable(self._uri, storage_options=self._delta_options)
        elif self._is_on_drivers_disk:
            raise SPMDError(
                f"the driver sees the Delta table {self.shown}, but rank 0 does not. Keep it on a "
                "file system that they share, or in object storage"
            )
        return None

    def version_of(self, table: Any) -> TableVersion:
        return version_of(table)

    def definition_of(self, table: Any) -> DeltaDefinition:
        if table is None:
            return DeltaDefinition(self._uri)
        metadata, protocol = table.metadata(), table.protocol()
        return DeltaDefinition(
            self._uri,
            json.loads(table.schema().to_json()),
            metadata.partition_columns,
            metadata.configuration,
            protocol.min_writer_version,
            protocol.writer_features or (),
        )

    def snapshot_of(self, table: Any, columns: Collection[str] | None) -> TableSnapshot:
        check_readable(table.metadata().partition_columns)
        return scan.snapshot_of(pl.scan_delta(table), columns)

    def committed_attempt(self, table: Any, token: str) -> int | None:
        attempt: int | None = table.transaction_version(_application(token))
        return attempt

    def commit(self, table: Any, change: TableChange) -> None:
        import deltalake
        from deltalake import transaction

        native, partition_by = change.layout.native
        schema = deltalake.Schema.from_json(json.dumps(native))
        now = time.time_ns() // 1_000_000
        actions: list[Any] = [
            transaction.AddAction(path, size, values, now, True, statistics)
            for path, size, values, statistics in change.added
        ]
        # Its own retries would not look for conflicts.
        properties = deltalake.CommitProperties(
            max_commit_retries=0,
            app_transactions=[deltalake.Transaction(_application(change.token), change.attempt)],
        )
        arguments = {"partition_by": partition_by, "commit_properties": properties}
        if table is None:
            arguments["storage_options"] = self._delta_options
            send = partial(transaction.create_table_with_add_actions, self._uri, schema, actions)
        else:
            removals = _remove_actions(table, change, now)
            mode, arguments["partition_filters"] = _mode_and_filters(table, change)
            if mode == "overwrite" and change.removed:
                # It takes no files to remove in that mode, so the new columns go first.
                first = {"commit_properties": deltalake.CommitProperties(max_commit_retries=0)}
                with suppress(deltalake.exceptions.CommitFailedError):
                    table.create_write_transaction([], mode, schema, **arguments | first)
                raise CommitRejected
            actions += removals
            send = partial(table.create_write_transaction, actions, mode, schema)
        try:
            send(**arguments)
        except Exception as error:
            raise CommitInDoubt from error

    def is_settled_by_loading(self) -> bool:
        return self._is_local

    def finish(self, outcome: Any) -> None:
        if self._table is not None:
            self._table.update_incremental()

    def layout(self, definition: Any, write: TableWrite, schema: Schema) -> Layout:
        return layout_of(definition, write, schema, self.shown)

    def folder_of(self, definition: Any) -> str:
        # `deltalake` decodes the URL of an object store, and Polars takes it as it is.
        return str(definition.uri) if self._is_local else unquote(definition.uri)

    def predicate(self, definition: Any, write: TableWrite, schema: Schema) -> pl.Expr:
        given = write.predicate
        return given if isinstance(given, pl.Expr) else predicate.parse(given, schema)

    def access(self, definition: Any) -> StorageArguments:
        return {} if self._is_local else {"storage_options": self._options or None}

    def partition_folder(self, layout: Layout, keys: pl.DataFrame) -> str:
        return add_actions.hive_folder(add_actions.partition_values(layout.native[1], keys))

    def entries(self, definition: Any, layout: Layout) -> Callable[[WrittenFile], Any]:
        columns = add_actions.indexed_columns(layout, definition.configuration)

        def entry(file: WrittenFile) -> Any:
            values = add_actions.partition_values(layout.native[1], file.keys)
            statistics = add_actions.statistics_of(file, layout, columns)
            return file.name, file.size, values, statistics

        return entry

    def check_removal(self, snapshot: TableSnapshot, positions: Sequence[int]) -> None:
        for at in filter(snapshot.with_deletes.__contains__, positions):
            raise NotImplementedError(
                f"rows to replace are in {escaped(redacted(snapshot.paths[at]))}, which has a "
                "deletion vector, and deltalake cannot remove such a file for us. Nothing was "
                "written. First rewrite such files, as Spark's REORG TABLE ... APPLY (PURGE) does"
            )


def _application(token: str) -> str:
    return f"polars-spmd-{token}"


def _remove_actions(table: Any, change: TableChange, now: int) -> list[Any]:
    """None for an overwrite of all rows, for which `deltalake` makes them."""
    from deltalake.transaction import RemoveAction

    if change.write.replaces_all:
        for path in pl.DataFrame(table.get_add_actions())["path"]:
            _decoded(path)
    if not change.removed:
        return []
    files = pl.DataFrame(table.get_add_actions())
    files = files.filter(pl.Series(table.file_uris()).is_in([*change.removed]))
    if files.height != len(change.removed):
        raise SPMDError("the files to replace are not those that the Delta table lists")
    return [
        RemoveAction(_decoded(path), True, now, size)
        for path, size in files.select("path", "size_bytes").iter_rows()
    ]


def _decoded(logged: str) -> str:
    """`deltalake` encodes it again, and a file leaves only if that gives the log's own spelling."""
    path = unquote(logged)
    if quote(path, safe=_UNENCODED) != logged:
        raise NotImplementedError(
            f"rows to replace are in {escaped(redacted(logged))}. deltalake spells that path "
            "otherwise than the table's log does, so it cannot remove the file, and the old rows "
            "would stay. No rows were committed. Use the program that wrote the table, or copy "
            "the rows to a new one"
        )
    return path


def _allow_local_times(table: Any) -> None:
    """The protocol then lists its features, so it must list those that its version implied."""
    import deltalake

    latest = deltalake.DeltaTable(table.table_uri, storage_options=table._storage_options)
    version, names = latest.protocol().min_writer_version, ["TimestampWithoutTimezone"]
    for since, implied in _IMPLIED_FEATURES.items():
        names += implied if since <= version < _VERSION_WITH_FEATURES else ()
    features = [getattr(deltalake.TableFeatures, name) for name in names]
    latest.alter.add_feature(features, allow_protocol_versions_increase=True)


def _mode_and_filters(table: Any, change: TableChange) -> tuple[str, Any]:
    """`deltalake` changes the schema only in an overwrite, so new columns take one of no file."""
    schema = change.layout.native[0]
    has_local_times = '"timestamp_ntz"' in json.dumps(schema)
    if has_local_times and "timestampNtz" not in (table.protocol().writer_features or ()):
        _allow_local_times(table)
        raise CommitRejected  # The write follows on that version.
    if change.write.replaces_all:
        return "overwrite", None
    if schema == (old := json.loads(table.schema().to_json())):
        return "append", None
    no_file = [(primitive_columns(old)[0], "in", list[str]())]
    if table.file_uris(file_pruning_predicate=no_file):
        raise NotImplementedError(
            "this version of deltalake cannot add columns in the same commit as rows. Add them "
            "first, with DeltaTable.alter.add_columns"
        )
    return "overwrite", no_file
