"""Describes what a lazy frame would load into the GPU, and how to compute it in smaller pieces."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.streaming.gpu.inspection import can_be_sliced
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.runtime.partition import Transform
from polars_spmd.streaming.scans.table import count_rows


@dataclass(frozen=True)
class SliceableInput:
    """Consecutive input rows, of which any span can be read alone."""

    height: int
    bytes: float
    read: Callable[[range], pl.LazyFrame]


@dataclass(frozen=True)
class Recipe:
    """The size of a lazy frame's input, and how to compute the frame from parts of that input."""

    # Of the input rows: exact for a held table, and else a guess.
    bytes: float = math.inf
    # The input, if it can be cut. Finding out reads the files' footers.
    stretches: Callable[[], Sequence[SliceableInput]] | None = None
    # They make the frame from the input, and a part of it from a part of the input.
    steps: tuple[Transform, ...] = ()
    # Of the tables that every piece needs whole, such as a join's small side.
    bytes_beside: float = 0

    @property
    def total_bytes(self) -> float:
        return self.bytes + self.bytes_beside

    def then(self, step: Transform, bytes_beside: float = 0) -> "Recipe":
        beside = self.bytes_beside + bytes_beside
        return replace(self, steps=(*self.steps, step), bytes_beside=beside)

    def piece(self, stretch: SliceableInput, span: range) -> pl.LazyFrame:
        frame = stretch.read(span)
        for step in self.steps:
            frame = step(frame)
        return frame


def of_table(table: MaterializedTable) -> Recipe:
    def read(span: range) -> pl.LazyFrame:
        return table.slice(span).lazy()

    return Recipe(table.bytes, lambda: [SliceableInput(table.height, table.bytes, read)])


def of_scans(scans: Sequence[pl.LazyFrame], guessed_bytes: float) -> Recipe:
    def stretch(scan: pl.LazyFrame) -> SliceableInput:
        height = count_rows(scan)
        size = height * row_bytes(schema_of(scan))
        return SliceableInput(height, size, lambda span: scan.slice(span.start, len(span)))

    if not all(map(can_be_sliced, scans)):
        return Recipe(guessed_bytes)
    return Recipe(guessed_bytes, lambda: [*map(stretch, scans)])
