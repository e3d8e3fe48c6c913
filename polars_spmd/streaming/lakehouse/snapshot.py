"""One version of a table: the Parquet scan that Polars has resolved it to, apart by file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.common.caching import cached_property
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.storage.paths import local_path

KEEP_MASK = "selection_vector"

_PER_FILE = frozenset(
    {"default_values", "deletion_files", "hive_partitions", "source_sizes", "table_statistics"}
)
_SAME_FOR_ALL_FILES = frozenset(
    """
    cache cast_columns_policy cloud_options column_mapping expand_paths extra_columns_policy glob
    hive_options missing_columns_policy rechunk resolve_heavy_sources row_count
    """.split()  # noqa: SIM905
)
_DEFAULTS_BY_FILE = ("identity_transformed_partition_fields", "identity_partition_present")


class TableVersion(NamedTuple):
    """Names a table by an ID that a new table at its place would not have, and one state of it."""

    table_id: str
    # Delta's version, or Iceberg's snapshot ID. After time travel in Iceberg, a hash of IDs.
    number: int | None


@dataclass(frozen=True, repr=False)
class UnsplitTable:
    """Stands in for the snapshot of a table that Polars reads through Python."""

    version: TableVersion
    reason: str
    loaded_version: str = ""


@dataclass(frozen=True, repr=False)
class TableSnapshot:
    """The files of one version, and all that Polars needs to read any of them but credentials."""

    format: str
    version: TableVersion
    schema: Schema
    paths: Sequence[str]
    sizes: Sequence[int | None]
    # Polars' serialised arguments, without those that have an entry for each file.
    arguments: Mapping[str, Any]
    # A row for each file: `len`, and `NAME_min`, `NAME_max` and `NAME_nc` of some columns.
    statistics: pl.DataFrame | None = None
    # A row for each file, with the columns that are not in the files.
    partitions: pl.DataFrame | None = None
    # Iceberg's values for columns that a file lacks, and its delete files by position.
    defaults: Mapping[str, Any] | None = None
    delete_files: Mapping[int, Any] = field(default_factory=dict)
    # For the files that have deleted rows of another kind: `path` and `KEEP_MASK`.
    masks: pl.DataFrame | None = None
    # What the format needs to find another rank's own credentials.
    access: Any = None
    loaded_version: str = ""

    @staticmethod
    def of(
        table_format: str, version: TableVersion, schema: Schema, scan: pl.LazyFrame
    ) -> "TableSnapshot":
        """Raises `Unsupported` unless Polars has resolved the table to a scan that is known."""
        step = StepReader().read(scan)
        if step.kind != "Scan" or variant(step.fields["scan_type"])[0] != "Parquet":
            raise Unsupported("Polars reads it through pyarrow")
        given = step.fields["unified_scan_args"]
        for name, value in given.items():
            if value is not None and name not in _PER_FILE | _SAME_FOR_ALL_FILES:
                raise Unsupported(f"its option {name} is not known")
        paths = [_as_read(each["inner"]) for each in step.fields["sources"]["Paths"]]
        kind, deletes = variant(given["deletion_files"] or {"Iceberg": {}})
        statistics = given["table_statistics"]
        snapshot = TableSnapshot(
            table_format,
            version,
            schema,
            paths,
            given.get("source_sizes") or [None] * len(paths),
            given | dict.fromkeys(given.keys() & {*_PER_FILE, "cloud_options"}),
            _frame(statistics[0] if isinstance(statistics, list) else statistics),
            _frame(given.get("hive_partitions")),
            given["default_values"],
            deletes if kind == "Iceberg" else {},
            None if kind == "Iceberg" else _masks_from(deletes["callback"], paths),
        )
        snapshot.defaults_of(range(min(1, len(paths))))  # Raises for a form that is not known.
        return snapshot

    @cached_property
    def position_of(self) -> dict[str, int]:
        return {path: at for at, path in enumerate(self.paths)}

    @cached_property
    def with_deletes(self) -> dict[int, str]:
        """For each file that has deleted rows, a text that changes when those do."""
        found = {at: repr(files) for at, files in self.delete_files.items()}
        if self.masks is not None:
            deleted = pl.col(KEEP_MASK).list.eval(pl.element().not_().arg_true()).hash()
            for path, checksum in self.masks.select("path", deleted).iter_rows():
                found[self.position_of[path]] = str(checksum)
        return found

    @cached_property
    def rows(self) -> list[int] | None:
        """In each file, with the deleted ones, if the metadata have that for all."""
        if self.statistics is None or self.statistics["len"].has_nulls():
            return None
        return self.statistics["len"].to_list()

    def bounds(self, name: str) -> pl.DataFrame | None:
        """For each file `low`, `high` and `is_all_null`. Null stands for not known."""
        if self.partitions is not None and name in self.partitions:
            value = column(name)
            return self.partitions.select(low=value, high=value, is_all_null=value.is_null())
        if self.statistics is None or f"{name}_min" not in self.statistics:
            return None
        return self.statistics.select(
            low=column(f"{name}_min").cast(self.schema[name], strict=False),
            high=column(f"{name}_max").cast(self.schema[name], strict=False),
            is_all_null=column(f"{name}_nc") == pl.col("len"),
        )

    def defaults_of(self, positions: Sequence[int]) -> Mapping[str, Any] | None:
        if self.defaults is None or len(self.paths) <= 1 == len(positions):
            return self.defaults
        kind, values = variant(self.defaults)
        if values.keys() - {*_DEFAULTS_BY_FILE, "initial_defaults"}:
            raise Unsupported("its default values are of a kind that is not known")
        by_file = {
            name: {key: _gathered(each, positions) for key, each in values[name].items()}
            for name in values.keys() & _DEFAULTS_BY_FILE
        }
        return {kind: values | by_file}


def encoded(frame: pl.DataFrame) -> bytes:
    """As Polars serialises a frame or a column in a plan."""
    return frame.write_ipc_stream(None).getvalue()


def _frame(serialised: Any) -> pl.DataFrame | None:
    return None if serialised is None else pl.read_ipc_stream(bytes(serialised))


def _gathered(serialised: Any, positions: Sequence[int]) -> Any:
    match serialised:
        case {"Ok": {"Series": _} as values}:
            return {"Ok": _gathered(values, positions)}
        case {"Series": {"inner": values}}:
            # It ends with the last file whose partition spec has the field.
            known = pl.read_ipc_stream(bytes(values)).to_series()
            padded = known.extend_constant(None, max(0, max(positions, default=0) + 1 - len(known)))
            return {"Series": {"inner": encoded(padded.gather([*positions]).to_frame())}}
        case {"Err": _}:
            return serialised
    raise Unsupported("its partition values are of a kind that is not known")


def _as_read(path: str) -> str:
    """Polars undoes the percent-encoding of a file URL in a scan, but not in a table."""
    return local_path(path) or path


def _masks_from(callback: Any, paths: Sequence[str]) -> pl.DataFrame | None:
    (find,) = referenced(bytes(callback)).values()
    files = pl.DataFrame({"path": paths}, {"path": pl.String})
    masks: pl.DataFrame = files.hstack(find(files)).drop_nulls()
    return masks if masks.height else None
