"""Decides whether a write may go to a Delta table, and with which schema and partitions."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from polars_spmd.common.dtypes import inner_dtypes, nested_types
from polars_spmd.common.graph import dicts_in
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.lakehouse.casts import stored_as
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.target import Layout

_LATEST_WRITER_VERSION = 7
# Writer features that ask nothing of a write unless a property or a column turns them on.
_KNOWN_FEATURES = frozenset(
    """
    appendOnly changeDataFeed checkConstraints deletionVectors generatedColumns invariants
    timestampNtz variantType variantType-preview
    """.split()  # noqa: SIM905
)
_COLUMN_FEATURES = {
    "delta.generationExpression": "a generated column",
    "delta.identity.": "an identity column",
    "delta.invariants": "an invariant",
}
# As `deltalake` has it. A value that does not fit is an error.
_SIGNED = {pl.UInt8: pl.Int8, pl.UInt16: pl.Int16, pl.UInt32: pl.Int32, pl.UInt64: pl.Int64}
_NO_DELTA_TYPE = (pl.Duration, pl.Int128, pl.Null, pl.Object, pl.Time, pl.UInt128)
_COMPRESSION_RATIO = 4


class DeltaDefinition(NamedTuple):
    """A table's protocol and metadata. Without a `schema` there is no table yet."""

    uri: str
    # Delta's own JSON, parsed.
    schema: Any = None
    partition_columns: Sequence[str] = ()
    configuration: Mapping[str, str] = {}
    writer_version: int = 0
    writer_features: Sequence[str] = ()


def layout_of(table: DeltaDefinition, write: TableWrite, given: Schema, shown: str) -> Layout:
    import deltalake

    if table.schema is None:
        native, partition_columns = _new_schema(given), [*(write.partition_by or ())]
        check_readable(partition_columns)
    else:
        for feature in _broken_features(table, write):
            raise NotImplementedError(
                f"the Delta table {shown} has {escaped(feature)}, which this {write.call} would "
                "not honour. Nothing was written; use the deltalake package or Spark for it"
            )
        native, partition_columns = _evolved(table, write, given), [*table.partition_columns]
        if write.partition_by is not None and [*write.partition_by] != partition_columns:
            raise ValueError(
                f"the Delta table {shown} is partitioned by {partition_columns}, not by "
                f"{[*write.partition_by]}. Leave partition_by out, or write a new table"
            )
        if native != table.schema and not (write.replaces_all or primitive_columns(table.schema)):
            raise NotImplementedError(
                f"the Delta table {shown} has only nested columns, and deltalake cannot add to "
                "those along with rows. Add the columns first, with DeltaTable.alter.add_columns"
            )
    whole = deltalake.Schema.from_json(json.dumps(native))
    schema = dict(pl.Schema(whole))
    _check_partition_columns(partition_columns, schema)
    fields = pa.schema(whole.to_arrow(as_large_types=True))
    stored = pa.schema(f.remove_metadata() for f in fields if f.name not in partition_columns)
    file_bytes = table.configuration.get("delta.targetFileSize", "")
    return Layout(
        schema,
        required=[each["name"] for each in native["fields"] if not each["nullable"]],
        file_schema=stored,
        fingerprint=(schema, partition_columns, [each.nullable for each in fields]),
        keys=[*map(column, partition_columns)],
        bytes_per_file=_COMPRESSION_RATIO * (int(file_bytes) if file_bytes.isdigit() else 1 << 27),
        parquet_options={"compression": "snappy"},
        may_round=True,
        native=(native, partition_columns),
    )


def check_readable(partition_columns: Sequence[str]) -> None:
    for name in partition_columns:
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise ValueError(
                f"Polars takes the name of the partition column {name!r} for a pattern, and cannot "
                "read such a Delta table. Give the column another name"
            )


def primitive_columns(native: Any) -> list[str]:
    return [each["name"] for each in native["fields"] if isinstance(each["type"], str)]


