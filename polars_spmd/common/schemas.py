"""Schemas as plain dicts: making frames from them, checking them, and estimating row sizes."""

import functools
from collections.abc import Iterable, Mapping

import polars as pl

from polars_spmd.common.errors import SPMDError

Schema = dict[str, pl.DataType]


def schema_of(frame: pl.LazyFrame) -> Schema:
    return dict(frame.collect_schema())


def empty_frame(schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """`pl.DataFrame(schema=schema)`, which is too slow to call for every operator of a plan."""
    columns = [
        _empty_column(dtype).alias(name) if _is_plain(dtype) else pl.Series(name, dtype=dtype)
        for name, dtype in schema.items()
    ]
    return frame_of(columns)


def frame_of(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """`pl.DataFrame(columns)`, which would rename a column that is named ""."""
    columns = list(columns)
    if len(columns) < 2:
        return columns[0].to_frame() if columns else pl.DataFrame()
    return columns[0].to_frame().hstack(columns[1:])


def _is_plain(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype.is_temporal() or isinstance(dtype, pl.String | pl.Boolean)


@functools.lru_cache(maxsize=256)
def _empty_column(dtype: pl.DataType) -> pl.Series:
    return pl.Series(dtype=dtype)


def index_type() -> pl.DataType:
    return pl.Series(dtype=pl.get_index_type()).dtype


def only(schema: Schema, names: Iterable[str]) -> Schema:
    """The named columns, in the schema's order."""
    kept = set(names)
    return {name: dtype for name, dtype in schema.items() if name in kept}


def refuse_objects(schema: Mapping[str, pl.DataType]) -> None:
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Object):  # Polars cannot nest one.
            raise object_error(f"the column {name!r}")


def object_error(what: str) -> SPMDError:
    return SPMDError(
        f"{what} has the type Object, whose Python values cannot move between ranks; "
        "convert it to a Polars type such as String, Binary or Struct, or drop it first"
    )


def value_bytes(dtype: pl.DataType) -> int:
    """A guess at the size of one value, for choosing which side of a join to move."""
    if dtype.is_nested():
        return 64
    if isinstance(dtype, pl.String | pl.Binary):
        return 32
    if isinstance(dtype, pl.Decimal | pl.Int128):
        return 16
    return 4 if isinstance(dtype, pl.Date | pl.Int32 | pl.Float32 | pl.Boolean) else 8


def row_bytes(schema: Schema) -> int:
    return sum(map(value_bytes, schema.values()))
