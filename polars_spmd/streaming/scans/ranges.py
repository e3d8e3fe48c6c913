"""Finds the rows of a table that lie in a range of a key, if they are consecutive.

A slice beats the equivalent filter: Polars 2.2 makes poor use of a join's filter on a column that
already has one.
"""

from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.facts import Zone


def rows_below(table: pl.LazyFrame, name: str, zones: Sequence[Zone], bound: Any) -> int | None:
    """How many rows have a value below `bound`, if they are proved to be the table's first."""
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
