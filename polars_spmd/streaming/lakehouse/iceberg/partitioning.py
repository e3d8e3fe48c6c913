"""Iceberg's transforms as Polars expressions, for partition keys and sort orders."""

from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import column

_HOURS = {"hour": 1, "day": 24}
_MICROSECONDS_PER_HOUR = 3_600_000_000
_EPOCH_YEAR = 1970
_EXACT = Context(prec=76)


def transformed(field: Any, native: Any, schema: Schema) -> pl.Expr:
    """The value of a partition or sort field. Dates, times and decimals are plain integers."""
    value, dtype = _source(field.source_id, native, schema)
    transform = field.transform
    name = str(transform).partition("[")[0]
    if name == "identity":
        return value.to_physical() // 1000 if dtype == pl.Time else value.to_physical()
    if name == "void":
        return pl.when(False).then(value.is_null())
    if name in ("year", "month"):
        years = value.dt.year() - _EPOCH_YEAR
        return years if name == "year" else years * 12 + value.dt.month() - 1
    if name in _HOURS:
        length = _HOURS[name] * _MICROSECONDS_PER_HOUR
        return value.to_physical() if dtype == pl.Date else value.dt.epoch("us") // length
    if name == "truncate":
        if dtype in (pl.String, pl.Binary):
            return (value.str if dtype == pl.String else value.bin).slice(0, transform.width)
        width: int = transform.width
        return value.to_physical() - value.to_physical() % width
    if name == "bucket":
        return _bucket(value, transform, native.find_type(field.source_id))
    raise NotImplementedError(f"the Iceberg transform {transform} is not known")


def _source(field_id: int, native: Any, schema: Schema) -> tuple[pl.Expr, Any]:
    accessor = native.accessor_for_field(field_id)
    name = native.fields[accessor.position].name
    value, dtype = column(name), schema[name]
    while (accessor := accessor.inner) is not None:
        assert isinstance(dtype, pl.Struct)
        value, dtype = value.struct[accessor.position], dtype.fields[accessor.position].dtype
    if isinstance(dtype, pl.BaseExtension):
        return value.ext.storage(), dtype.ext_storage()
    return value, dtype


def _bucket(value: pl.Expr, transform: Any, source_type: Any) -> pl.Expr:
    if not polars_compat.IS_POLARS_1:
        # Iceberg hashes an int as a long.
        value = value.cast(pl.Int64) if str(source_type) == "int" else value
        buckets: pl.Expr = (polars_compat.murmur3(value) & 0x7FFFFFFF) % transform.num_buckets
        return buckets
    bucket_of = transform.pyarrow_transform(source_type)  # It names the package that it lacks.
    return value.map_batches(
        lambda values: pl.Series(bucket_of(values.to_arrow())), pl.Int32, is_elementwise=True
    )


def partition_record(keys: pl.DataFrame, fields: Sequence[Any], native: Any) -> list[Any]:
    """The values of `transformed` as a manifest has them."""
    values = []
    for field, value in zip(fields, keys.row(0) if fields else (), strict=True):
        result_type = field.transform.result_type(native.find_type(field.source_id))
        scale = getattr(result_type, "scale", None)
        is_plain = scale is None or value is None
        values.append(value if is_plain else Decimal(value).scaleb(-scale, _EXACT))  # type: ignore[operator]
    return values
