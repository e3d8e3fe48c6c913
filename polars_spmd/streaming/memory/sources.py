"""Lets Polars read rows that are produced batch by batch."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.batch_steps import closed_to_filters
from polars_spmd.streaming.memory.workspace import Workspace

# Gives the rows, any number of times, with the named columns in that order or else with all.
BatchSource = Callable[[Sequence[str] | None], Iterator[pl.DataFrame]]


def source_of(batches: BatchSource, schema: Schema, workspace: Workspace) -> pl.LazyFrame:
    def read(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: object
    ) -> Iterator[pl.DataFrame]:
        with workspace.noting_errors():
            for batch in batches(columns):
                rows = batch if limit is None else batch.head(limit)
                yield rows if predicate is None else rows.filter(predicate)
                if limit is not None and (limit := limit - batch.height) <= 0:
                    return

    source = register_io_source(read, schema=schema)
    if workspace.device_room is not None:  # cuDF reads a bare source, and its filters have no UDFs.
        return source
    # Filters stop here. Polars would pickle one on its way into the source, with its UDFs.
    return closed_to_filters(source)
