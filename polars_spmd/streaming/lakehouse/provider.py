"""Lets `FileScan` read a table's snapshot: a `TableProvider`, and the format that splits it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.caching import cached_property
from polars_spmd.common.schemas import empty_frame, schema_of
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.lakehouse.snapshot import KEEP_MASK, TableSnapshot, encoded
from polars_spmd.streaming.operators.statistics import Sample
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans.columnar import Parquet
from polars_spmd.streaming.scans.files import File, digest
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.scans.table import ScanRequest
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot

# The `storage_options` and `credential_provider` of Polars' scans and sinks.
StorageArguments = Mapping[str, Any]


class SnapshotProvider:
    """Scans any files of a snapshot, with deletes and schema changes applied.

    The bounds in the table's metadata rule out files only for the query's own filters, as in plain
    Polars. The scans do not carry them, so a join's keys skip only by what has been checked.
    """

    n_rows: int | None = None
    adapts_files = has_statistics = True
    _tells_counts = False

    def __init__(
        self,
        snapshot: TableSnapshot,
        name: str,
        access: StorageArguments,
        path_column: str | None = None,
        row_index: tuple[str, int] | None = None,
    ) -> None:
        self.snapshot = snapshot
        self.names: Sequence[str] = [name]
        self.path_column, self.row_index = path_column, row_index
        self._columns = snapshot.schema | ({path_column: pl.String()} if path_column else {})
        self.schema = self._columns
        if row_index is not None:
            self.schema = schema_of(empty_frame(self._columns).lazy().with_row_index(row_index[0]))
        self._model = _model(snapshot, access)
        self.serialised = self._model.fields
        self._scan_type = self._model.fields["scan_type"]
        self._selected: Sequence[int] = range(len(snapshot.paths))

    def restrict_to(self, positions: Sequence[int]) -> None:
        """From now on the table has only these of the snapshot's files."""
        self._selected = positions
        for name in ("scan", "_files"):
            vars(self).pop(name, None)

    @cached_property
    def _files(self) -> list[File]:
        snapshot = self.snapshot
        options = CloudOptions.from_polars(self.serialised["unified_scan_args"]["cloud_options"])
        # What is remembered of a file's rows depends on the version, by its deletes and schema.
        tag = digest([snapshot.version, snapshot.schema, snapshot.arguments]).hex()
        files = (File.at(snapshot.paths[at], snapshot.sizes[at]) for at in self._selected)
        return [replace(file, etag=tag, options=options) for file in files]

    @cached_property
    def scan(self) -> pl.LazyFrame:
        rows = self._scan_of(self._selected)
        return rows if self.row_index is None else rows.with_row_index(*self.row_index)

    def files(self, conditions: Sequence[Expression] = ()) -> Sequence[File]:
        kept = self.may_match(conditions)
        return self._files if kept is None else [f for f in self._files if f.path in kept]

    def may_match(self, conditions: Sequence[Expression]) -> set[str] | None:
        """The paths that partition values and bounds do not rule out; `None` if they cannot."""
        usable = [c.polars for c in conditions if c.columns and c.columns <= self._prunable]
        if not usable or not self.snapshot.paths:
            return None
        plan = polars_compat.visit(self._with_statistics.filter(*usable))
        while inputs := plan.get_inputs():
            plan.set_node(inputs[0])
        with References().instead_of_pickles():  # Of the credential provider.
            return set(getattr(plan.view_current_node(), "paths", ()))

    @cached_property
    def _prunable(self) -> set[str]:
        snapshot = self.snapshot
        bounded = () if snapshot.statistics is None else snapshot.statistics.columns
        keys = (snapshot.arguments["hive_options"]["schema"] or {"fields": ()})["fields"]
        return {name.removesuffix("_min") for name in bounded if name.endswith("_min")}.union(keys)

    @cached_property
    def _with_statistics(self) -> pl.LazyFrame:
        """Only for Polars to prune: it is never read."""
        snapshot = self.snapshot
        statistics: Any = None if snapshot.statistics is None else encoded(snapshot.statistics)
        if statistics is not None and not polars_compat.IS_POLARS_1:
            statistics = [statistics, "Loose"]
        plain = dict.fromkeys(["column_mapping", "default_values", "deletion_files", "row_count"])
        return self._pointed_at(range(len(snapshot.paths)), **plain, table_statistics=statistics)

    def positions(self, files: Sequence[File]) -> list[int]:
        return [self.snapshot.position_of[file.path] for file in files]

    def hive_values(self, name: str, files: Sequence[File]) -> pl.Series | None:
        partitions = self.snapshot.partitions
        if partitions is None or name not in partitions:
            return None
        return partitions[name].gather(self.positions(files))

    def of_files(self, files: Sequence[File]) -> pl.LazyFrame:
        return self._scan_of(self.positions(files))

    def without_statistics(self) -> Self:
        table = copy.copy(self)
        options = self._scan_type["Parquet"]["options"] | {"use_statistics": False}
        table._scan_type = {"Parquet": {"options": options}}
        return table

    def with_counts(self) -> Self:
        """Its scans tell Polars how many rows the metadata say they have."""
        table = copy.copy(self)
        table._tells_counts = True
        return table

    def _scan_of(self, positions: Sequence[int]) -> pl.LazyFrame:
        if not positions:
            return empty_frame(self._columns).lazy()
        snapshot = self.snapshot
        has_deletes = not snapshot.with_deletes.keys().isdisjoint(positions)
        deletes = self.serialised["unified_scan_args"]["deletion_files"]
        if snapshot.delete_files:
            found = enumerate(map(snapshot.delete_files.get, positions))
            deletes = {"Iceberg": {at: files for at, files in found if files}}
        count = None
        if self._tells_counts and snapshot.rows and not has_deletes:
            count = [sum(snapshot.rows[at] for at in positions), 0]
        scan = self._pointed_at(
            positions,
            default_values=snapshot.defaults_of(positions),
            deletion_files=deletes if has_deletes else None,
            row_count=count,
        )
        return scan.select(map(column, self._columns))

    def _pointed_at(self, positions: Sequence[int], **changes: Any) -> pl.LazyFrame:
        snapshot = self.snapshot
        arguments = {
            **snapshot.arguments,
            "cloud_options": self.serialised["unified_scan_args"]["cloud_options"],
            "glob": False,
            "include_file_paths": self.path_column,
            **changes,
        }
        if "expand_paths" in arguments:  # Which would ask the store about each.
            arguments["expand_paths"] = False
        if snapshot.partitions is not None:
            arguments["hive_partitions"] = encoded(snapshot.partitions[[*positions]])
        if None not in (sizes := [snapshot.sizes[at] for at in positions]):
            arguments["source_sizes"] = sizes
        sources = {"Paths": [{"inner": snapshot.paths[at]} for at in positions]}
        return self._model.on(
            sources=sources, unified_scan_args=arguments, scan_type=self._scan_type
        )


