"""Keeps a lease for as long as any plan can still use the memory that it stands for."""

import polars as pl

from polars_spmd.streaming.memory.pool import MemoryReservation

_NO_COLUMNS = pl.selectors.by_name([]).as_expr()
_LEASE = "_spmd_lease"
# Less than this is not worth a node in the plan.
_LEAST_BYTES = 1 << 18


def anchored(frame: pl.LazyFrame, reservation: MemoryReservation) -> pl.LazyFrame:
    """`frame`, such that it and every LazyFrame built on it refer to `lease`.

    The reference is a function that renames no columns, which the optimiser drops. One in
    `pipe_with_schema` would double the time to plan with each level of nesting.
    """
    if reservation.bytes < _LEAST_BYTES:
        return frame

    def rename(name: str, _reservation: MemoryReservation = reservation) -> str:
        return name

    return frame.with_columns(_NO_COLUMNS.name.map(rename))


def charged(rows: pl.DataFrame, reservation: MemoryReservation) -> pl.DataFrame:
    """`rows`, which from now on refers to `lease`."""
    vars(rows)[_LEASE] = reservation
    return rows


def reservation_of(rows: pl.DataFrame) -> MemoryReservation | None:
    return vars(rows).get(_LEASE)


def lazy(rows: pl.DataFrame) -> pl.LazyFrame:
    """`rows.lazy()`, which would let go of the lease that `rows` is charged to."""
    reservation = reservation_of(rows)
    return rows.lazy() if reservation is None else anchored(rows.lazy(), reservation)
