"""Sources that only one rank can read."""

import polars as pl

from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.memory import Source
from polars_spmd.streaming.schemas import schema_of


class UnsplitSource(Fallback, Source):
    """Rank 0 reads it, though only the columns and rows that the query needs."""

    repeatable = False

    def __init__(self, source: pl.LazyFrame, label: str, reason: str) -> None:
        super().__init__([], schema_of(source), label, lambda: source, reason, hides_scans=True)

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        frame = super().apply()
        if self.row_limit is not None:
            frame = frame.head(self.row_limit)
        if self.conditions:
            frame = frame.filter(*(condition.polars for condition in self.conditions))
        return self.selected(frame)
