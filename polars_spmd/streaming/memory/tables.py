"""A rank's computed rows, in memory or on disk, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt
import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common.dtypes import holds
from polars_spmd.common.schemas import Schema, empty_frame, frame_of, row_bytes
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.batch_steps import closed_to_filters
from polars_spmd.streaming.memory.pool import MemoryReservation
from polars_spmd.streaming.memory.spill_file import Extent, SpillFile
from polars_spmd.streaming.memory.workspace import Workspace

_SMALLEST_USEFUL_CHUNK = 1024
_LARGE_BATCH_BYTES = 32 << 20

RowPositions = npt.NDArray[np.int64]
# Gives the rows, any number of times, with the named columns in that order or else with all.
BatchSource = Callable[[Sequence[str] | None], Iterator[pl.DataFrame]]


class RowBatches(Protocol):
    """Rows of a known number and size, which can be read any number of times."""

    @property
    def height(self) -> int: ...

    @property
    def bytes(self) -> int:
        """What the rows take, or would take, in memory."""

    def batches(self, height: int) -> Iterator[pl.DataFrame]:
        """The rows in order, in batches of 1 to `height`."""


class MaterializedTable(RowBatches, Protocol):
    """Rows that have been computed."""

    @property
    def rows(self) -> pl.DataFrame | None:
        """The rows, if they are in memory."""

    def lazy(self) -> pl.LazyFrame: ...

    def read(self) -> pl.DataFrame:
        """All rows. The caller has made room for them."""

    def slice(self, span: range) -> "MaterializedTable": ...

    def select(self, columns: Sequence[str]) -> "MaterializedTable": ...

    def take(self, positions: RowPositions) -> pl.DataFrame:
        """The rows at ascending `positions`."""


class MemoryTable:
    """Rows in memory. Their reservation lasts while the table, a part or a `lazy()` of it does."""

    def __init__(self, rows: pl.DataFrame, reservation: MemoryReservation | None = None) -> None:
        self.rows = rows
        self._reservation = reservation
        self.height = rows.height

    @property
    def bytes(self) -> int:
        return bytes_of(self.rows)

    def lazy(self) -> pl.LazyFrame:
        frame = self.rows.lazy()
        return frame if self._reservation is None else self._reservation.attach(frame)

    def read(self) -> pl.DataFrame:
        return self.rows

    def slice(self, span: range) -> MaterializedTable:
        return MemoryTable(self.rows.slice(span.start, len(span)), self._reservation)

    def select(self, columns: Sequence[str]) -> MaterializedTable:
        return MemoryTable(with_only(self.rows, columns), self._reservation)

    def batches(self, height: int) -> Iterator[pl.DataFrame]:
        return self.rows.iter_slices(height)

    def take(self, positions: RowPositions) -> pl.DataFrame:
        return frame_of(values.gather(positions) for values in self.rows)


class SpilledTable:
    """Rows in a spill file, which stays open while a table refers to it."""

    rows = None

    def __init__(
        self,
        file: SpillFile,
        extents: Sequence[Extent],
        schema: Schema,
        workspace: Workspace,
        columns: Sequence[str] | None = None,
    ) -> None:
        """`schema` is the file's, of which the table has the `columns`, or all."""
        self._file = file
        self._extents = extents
        self._stored = schema
        self._workspace = workspace
        self._columns = columns
        self._schema = schema if columns is None else {name: schema[name] for name in columns}
        self.height = sum(extent.height for extent in extents)
        stored_bytes = sum(extent.bytes_in_memory for extent in extents)
        self.bytes = stored_bytes * row_bytes(self._schema) // row_bytes(schema)

    def taken_from(self, workspace: Workspace) -> "SpilledTable":
        """From now on its file outlives that query."""
        workspace.disown(self._file)
        return self

    def read_by(self, workspace: Workspace) -> "SpilledTable":
        """The same rows for another query, whose end stops the reading."""
        return SpilledTable(self._file, self._extents, self._stored, workspace, self._columns)

    def lazy(self) -> pl.LazyFrame:
        def batches(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
            return (self if columns is None else self.select(columns)).batches(self.height)

        return source_of(batches, self._schema, self._workspace)

    def read(self) -> pl.DataFrame:
        return joined([self._read(extent) for extent in self._extents])

    def slice(self, span: range) -> MaterializedTable:
        extents, start = [], 0
        for extent in self._extents:
            first, stop = max(span.start, start), min(span.stop, start + extent.height)
            if first < stop:
                extents.append(extent.slice(first - start, stop - first))
            start += extent.height
        if not extents:
            return MemoryTable(empty_frame(self._schema))
        return SpilledTable(self._file, extents, self._stored, self._workspace, self._columns)

    def select(self, columns: Sequence[str]) -> MaterializedTable:
        return SpilledTable(self._file, self._extents, self._stored, self._workspace, columns)

    def batches(self, height: int) -> Iterator[pl.DataFrame]:
        pending: list[pl.DataFrame] = []
        size, rows, enough = 0, 0, min(self._workspace.batch_bytes // 2, _LARGE_BATCH_BYTES)
        for extent in self._extents:
            pending.append(self._read(extent))
            size, rows = size + extent.bytes_in_memory, rows + extent.height
            if size >= enough or rows >= height or extent is self._extents[-1]:
                yield from joined(pending).iter_slices(height)
                pending, size, rows = [], 0, 0

    def take(self, positions: RowPositions) -> pl.DataFrame:
        taken, start = [], 0
        for extent in self._extents:
            first, stop = positions.searchsorted([start, start + extent.height])
            if first < stop:
                rows = MemoryTable(self._read(extent)).take(positions[first:stop] - start)
                taken.append(compacted(rows))
            start += extent.height
        return joined(taken or [empty_frame(self._schema)])

    def _read(self, extent: Extent) -> pl.DataFrame:
        self._workspace.check()
        if self._columns is None:
            return self._file.read(extent)
        if not self._columns:
            return pl.DataFrame(height=extent.height)
        wanted = [at for at, name in enumerate(self._stored) if name in self._schema]
        return with_only(self._file.read(extent, wanted), self._columns)


class Cursor:
    """Reads batches once from first to last, any number of rows at a time."""

    def __init__(self, batches: Iterator[pl.DataFrame]) -> None:
        self._batches = batches
        self._rest = pl.DataFrame()

    def read(self, height: int) -> pl.DataFrame:
        """The next rows. There must be that many, and at least one."""
        parts = []
        while height:
            rest = self._rest if self._rest.height else next(self._batches)
            parts.append(rest.head(height))
            self._rest = rest.slice(parts[-1].height)
            height -= parts[-1].height
        return joined(parts)


def source_of(batches: BatchSource, schema: Schema, workspace: Workspace) -> pl.LazyFrame:
    """Lets Polars read rows that are produced batch by batch."""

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


def compacted(rows: pl.DataFrame) -> pl.DataFrame:
    """A copy. A slice or a string may keep far larger buffers alive than its size shows."""
    if (
        rows.height > 1
        and rows.width
        and all(t.is_numeric() or t.is_temporal() for t in rows.dtypes)
    ):
        return rows.head(1).vstack(rows.slice(1)).rechunk()  # One copy instead of three.
    return read_frame(wire.frame_bytes(rows))


def with_only(rows: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    return frame_of(map(rows.get_column, columns)) if columns else pl.DataFrame(height=len(rows))


def joined(batches: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """One or more batches as one frame."""
    if len(batches) == 1:
        return batches[0]
    if batches[0].width == 0:
        return pl.DataFrame(height=sum(batch.height for batch in batches))
    # Polars 1.44 panics when a join takes no rows from an Array column of several chunks.
    is_affected = any(holds(each, pl.Array) for each in batches[0].dtypes)
    are_tiny = sum(map(len, batches)) < _SMALLEST_USEFUL_CHUNK * len(batches)
    return pl.concat(batches, rechunk=is_affected or are_tiny)