def _model(snapshot: TableSnapshot, access: StorageArguments) -> Step:
    """A scan with the table's schema, this rank's credentials and the masks of deleted rows."""
    masks, deletes = snapshot.masks, None
    if masks is not None:

        def look_up(files: pl.DataFrame) -> pl.DataFrame:
            found = files.lazy().join(masks.lazy(), on="path", how="left", maintain_order="left")
            return found.select(KEEP_MASK).collect(engine="in-memory")

        deletes = ("delta-deletion-vector", look_up)
    first = snapshot.paths[:1] or [""]
    options: dict[str, Any] = {"schema": snapshot.schema, "_deletion_files": deletes, **access}
    return StepReader().read(pl.scan_parquet([*first], **options))


class TableFiles(Parquet):
    """A table's Parquet files, whose numbers of rows are known without their footers."""

    table: SnapshotProvider

    def _rows_of(self, files: Sequence[File]) -> list[int] | None:
        rows = self.table.snapshot.rows
        return rows and [rows[at] for at in self.table.positions(files)]

    def _sizes(
        self, request: ScanRequest, groups: Callable[[int], Any], *, skips: bool
    ) -> list[tuple[float, float]]:
        # The metadata have pruned the files by the scan's own conditions.
        if request.join_conditions or not (rows := self._rows_of(request.files)):
            return super()._sizes(request, groups, skips=skips)
        return [(count, file.size or count) for count, file in zip(rows, request.files)]  # noqa: B905

    def sample(self, files: Sequence[File], conditions: Sequence[Expression], rows: int) -> Sample:
        sample, known = super().sample(files, conditions, rows), self._rows_of(files)
        return sample._replace(total_rows=sum(known)) if known and not conditions else sample

    def bounds_hold(
        self,
        context: ExecutionContext,
        files: Sequence[File],
        names: Sequence[str],
        conditions: Sequence[Expression],
    ) -> bool:
        # The check finds a row's group by its position, which deletes move.
        if not self.table.snapshot.with_deletes.keys().isdisjoint(self.table.positions(files)):
            return False
        return super().bounds_hold(context, files, names, conditions)


class TableScan(FileScan):
    """Reads one version of a Delta or Iceberg table."""

    def __init__(self, table: SnapshotProvider) -> None:
        super().__init__(TableFiles(f"{table.snapshot.format} table", table))
        self._table = table

    @property
    def _table_to_read(self) -> SnapshotProvider:
        """Polars plans a join by the counts. They give an answer only where they do in Polars."""
        table = self._table.without_statistics() if self._ignores_statistics else self._table
        is_counted = self.feeds_join or self._table.snapshot.arguments["row_count"]
        return table.with_counts() if is_counted and not self._needs_positions else table

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        return ()  # A table's files never change.

    def estimate_rows(self, *input_rows: float) -> float:
        known = self._table.snapshot.rows
        if self.statistics or not known or self._odd_rank is not None:
            return super().estimate_rows()
        rows = sum(known[at] for at in self._table.positions(self._files))
        return rows if self._limit is None else min(rows, self._limit)
