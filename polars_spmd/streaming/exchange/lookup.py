"""Looks rows up in a table that stays where it is: requests travel to it, and answers come back.

The table's pieces are its stretches on all ranks, numbered in order. Each is read once. Answers
keep the order of the requests to their piece, so neither positions nor a sort are needed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import split
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.round_trip import interleaved
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.out_of_core.dividing import PartNumbers
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

# For each request, the number of its piece.
PieceOf = Callable[[pl.DataFrame], pl.Series]
# Given a piece's number and how many requests it has: the function that answers a batch of them.
OpenPiece = Callable[[int, int], Callable[[pl.DataFrame], pl.DataFrame]]

_LEAST_ROWS = 1024


class Lookup:
    """The two exchanges of one lookup."""

    def __init__(self, exchanges: Exchanges, requests: str) -> None:
        self._out = exchanges.add(Kind.SEND, f"{requests} to the ranks that hold their rows")
        self._back = exchanges.add(Kind.SEND, "the answers back, in the order asked for")

    def run(
        self,
        context: ExecutionContext,
        requests: Partition,
        pieces: Sequence[int],
        locate: PieceOf,
        open_piece: OpenPiece,
        empty: pl.LazyFrame,
        width: int,
    ) -> MaterializedTable:
        """Collective. An answer, of about `width` bytes, for each of this rank's requests.

        `pieces` says how many each rank has, and `empty` has the schema of the answers.
        """
        count, spans = sum(pieces), movement.spans_of(pieces)
        holders = pl.Series(np.repeat(np.arange(context.size), pieces), dtype=pl.UInt32)
        # For each batch of requests, the pieces that it went to.
        sent: list[PartNumbers] = []

        def ranks_of(batch: pl.DataFrame) -> pl.Series:
            numbers = locate(batch)
            if batch.height:
                sent.append(numbers.to_numpy().astype(np.min_scalar_type(count)))
            return numbers if set(pieces) == {1} else holders.gather(numbers)

        asked = BatchStore(context.workspace)
        table = context.table(
            movement.route(context, self._out, requests, ranks_of, in_order=True, into=asked)
        )
        by_rank = movement.spans_of([asked.heights[rank] for rank in range(context.size)])
        by_piece = _divided(context, [*map(table.slice, by_rank)], spans[context.rank], locate)
        # A reader holds one batch from each piece.
        height = min(context.settings.batch_rows, context.workspace.batch_bytes // max(width, 1))
        height = max(height // count, min(height, _LEAST_ROWS), 1)
        returned = BatchStore(context.workspace)
        with context.sending(self._back, returned) as send:
            for piece, parts in by_piece:
                if total := sum(each.height for each in parts):
                    answer = open_piece(piece, total)
                    for rank, part in enumerate(parts):
                        for batch in part.batches(height):
                            context.pause()
                            send(answer(batch), [rank])
                    del answer
        del table, by_piece, parts

        heights = sum((np.bincount(each, minlength=count) for each in sent), np.zeros(count, int))
        answers: dict[int, MaterializedTable] = {}
        for rank in returned.heights:
            rows, own = returned.table(empty, [rank]), spans[rank]
            parts_of_rank = movement.spans_of(heights[own.start : own.stop].tolist())
            answers.update(zip(own, map(rows.slice, parts_of_rank), strict=True))
        result = BatchStore(context.workspace)
        for batch in interleaved(context, sent, answers, count):
            result.add(0, batch)
        return result.take(like=empty)


def _divided(
    context: ExecutionContext, by_rank: Sequence[MaterializedTable], pieces: range, locate: PieceOf
) -> list[tuple[int, Sequence[MaterializedTable]]]:
    """Each of this rank's pieces, with every rank's requests to it."""
    if len(pieces) <= 1:
        return [(pieces.start, by_rank)]
    store, like = BatchStore(context.workspace), by_rank[0].lazy()
    for rank, requests in enumerate(by_rank):
        for batch in context.batches(requests):
            for piece, part in split(batch, locate(batch), pieces.stop):
                store.add(piece * context.size + rank, part)
    ranks = range(context.size)
    return [(at, [store.table(like, [at * context.size + r]) for r in ranks]) for at in pieces]
