"""Joins frames with Array columns in a way that Polars 1.44 can always compute.

It panics when a join takes no rows from an Array column of several chunks. A partition can meet
that case although the whole table does not. Lists are free of the fault.
"""

from typing import Any

import polars as pl

from polars_spmd.common.dtypes import holds, inner_dtypes, with_inner
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import Schema, schema_of
from polars_spmd.streaming.dsl.expression import column


def join_frames(left: pl.LazyFrame, right: pl.LazyFrame, **options: Any) -> pl.LazyFrame:
    """`left.join(right, **options)`."""
    joined = left.join(right, **options)
    if not IS_POLARS_1 or not any(arrays := [_arrays(left), _arrays(right)]):
        return joined
    left, right = (
        frame.with_columns(column(name).cast(_with_lists(dtype)) for name, dtype in own.items())
        for frame, own in zip((left, right), arrays, strict=True)
    )
    restored = [column(name).cast(dtype) for name, dtype in _arrays(joined).items()]
    return left.join(right, **options).with_columns(restored)


def _arrays(frame: pl.LazyFrame) -> Schema:
    return {name: dtype for name, dtype in schema_of(frame).items() if holds(dtype, pl.Array)}


def _with_lists(dtype: Any) -> Any:
    if not isinstance(dtype, pl.List | pl.Array | pl.Struct):
        return dtype
    inner = [*map(_with_lists, inner_dtypes(dtype))]
    return pl.List(*inner) if isinstance(dtype, pl.Array) else with_inner(dtype, inner)
