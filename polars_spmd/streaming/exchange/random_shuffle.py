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
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange.permutation import Permutation
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.memory.workspace import LARGEST_PIECE, Workspace
from polars_spmd.streaming.out_of_core.buckets import count_buckets, piece_cost
from polars_spmd.streaming.out_of_core.dividing import Divider, DividingStore, PartNumbers, divide
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition

# Counted from the start of the receiver's span.
_NEW_POSITION = helper_name("new_position")
# A larger table is divided even in memory, so that its first rows are soon ready.
_LARGEST_UNDIVIDED_BYTES = 16 << 20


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
    store, unsent = _PieceStore(context.workspace, len(wanted[context.rank])), held
    with context.sending(exchange, store) as send:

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
            context.stream(partition, send_parts)
        if unsent:
            raise _changed_error()
    table = store.take(like=partition.frame)
    if not table.height:
        return []
    parts = [*store.parts.values()] or [table]
    if table.rows is not None and table.bytes > _LARGEST_UNDIVIDED_BYTES:
        parts = _divided(context, table, 0)
    return [*_that_fit(context, parts, 0)]


def in_new_order(piece: pl.DataFrame) -> pl.DataFrame:
    piece = piece.clone()
    positions = piece.drop_in_place(_NEW_POSITION).to_numpy()
    rows = np.empty(piece.height, np.uint32)
    rows[positions - positions.min()] = np.arange(piece.height, dtype=np.uint32)
    return piece.rechunk()[pl.Series(rows)]


class _PieceStore(DividingStore):
    def __init__(self, workspace: Workspace, height: int) -> None:
        """It will be given `height` rows."""
        super().__init__(workspace, 1, in_order=False)
        self._height = height

    def _new_divider(self, first: pl.DataFrame) -> Divider:
        size = bytes_of(first) * self._height / first.height
        count = count_buckets(self._workspace, piece_cost(self._height, size))
        return Divider(self._workspace, partial(_piece_of, 0, self._height, count), count)


def _piece_of(start: int, height: int, count: int, rows: pl.DataFrame) -> PartNumbers:
    """For `count` pieces of the `height` positions from `start` on."""
    numbers: PartNumbers = (rows[_NEW_POSITION].to_numpy() - start) // -(-height // count)
    return numbers


def _divided(
    context: ExecutionContext, table: MaterializedTable, start: int
) -> list[MaterializedTable]:
    count = count_buckets(context.workspace, piece_cost(table.height, table.bytes))
    stream = partial(context.stream, Partition.of(table, table.height))
    numbering = partial(_piece_of, start, table.height, count)
    return [*divide(context.workspace, stream, numbering, count, table.lazy()).values()]


def _that_fit(
    context: ExecutionContext, pieces: Sequence[MaterializedTable], start: int
) -> Iterator[MaterializedTable]:
    """A table can be so large that its pieces have to be divided again."""
    room = context.workspace.limit * LARGEST_PIECE
    for piece in pieces:
        if piece.height == 1 or piece_cost(piece.height, piece.bytes) <= room:
            yield piece
        else:
            yield from _that_fit(context, _divided(context, piece, start), start)
        start += piece.height


def _changed_error() -> SPMDError:
    return SPMDError("the input has changed while it was read, and has another number of rows")
