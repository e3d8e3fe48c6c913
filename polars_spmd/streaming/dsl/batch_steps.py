"""Steps that pass a LazyFrame's batches through Python without changing its rows or schema."""

from collections.abc import Callable

import polars as pl

from polars_spmd.common.schemas import schema_of
from polars_spmd.streaming.dsl.expression import column


def visiting(
    frame: pl.LazyFrame,
    visit: Callable[[pl.DataFrame], pl.DataFrame],
    *,
    filters_pass: bool = True,
    projections_pass: bool = True,
) -> pl.LazyFrame:
    """`frame` with `visit` applied to each batch. Polars moves projections and slices past it."""
    return frame.map_batches(
        visit,
        streamable=True,
        predicate_pushdown=filters_pass,
        projection_pushdown=projections_pass,
        slice_pushdown=True,
        validate_output_schema=False,
    )


def waiting_for(frame: pl.LazyFrame, wait: Callable[[], None]) -> pl.LazyFrame:
    """`frame`, with a call of `wait` for each batch, which may block.

    Unlike `visiting`, a function of one column does not hold up Polars' computing threads.
    """

    def waited(values: pl.Series) -> pl.Series:
        wait()
        return values

    schema = schema_of(frame)
    name = next((name for name, dtype in schema.items() if not dtype.is_nested()), None)
    if name is None:
        return frame
    return frame.with_columns(column(name).map_batches(waited, schema[name], is_elementwise=True))


def closed_to_filters(frame: pl.LazyFrame) -> pl.LazyFrame:
    """The same rows, behind a step that Polars moves no filter past."""
    return visiting(frame, lambda rows: rows, filters_pass=False)
