"""Decides whether a write may go to an Iceberg table, and with which schema and partitions."""

from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from polars_spmd.common.schemas import Schema, empty_frame
from polars_spmd.common.text import escaped
from polars_spmd.streaming.lakehouse.casts import stored_as
from polars_spmd.streaming.lakehouse.iceberg.partitioning import transformed
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.target import Layout

_WIDER: dict[Any, Any] = {
    **dict.fromkeys([pl.Int8, pl.Int16, pl.UInt8, pl.UInt16], pl.Int32()),
    pl.UInt32: pl.Int64(),
}
_NO_ICEBERG_TYPE = (pl.Duration, pl.Int128, pl.Null, pl.Object, pl.UInt64, pl.UInt128)
_CODECS = ("brotli", "gzip", "lz4", "snappy", "uncompressed", "zstd")
_COMPRESSION_RATIO = 4
_FILE_BYTES = 1 << 29


def new_columns(given: Schema) -> Schema:
    def leaf(dtype: Any) -> Any:
        if isinstance(dtype, _NO_ICEBERG_TYPE):
            raise pl.exceptions.SchemaError(
                f"Iceberg has no type for the {dtype} in {escaped(name)}. Cast it to another"
            )
        return _WIDER.get(type(dtype), dtype)

    columns = {}
    for name, dtype in given.items():
        columns[name] = stored_as(dtype, leaf)
    return columns


def arrow_schema(columns: Schema) -> Any:
    """For PyIceberg, which knows times only in microseconds."""

    def in_microseconds(field: Any) -> Any:
        dtype = field.type
        if pa.types.is_struct(dtype):
            dtype = pa.struct(map(in_microseconds, dtype))
        elif pa.types.is_large_list(dtype):
            dtype = pa.large_list(in_microseconds(dtype.value_field))
        return field.with_type(pa.time64("us") if pa.types.is_time(dtype) else dtype)

    return pa.schema(map(in_microseconds, empty_frame(columns).to_arrow().schema))


def evolve(transaction: Any, write: TableWrite, rows: Any) -> None:
    """Stage the change of schema that the write asks for. `rows` is their Arrow schema."""
    if write.schema_mode == "overwrite":
        with transaction.update_schema(allow_incompatible_changes=True) as update:
            update.set_identifier_fields()
            for field in transaction.table_metadata.schema().fields:
                update.delete_column((field.name,))
    if write.schema_mode is not None:
        with transaction.update_schema(write.schema_mode == "overwrite") as update:
            update.union_by_name(rows)


def layout_of(table: Any, write: TableWrite, given: Schema, shown: str) -> Layout:
    """`table` needs no catalog and no snapshots."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    for feature in _broken_features(table, write, given):
        raise NotImplementedError(
            f"the Iceberg table {shown} has {escaped(feature)}, which this {write.call} would not "
            "honour. Nothing was written"
        )
    transaction, rows = table.transaction(), None
    if write.schema_mode is not None:
        known = table.schema().column_names if write.schema_mode == "merge" else ()
        typed = {n: t for n, t in given.items() if n not in known or t != pl.Null}
        evolve(transaction, write, rows := arrow_schema(new_columns(typed)))
    native, properties = transaction.table_metadata.schema(), table.properties
    stored = schema_to_pyarrow(native)
    schema = dict(pl.Schema(stored))
    codec = properties.get("write.parquet.compression-codec", "").lower()
    file_bytes = int(properties.get("write.target-file-size-bytes", _FILE_BYTES))
    return Layout(
        schema,
        required=[field.name for field in native.fields if field.required],
        file_schema=stored,
        fingerprint=(native.as_struct(), table.spec()),
        keys=[transformed(field, native, schema) for field in table.spec().fields],
        sort_by=_sort_arguments(table.sort_order(), native, schema),
        bytes_per_file=_COMPRESSION_RATIO * file_bytes,
        parquet_options={"compression": codec if codec in _CODECS else "zstd"},
        native=(native, rows, _sort_order_id(table.sort_order(), native)),
    )


def _broken_features(table: Any, write: TableWrite, given: Schema) -> Iterator[str]:
    properties = table.properties
    if table.format_version > 2 and write.mode != "append":  # Rows there keep a lineage.
        yield f"the format version {table.format_version}"
    if "write.py-location-provider.impl" in properties:
        yield "a location provider of its own"
    if "encryption.key-id" in properties:
        yield "encryption"
    if write.schema_mode == "overwrite" and (table.spec().fields or table.sort_order().fields):
        yield "partitions or a sort order, and so a schema that cannot be overwritten"
    for field in table.schema().fields if write.schema_mode == "merge" else ():
        if field.name not in given and field.write_default is not None:
            yield f"a default value for {field.name}"


def _sort_arguments(order: Any, native: Any, schema: Schema) -> dict[str, Any]:
    if not order.fields:
        return {}
    return {
        "by": [transformed(field, native, schema) for field in order.fields],
        "descending": [field.direction.value == "desc" for field in order.fields],
        "nulls_last": [field.null_order.value == "nulls-last" for field in order.fields],
    }


def _sort_order_id(order: Any, native: Any) -> int | None:
    """Files claim no order of floats: Iceberg's tells -0.0 from 0.0, and Polars' does not."""
    types = {str(native.find_type(field.source_id)) for field in order.fields}
    return order.order_id if types and types.isdisjoint({"float", "double"}) else None
