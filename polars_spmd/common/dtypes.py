"""Looks inside nested dtypes."""

from typing import Any

import polars as pl


def inner_dtypes(dtype: Any) -> list[Any]:
    if isinstance(dtype, pl.List | pl.Array):
        return [dtype.inner]
    if isinstance(dtype, pl.Struct):
        return [field.dtype for field in dtype.fields]
    if isinstance(dtype, pl.BaseExtension):
        return [dtype.ext_storage()]
    if dtype.is_nested():  # A Map, which Polars 1 does not have: a list of entries.
        return [pl.Struct({"key": dtype.key, "value": dtype.value})]
    return []


def holds(dtype: Any, kind: type[pl.DataType]) -> bool:
    """Whether `dtype` is of that kind, or has it anywhere inside."""
    return dtype.base_type() is kind or any(holds(inner, kind) for inner in inner_dtypes(dtype))


def with_strings_for(kind: type[pl.DataType], dtype: Any) -> Any:
    """`dtype` with String in place of that kind, also inside lists, arrays and structs."""
    if not holds(dtype, kind):
        return dtype
    if isinstance(dtype, pl.List):
        return pl.List(with_strings_for(kind, dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(with_strings_for(kind, dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({each.name: with_strings_for(kind, each.dtype) for each in dtype.fields})
    return pl.String() if dtype.base_type() is kind else dtype
