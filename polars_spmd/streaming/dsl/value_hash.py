"""Hashes of a frame's values that every process agrees on."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.dtypes import inner_dtypes, with_inner, with_strings_for_categories
from polars_spmd.common.schemas import frame_of

_BATCH_ROWS = 1 << 20


class ValueHashes(NamedTuple):
    """Two hashes of a frame's rows: one that depends on their order, and one that does not."""

    in_order: str
    any_order: str


def hash_values(frame: pl.DataFrame) -> ValueHashes:
    columns = [series for series in frame if not _holds_nothing(series)]
    if not columns or frame.height == 0:
        return ValueHashes(str(frame.height), str(frame.height))
    in_order, total = hashlib.sha256(), 0
    for batch in frame_of(columns).iter_slices(_BATCH_ROWS):
        rows = row_hashes(batch)
        in_order.update(np.ascontiguousarray(rows).data)
        total += int(rows.sum())
    return ValueHashes(in_order.hexdigest()[:16], f"{frame.height}:{total % 2**64:016x}")


def checksum(frame: pl.DataFrame, start: int | None) -> int:
    """Of a table's rows from the position `start` on, or without it in any order.

    Those of its parts add up, modulo 2**64.
    """
    if start is None:
        columns = [pl.zeros(frame.height, pl.Int8, eager=True)]
    else:
        columns = [pl.int_range(start, start + frame.height, eager=True)]
    for series in frame:
        if series.dtype.is_float():
            columns += [series, 1 / series < 0]
        else:
            columns.append(series.cast(_with_text_for_floats(series.dtype)))
    return int(row_hashes(each.alias(str(at)) for at, each in enumerate(columns)).sum())


def row_hashes(columns: Iterable[pl.Series]) -> npt.NDArray[np.uint64]:
    portable = [series.cast(with_strings_for_categories(series.dtype)) for series in columns]
    return frame_of(portable).hash_rows().to_numpy()


def _holds_nothing(values: pl.Series) -> bool:
    """Such a column takes no memory, so it can have billions of rows."""
    is_empty_struct = isinstance(values.dtype, pl.Struct) and not values.dtype.fields
    return values.dtype == pl.Null or (is_empty_struct and not values.has_nulls())


def hash_exactly(frame: pl.DataFrame) -> ValueHashes:
    """Polars hashes -0.0 as 0.0, but a query can tell them apart."""
    columns, signed = [], []
    for at, series in enumerate(frame):
        if series.dtype.is_float():  # The same distinction as text makes, at far less cost.
            columns.append(series)
            if (is_zero := series == 0).any() and (signs := is_zero & (1 / series < 0)).any():
                columns.append(signs)
                signed.append(at)
        else:
            exact = _with_text_for_floats(series.dtype)
            columns.append(series if exact == series.dtype else series.cast(exact))
    named = {str(position): series for position, series in enumerate(columns)}
    hashes = hash_values(pl.DataFrame(named) if named else frame)
    return ValueHashes(*(f"{each}{signed or ''}" for each in hashes))


def _with_text_for_floats(dtype: Any) -> Any:
    if isinstance(dtype, pl.List | pl.Array | pl.Struct):
        return with_inner(dtype, [*map(_with_text_for_floats, inner_dtypes(dtype))])
    return pl.String() if dtype.is_float() else dtype
