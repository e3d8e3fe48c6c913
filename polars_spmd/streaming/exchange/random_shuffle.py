"""Puts a whole table into a random order, in one exchange and one trip over the disk.

Each row is sent with its new position. A receiver divides what it gets into pieces of consecutive
positions, and whoever reads a piece finishes it with `in_new_order`.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import split
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import frame_of
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange.permutation import Permutation
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.memory.workspace import ALL_TABLES, Workspace
from polars_spmd.streaming.out_of_core.buckets import count_parts
from polars_spmd.streaming.out_of_core.dividing import Divider, DividingStore, PartNumbers, divide
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition

# Counted from the start of the receiver's span.
_NEW_POSITION = helper_name("new_position")
# A larger table is divided even in memory, so that its first rows are soon ready.
_LARGEST_UNDIVIDED_BYTES = 16 << 20
# Of the memory limit. A reader has two pieces at a time. They are cut by a guess at their size.
_LARGEST_PIECE = 1 / 5
_AIMED_PIECE = 1 / 6
# No step follows, so there is more memory than usual to spend on fewer, larger frames and writes.
_WAITING = 1 / 4
_BATCH_SCALE, _BUFFER_SCALE = 2, 3
# For each row of a piece, while it is put in order.
_INDEX_BYTES = 12


def shuffle(
    context: ExecutionContext,
    exchange: Exchange,
    partition: Partition,
    held: range,
    permutation: Permutation,
    wanted: Sequence[range],
) -> list[MaterializedTable]:
    """Collective: the pieces with the rows whose new positions are `wanted[rank]`.

    This rank has the positions `held`. The `wanted` spans adjoin, and rows after the last are lost.
    """
    starts = np.array([*(each.start for each in wanted), wanted[-1].stop])
    dtype = np.uint32 if max(map(len, wanted)) < 1 << 32 else np.uint64
    store, unsent = _PositionStore(context.workspace, len(wanted[context.rank])), held
    with context.sending(exchange, store, scale=_BUFFER_SCALE) as send:

        def send_parts(batch: pl.DataFrame) -> None:
            nonlocal unsent
            if batch.height > len(unsent):
                raise _changed_error()
            positions, unsent = permutation(unsent[: batch.height]), unsent[batch.height :]
            ranks = starts[1:].searchsorted(positions, side="right")
            batch = batch.hstack(
                [pl.Series(_NEW_POSITION, (positions - starts.take(ranks)).astype(dtype))]
            )
            for rank, part in split(batch, pl.Series(ranks), context.size + 1):
                if rank < context.size:
                    send(part, [rank])

        if held:
            context.stream(partition, send_parts, scale=_BATCH_SCALE)
        if unsent:
            raise _changed_error()
    table = store.take(like=partition.frame)
    if not table.height:
        return []
    parts = [*store.parts.values()] or [table]
    if table.rows is not None and table.bytes > _LARGEST_UNDIVIDED_BYTES:
        parts = _divided(context, table, 0)
    return [*_that_fit(context, parts, 0)]


def in_new_order(table: MaterializedTable) -> pl.DataFrame:
    """Column by column, so that a piece from the disk is never in memory twice."""
    piece = table.read().clone()
    positions = piece.drop_in_place(_NEW_POSITION).to_numpy()
    order = np.empty(len(positions), np.uint32)
    order[positions - positions.min()] = np.arange(len(positions), dtype=np.uint32)
    rows = pl.Series(order)
    # `Series.gather` would take a column's name for a pattern.
    columns = (piece.drop_in_place(name).rechunk().to_frame() for name in piece.columns)
    return frame_of(each[rows].to_series() for each in columns)


class _PositionStore(DividingStore):
    def __init__(self, workspace: Workspace, height: int) -> None:
        """It will be given `height` rows."""
        super().__init__(workspace, 1, in_order=False)
        self._height = height

    def keep(self, slot: int, batch: pl.DataFrame) -> bool:
        """A table that will not fit goes to disk from its first row, which leaves more room."""
        may_fit = not batch.height or self._size(batch) <= self._workspace.limit * ALL_TABLES
        return may_fit and super().keep(slot, batch)

    def _size(self, sample: pl.DataFrame) -> int:
        return bytes_of(sample) * self._height // sample.height

    def _new_divider(self, first: pl.DataFrame) -> Divider:
        workspace = self._workspace
        count = _count_pieces(workspace, self._height, self._size(first))
        numbering = partial(_piece_of, 0, self._height, count)
        return Divider(workspace, numbering, count, int(workspace.limit * _WAITING))


def _count_pieces(workspace: Workspace, height: int, size: int) -> int:
    return count_parts(workspace, (size + _INDEX_BYTES * height) / (workspace.limit * _AIMED_PIECE))


def _piece_of(start: int, height: int, count: int, rows: pl.DataFrame) -> PartNumbers:
    """For `count` pieces of the `height` positions from `start` on."""
    numbers: PartNumbers = (rows[_NEW_POSITION].to_numpy() - start) // -(-height // count)
    return numbers


def _divided(
    context: ExecutionContext, table: MaterializedTable, start: int
) -> list[MaterializedTable]:
    count = _count_pieces(context.workspace, table.height, table.bytes)
    stream = partial(context.stream, Partition.of(table, table.height))
    numbering = partial(_piece_of, start, table.height, count)
    return [*divide(context.workspace, stream, numbering, count, table.lazy()).values()]


def _that_fit(
    context: ExecutionContext, pieces: Sequence[MaterializedTable], start: int
) -> Iterator[MaterializedTable]:
    """A table can be so large that its pieces have to be divided again."""
    room = context.workspace.limit * _LARGEST_PIECE
    for piece in pieces:
        if piece.height == 1 or piece.bytes + _INDEX_BYTES * piece.height <= room:
            yield piece
        else:
            yield from _that_fit(context, _divided(context, piece, start), start)
        start += piece.height


def _changed_error() -> SPMDError:
    return SPMDError("the input has changed while it was read, and has another number of rows")
