"""Loads and commits to an Iceberg table, through PyIceberg."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat, polars_tables
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.lakehouse import scan
from polars_spmd.streaming.lakehouse.iceberg import layout as layouts
from polars_spmd.streaming.lakehouse.iceberg.catalog import Ask, CatalogClient, CatalogServer
from polars_spmd.streaming.lakehouse.iceberg.partitioning import partition_record
from polars_spmd.streaming.lakehouse.iceberg.scan import version_of, without_history
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion
from polars_spmd.streaming.lakehouse.target import (
    CommitRejected,
    Layout,
    TableChange,
    TableTarget,
    WrittenFile,
)
from polars_spmd.streaming.storage.paths import local_path

_TOKEN, _ATTEMPT = "polars-spmd.token", "polars-spmd.attempt"


@dataclass(eq=False, repr=False)
class IcebergTarget(TableTarget):
    """A table in a catalog. Its definition is its metadata, or `None` before it is created."""

    format = "Iceberg"

    catalog: Any
    name: Any
    # The user's object, if there is one.
    table: Any = None
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    creates: bool = False
    creates_namespace: bool = False
    # Gets the frame that `sink_iceberg` returns.
    on_result: Callable[[pl.DataFrame], None] | None = None

    def __post_init__(self) -> None:
        self.identity = self.name if isinstance(self.name, str) else ".".join(self.name)
        self.shown = escaped(self.identity)
        self._ask: Ask | None = CatalogServer(self.catalog, self.name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["catalog", "table", "on_result", "_ask"])

    def serve(self, request: Any) -> Any:
        assert self._ask is not None
        return self._ask(request)

    def ask_through(self, ask: Callable[[Any], Any]) -> None:
        self._ask = ask

    @property
    def _client(self) -> CatalogClient:
        return CatalogClient(self.serve)

    def load(self) -> Any:
        from pyiceberg.exceptions import NoSuchTableError

        table = self._client.load()
        if table is None:
            if self.creates:
                return None
            raise NoSuchTableError(f"the catalog has no table {self.shown}")
        if self.table is not None and self.table.metadata.table_uuid != table.metadata.table_uuid:
            raise SPMDError(f"the Iceberg table {self.shown} has been replaced; load it again")
        is_local = local_path(table.metadata_location) is not None
        if is_local and not table.io.new_input(table.metadata_location).exists():
            raise SPMDError(
                f"the driver sees the Iceberg table {self.shown}, but rank 0 does not. Keep it on "
                "a file system that they share, or in object storage"
            )
        return table

    def stage(self, schema: Schema) -> Any:
        arrow = layouts.arrow_schema(schema)
        return self._client.stage(arrow, creates_namespace=self.creates_namespace)

    def version_of(self, table: Any) -> TableVersion:
        return version_of(table)

    def definition_of(self, table: Any) -> Any:
        return table and without_history(table.metadata)

    def snapshot_of(self, table: Any, columns: Collection[str] | None) -> TableSnapshot:
        return scan.snapshot_of(self._scan(table), columns)

    def _scan(self, table: Any) -> pl.LazyFrame:
        return pl.scan_iceberg(table, storage_options=dict(self.storage_options) or None)

    def committed_attempt(self, table: Any, token: str) -> int | None:
        summaries = (each.summary for each in table.metadata.snapshots if each.summary)
        return next((int(each[_ATTEMPT]) for each in summaries if each[_TOKEN] == token), None)

    def commit(self, table: Any, change: TableChange) -> Any:
        from pyiceberg.exceptions import CommitFailedException
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.manifest import DataFile
        from pyiceberg.table import CreateTableTransaction, StagedTable
        from pyiceberg.typedef import Record

        if isinstance(table, StagedTable):
            transaction = CreateTableTransaction(table)
        else:
            # Its own retries would not look for all conflicts. The catalog never sees this copy.
            properties = table.properties | {"commit.retry.num-retries": "0"}
            metadata = table.metadata.model_copy(update={"properties": properties})
            table = polars_tables.iceberg_table_like(table, metadata, table.metadata_location)
            transaction = table.transaction()
        removed = _data_files(table, None if change.write.replaces_all else change.removed)
        self._refuse_dropped_partition_columns(table, removed)
        layouts.evolve(transaction, change.write, change.layout.native[1])
        summary = {**self.properties, _TOKEN: change.token, _ATTEMPT: str(change.attempt)}
        snapshot = transaction.update_snapshot(snapshot_properties=summary)
        with snapshot.overwrite() if removed else snapshot.fast_append() as files:
            # Its filter for skipping manifests fails for a partition value of NaN.
            vars(files)["_build_delete_files_partition_predicate"] = lambda: None
            files.delete_by_predicate(AlwaysTrue())
            for file in removed:
                files.delete_data_file(file)
            for values, fields in change.added:
                file = DataFile.from_args(partition=Record(*values), **fields)
                file.spec_id = table.metadata.default_spec_id
                files.append_data_file(file)
        try:
            transaction.commit_transaction()
        except CommitFailedException as error:
            raise CommitRejected from error
        return self.outcome_of(table)

    def _refuse_dropped_partition_columns(self, table: Any, removed: Collection[Any]) -> None:
        """PyIceberg cannot write a manifest for files that are partitioned by one."""
        for spec_id in {file.spec_id for file in removed}:
            for each in table.specs()[spec_id].fields:
                if table.schema().find_column_name(each.source_id) is None:
                    raise NotImplementedError(
                        f"PyIceberg cannot remove the files of {self.shown} that are partitioned "
                        f"by {escaped(each.name)}, whose column has been dropped. Nothing was "
                        "committed. Write the rows to a new table"
                    )

    def outcome_of(self, table: Any) -> Any:
        return table.metadata, table.metadata_location

    def finish(self, outcome: Any) -> None:
        metadata, location = outcome
        if self.table is not None:
            self.table.metadata, self.table.metadata_location = metadata, location
        if self.on_result is not None:
            self.on_result(pl.DataFrame({"metadata_path": [location]}))

    def finish_on_driver(self) -> None:
        self.finish(self.outcome_of(self._client.load()))

    def layout(self, definition: Any, write: TableWrite, schema: Schema) -> Layout:
        if definition is None:
            return Layout(layouts.new_columns(schema), (), None, None)
        return layouts.layout_of(self._detached(definition, None), write, schema, self.shown)

    def folder_of(self, definition: Any) -> str:
        default = f"{definition.location.rstrip('/')}/data"
        return str(definition.properties.get("write.data.path") or default).rstrip("/")

    def _detached(self, metadata: Any, io: Any) -> Any:
        from pyiceberg.table import Table

        return Table((self.identity,), metadata, metadata.location, io, self.catalog)

    def predicate(self, definition: Any, write: TableWrite, schema: Schema) -> pl.Expr:
        from pyiceberg.expressions.visitors import bind

        if isinstance(write.predicate, pl.Expr):
            return write.predicate
        native = definition.schema()
        bind(native, write.predicate, case_sensitive=True)  # It raises for an unknown column.
        exact = polars_compat.exact_iceberg_filter(native, write.predicate)
        predicate: pl.Expr = polars_compat.iceberg_filter_as_expression(native, exact)
        return predicate

    def partition_columns(self, definition: Any) -> list[str]:
        top_level = {each.field_id: each.name for each in definition.schema().fields}
        fields = definition.spec().fields
        is_plain = all(str(e.transform) == "identity" and e.source_id in top_level for e in fields)
        if not (fields and is_plain):
            raise ValueError(
                f"partition_overwrite='dynamic' needs a table that is partitioned by the values of "
                f"top-level columns, and {self.shown} is not. Use overwrite_filter"
            )
        return [top_level[each.source_id] for each in fields]

    def access(self, definition: Any) -> StorageArguments:
        if local_path(self.folder_of(definition)) is not None:
            return {}
        table = self.table or self._detached(definition, self._client.io(definition.location))
        handle = StepReader().read(self._scan(table)).handle  # type: ignore[attr-defined]
        return polars_tables.iceberg_access(handle, definition, asks_catalog=False)

    def entries(self, definition: Any, layout: Layout) -> Callable[[WrittenFile], Any]:
        from pyiceberg.io import pyarrow as parquet
        from pyiceberg.manifest import DataFileContent, FileFormat

        native, _, sort_order = layout.native
        plan = parquet.compute_statistics_plan(native, definition.properties)
        field_ids = parquet.parquet_path_to_id_mapping(native)

        def entry(file: WrittenFile) -> Any:
            found = parquet.data_file_statistics_from_parquet_metadata(file.footer, plan, field_ids)
            for field_id in list(found.column_aggregates):
                if _top_level_name(native, field_id) in file.with_nan:
                    del found.column_aggregates[field_id]
            fields = {
                "content": DataFileContent.DATA,
                "file_path": f"{self.folder_of(definition)}/{file.name}",
                "file_format": FileFormat.PARQUET,
                "file_size_in_bytes": file.size,
                "sort_order_id": sort_order,
                **found.to_serialized_dict(),
            }
            if file.with_nan:
                del fields["split_offsets"]
            return partition_record(file.keys, definition.spec().fields, native), fields

        return entry


def _top_level_name(native: Any, field_id: int) -> str:
    return str(native.fields[native.accessor_for_field(field_id).position].name)


def _data_files(table: Any, paths: Collection[str] | None) -> list[Any]:
    """Those of the current snapshot that have these paths, or all."""
    from pyiceberg.manifest import ManifestContent

    current = table.current_snapshot()
    if current is None or (paths is not None and not paths):
        return []
    files = {
        local_path(file.file_path) or file.file_path: file
        for manifest in current.manifests(table.io)
        if manifest.content == ManifestContent.DATA
        for file in (each.data_file for each in manifest.fetch_manifest_entry(table.io))
    }
    return [files[path] for path in (files if paths is None else paths)]