def _broken_features(table: DeltaDefinition, write: TableWrite) -> Iterator[str]:
    def is_on(name: str) -> bool:
        return table.configuration.get(f"delta.{name}", "").lower() == "true"

    if table.writer_version > _LATEST_WRITER_VERSION:
        yield f"the writer version {table.writer_version}"
    if table.configuration.get("delta.columnMapping.mode", "none") != "none":
        yield "column mapping"
    yield from (
        f"the feature {name}" for name in sorted({*table.writer_features} - _KNOWN_FEATURES)
    )
    for name in table.configuration:
        if name.startswith("delta.constraints."):
            yield f"the CHECK constraint {name.removeprefix('delta.constraints.')}"
    if is_on("appendOnly") and write.mode in ("overwrite", "upsert"):
        yield "the property delta.appendOnly (it is append-only)"
    # Rows that are only copied to a new file would show in the feed as deleted and inserted.
    if is_on("enableChangeDataFeed") and write.replaces_some:
        yield "a change data feed"
    for each in dicts_in(table.schema):
        if "variant" in (each.get("type"), each.get("elementType"), each.get("valueType")):
            yield "a variant column"
        for key in each.get("metadata") or () if "nullable" in each else ():
            features = (text for start, text in _COLUMN_FEATURES.items() if key.startswith(start))
            yield from (f"{text} in {each['name']}" for text in features)


def _evolved(table: DeltaDefinition, write: TableWrite, given: Schema) -> Any:
    if write.schema_mode == "overwrite":
        return _new_schema(given)
    if write.schema_mode is None:
        return table.schema
    known = {each["name"] for each in table.schema["fields"]}
    # The type of one that the table has does not matter, unless it brings new fields.
    new = {name: dtype for name, dtype in given.items() if name not in known or dtype.is_nested()}
    return _merged(table.schema, _new_schema(new)) if new else table.schema


def _merged(old: Any, new: Any) -> Any:
    """`old`, with the fields that only `new` has."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or old["type"] != new["type"]:
        return old
    if old["type"] == "array":
        return old | {"elementType": _merged(old["elementType"], new["elementType"])}
    if old["type"] != "struct":
        return old
    added = {each["name"]: each for each in new["fields"]}
    kept = [
        each | {"type": _merged(each["type"], added.pop(each["name"], each)["type"])}
        for each in old["fields"]
    ]
    return old | {"fields": [*kept, *added.values()]}


def _new_schema(given: Schema) -> Any:
    import deltalake

    for name, dtype in given.items():
        for each in nested_types(dtype):
            if isinstance(each, _NO_DELTA_TYPE) or _is_map_with_local_times(each):
                raise pl.exceptions.SchemaError(
                    f"Delta has no type for the {each} in {escaped(name)}. Cast it to another"
                )
    signed = {n: stored_as(t, lambda leaf: _SIGNED.get(type(leaf), leaf)) for n, t in given.items()}
    return json.loads(deltalake.Schema.from_arrow(pl.Schema(signed)).to_json())


def _is_map_with_local_times(dtype: Any) -> bool:
    """`deltalake` leaves out the feature that it needs, and then nothing can read the table."""
    is_map = dtype.is_nested() and not isinstance(dtype, pl.List | pl.Array | pl.Struct)
    inside = (each for inner in inner_dtypes(dtype) for each in nested_types(inner))
    return is_map and any(isinstance(e, pl.Datetime) and not e.time_zone for e in inside)


def _check_partition_columns(names: Sequence[str], schema: Schema) -> None:
    for name in names:
        if name not in schema:
            raise pl.exceptions.ColumnNotFoundError(
                f"the partition column {name!r} is not among {escaped(listed(schema))}"
            )
        if schema[name].is_nested() or schema[name] == pl.Binary:
            raise pl.exceptions.SchemaError(
                f"the partition column {name!r} is {schema[name]}. Partition by text, a number, "
                "a Boolean, a date or a timestamp"
            )
    if len(set(names)) < len(names) or len(names) == len(schema):
        raise ValueError("partition_by must name each column once, and leave one for the files")
