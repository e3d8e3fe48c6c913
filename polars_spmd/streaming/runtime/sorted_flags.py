"""Polars trusts a column's sorted flag, which a footer or `group_by_dynamic` may set falsely."""

from collections.abc import Collection

import numpy as np
import polars as pl

from polars_spmd.streaming.dsl.batch_steps import visiting


def without_sorted_flag(values: pl.Series) -> pl.Series:
    flags = values.flags
    is_flagged = flags["SORTED_ASC"] or flags["SORTED_DESC"]
    return values.gather(np.arange(len(values))) if is_flagged else values


def without_sorted_flags(frame: pl.LazyFrame, names: Collection[str]) -> pl.LazyFrame:
    """Filters, projections and slices pass this step, but those that a join makes do not."""

    def cleared(rows: pl.DataFrame) -> pl.DataFrame:
        columns = [without_sorted_flag(rows[name]) for name in names if name in rows.columns]
        return rows.with_columns(columns) if columns else rows

    return visiting(frame, cleared)
