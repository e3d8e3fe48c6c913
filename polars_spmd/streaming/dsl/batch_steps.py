"""Steps that pass a LazyFrame's batches through Python without changing its rows or schema."""

from collections.abc import Callable

import polars as pl


def visiting(
    frame: pl.LazyFrame, visit: Callable[[pl.DataFrame], pl.DataFrame], *, filters_pass: bool = True
) -> pl.LazyFrame:
    """`frame` with `visit` applied to each batch. Polars moves projections and slices past it."""
    return frame.map_batches(
        visit,
        streamable=True,
        predicate_pushdown=filters_pass,
        projection_pushdown=True,
        slice_pushdown=True,
        validate_output_schema=False,
    )


def closed_to_filters(frame: pl.LazyFrame) -> pl.LazyFrame:
    """The same rows, behind a step that Polars moves no filter past."""
    return visiting(frame, lambda rows: rows, filters_pass=False)
