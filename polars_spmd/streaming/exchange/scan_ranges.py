"""Which rank a row belongs to in a table that is stored, and read, by ranges of one key."""

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.runtime.partitioning import PartitionKey


def can_place_by_range(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or isinstance(dtype, pl.Date | pl.Datetime | pl.String)


def belongs_to(rank: int, name: str, key: PartitionKey) -> pl.Expr:
    """The filter for one rank's rows, in a form for which Polars skips files and row groups."""
    assert key.bounds is not None
    bounds = [pl.lit(bound, key.dtype) for bound in key.bounds]
    value = column(name)
    if rank == 0:
        return (value < bounds[0]) | value.is_null()
    if rank == len(bounds):
        return value >= bounds[-1]
    return (value >= bounds[rank - 1]) & (value < bounds[rank])


def rank_by_range(name: str, key: PartitionKey) -> pl.Expr:
    """The rank whose `belongs_to` each row passes."""
    bounds = pl.Series(key.bounds, dtype=key.dtype)
    value = column(name).cast(key.dtype, strict=False)
    rank = pl.lit(bounds).search_sorted(value, side="right")
    return pl.when(value.is_not_null()).then(rank).otherwise(0)
