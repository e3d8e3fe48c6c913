"""Checks from their footers that cuDF will read some Parquet files as Polars does."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow
from pyarrow import types

from polars_spmd.streaming.gpu.conditions import Differs

# cuDF misreads a GZIP page that has several members.
_CODECS = frozenset({"UNCOMPRESSED", "SNAPPY", "ZSTD", "LZ4", "LZ4_RAW", "BROTLI"})
_SAME_IN_BOTH = (
    types.is_boolean,
    types.is_integer,
    types.is_float32,
    types.is_float64,
    types.is_date32,
    types.is_decimal128,
    types.is_string,
    types.is_large_string,
    types.is_string_view,
)


def require_readable(paths: Sequence[str], schema: Mapping[str, Any], *, is_whole: bool) -> None:
    """Raise `Differs` unless they are. `is_whole` says that the scan names no columns."""
    try:
        versions = [(path, *_version(path)) for path in paths]
        if len({_schema_digest(*each) for each in versions}) > 1:
            raise Differs(
                "cuDF reads Parquet files together only if their stored schemas are equal"
            )
        stored = _plain_columns(*versions[0])
    except (pyarrow.ArrowException, OSError) as error:
        raise Differs("a Parquet footer cannot be checked") from error
    if not stored or (is_whole and [*stored] != [*schema]):
        raise Differs("the files do not have the columns of the scan, in its order")
    if any(stored.get(name) != dtype for name, dtype in schema.items()):
        raise Differs("a column is stored in a type that cuDF does not convert as Polars does")


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@lru_cache(1 << 16)
def _schema_digest(path: str, _size: int, _modified: int) -> bytes:
    """A digest of all that cuDF compares, which includes field IDs and the name of the root."""
    footer = _footer(path)
    positions = range(footer.num_columns)
    if footer.num_row_groups:
        first = footer.row_group(0)
        if odd := {first.column(at).compression for at in positions} - _CODECS:
            raise Differs(f"cuDF is not known to read {min(odd)} pages as Polars does")
    _address, _, tree = str(footer.schema).partition("\n")
    converted = [footer.schema.column(at).converted_type for at in positions]
    in_arrow = footer.schema.to_arrow_schema()
    return hashlib.blake2b(repr((tree, converted, in_arrow.types)).encode()).digest()


@lru_cache(64)
def _plain_columns(path: str, _size: int, _modified: int) -> dict[str, Any]:
    """Each column's type, or `None` if cuDF may read it otherwise."""
    fields = [*_footer(path).schema.to_arrow_schema()]
    # To cuDF, a name with a dot is a path into a nested column.
    nested = tuple(f"{each.name}." for each in fields if types.is_nested(each.type))
    return {
        each.name: pl.Series(pyarrow.array([], each.type)).dtype
        if _is_plain(each.type) and not each.name.startswith(nested)
        else None
        for each in fields
    }


def _footer(path: str) -> Any:
    with pyarrow.OSFile(path) as file:
        from pyarrow import parquet

        return parquet.read_metadata(file)


def _is_plain(kind: Any) -> bool:
    if types.is_timestamp(kind) or types.is_duration(kind):
        return bool(kind.unit != "s")
    if types.is_list(kind) or types.is_large_list(kind) or types.is_struct(kind):
        return all(_is_plain(kind.field(at).type) for at in range(kind.num_fields))
    return any(is_one(kind) for is_one in _SAME_IN_BOTH)
