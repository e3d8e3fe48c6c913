"""Keeps a lease for as long as any plan can still use the memory that it stands for."""

import polars as pl

from polars_spmd.streaming.memory.pool import Lease

_NO_COLUMNS = pl.selectors.by_name([]).as_expr()
_LEASE = "_spmd_lease"
# Less than this is not worth a node in the plan.
_LEAST_BYTES = 1 << 18


def anchored(frame: pl.LazyFrame, lease: Lease) -> pl.LazyFrame:
    """`frame`, such that it and every LazyFrame built on it refer to `lease`.

    The reference is a function that renames no columns, which the optimiser drops. One in
    `pipe_with_schema` would double the time to plan with each level of nesting.
    """
    if lease.bytes < _LEAST_BYTES:
        return frame

    def rename(name: str, _lease: Lease = lease) -> str:
        return name

    return frame.with_columns(_NO_COLUMNS.name.map(rename))


def charged(rows: pl.DataFrame, lease: Lease) -> pl.DataFrame:
    """`rows`, which from now on refers to `lease`."""
    vars(rows)[_LEASE] = lease
    return rows


def lease_of(rows: pl.DataFrame) -> Lease | None:
    return vars(rows).get(_LEASE)


def lazy(rows: pl.DataFrame) -> pl.LazyFrame:
    """`rows.lazy()`, which would let go of the lease that `rows` is charged to."""
    lease = lease_of(rows)
    return rows.lazy() if lease is None else anchored(rows.lazy(), lease)
