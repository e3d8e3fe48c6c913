"""Finds a rank's range of a key from the footers' bounds, and checks it against the rows.

If each rank's rows lie in its range, and together they are as many as the table has, then every
row is on the rank where it belongs, whatever the footers say. The check reads the key's column
once more. It cannot be part of the scan itself, where a join's filter drops a stray row unseen.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange.movement import even_spans
from polars_spmd.streaming.operators.statistics import Zone
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partitioning import PartitionKey, belongs_to
from polars_spmd.streaming.runtime.sorted_flags import without_sorted_flag
from polars_spmd.streaming.scans.table import count_rows

_TALLY = {"rows": pl.Int64, "has_strays": pl.Boolean}


class OwnRange(NamedTuple):
    """Where one rank's range of a key lies in the table, and what reading it has shown."""

    # The offset and length of the rank's rows, if they are consecutive. A slice beats the
    # equivalent filter: Polars 2.2 makes poor use of a join's filter on a column that has one.
    span: tuple[int, int | None] | None
    has_strays: bool
    rows: int
    # Those in an even partition of the table, which owes nothing to statistics.
    expected_rows: int


def are_exact(ranges: Sequence[OwnRange]) -> bool:
    is_complete = sum(each.rows - each.expected_rows for each in ranges) == 0
    return is_complete and not any(each.has_strays for each in ranges)


def find_range(
    context: ExecutionContext,
    table: pl.LazyFrame,
    key: PartitionKey,
    zones: Sequence[Zone],
    conditions: Sequence[pl.Expr],
) -> OwnRange:
    """Rows that fail `conditions` are neither checked nor counted."""
    (name,), bounds, rank = key.names, key.bounds, context.rank
    assert bounds is not None

    def tally(batch: pl.DataFrame) -> pl.DataFrame:
        context.check()
        values = without_sorted_flag(batch.to_series()).to_physical()
        ends = (values.min(), values.max())
        ranks = {bisect.bisect_right(bounds, end) for end in ends if end is not None}
        has_strays = bool(ranks - {rank}) or (rank > 0 and values.has_nulls())
        return pl.DataFrame([(len(values), has_strays)], _TALLY, orient="row")

    span = _span(table, name, zones, bounds, rank)
    own = table.filter(belongs_to(rank, name, key)) if span is None else table.slice(*span)
    even = even_spans(count_rows(table), context.size)[rank]
    expected = len(even)
    if conditions:
        own = own.filter(conditions)
        expected = count_rows(table.slice(even.start, len(even)).filter(conditions))
    tallies = (
        own.select(column(name))
        .map_batches(tally, schema=_TALLY, streamable=True, projection_pushdown=False)
        .collect(engine="streaming")
    )
    return OwnRange(span, tallies["has_strays"].any(), int(tallies["rows"].sum()), expected)


def _span(
    table: pl.LazyFrame, name: str, zones: Sequence[Zone], bounds: Sequence[Any], rank: int
) -> tuple[int, int | None] | None:
    start = _rows_below(table, name, zones, bounds[rank - 1]) if rank else 0
    if start is None:
        return None
    if rank == len(bounds):
        return start, None
    stop = _rows_below(table, name, zones, bounds[rank])
    return None if stop is None or stop < start else (start, stop - start)


def _rows_below(table: pl.LazyFrame, name: str, zones: Sequence[Zone], bound: Any) -> int | None:
    """How many rows have a value below `bound`, if by the zones they are the table's first."""
    if any(zone.rows is None for zone in zones):
        return None
    first = next((at for at, zone in enumerate(zones) if zone.high >= bound), len(zones))
    if any(zone.low < bound for zone in zones[first + 1 :]):
        return None
    before = sum(zone.rows or 0 for zone in zones[:first])
    if first == len(zones) or zones[first].low >= bound:
        return before
    is_below = table.slice(before, zones[first].rows).select(column(name).to_physical() < bound)
    flags = is_below.collect(engine="streaming").to_series()
    count = int(flags.sum())
    return before + count if flags.head(count).all() else None
