"""Spreads a table that rank 0 reads over all ranks, batch by batch as it is read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import Cursor, MaterializedTable
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext, Send
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition


class _Move(NamedTuple):
    """The next rows of the table, on their way to the rank of their position."""

    sender: int
    receiver: int
    height: int


class Scatter:
    """The table's size is known only at its end, so each rank gets a part of every batch.

    That takes the rows out of rank order. If order matters, a second exchange restores it.
    """

    def __init__(self, exchanges: Exchanges) -> None:
        self._rows = exchanges.add(Kind.SEND, "the rows to all ranks, as they are read")
        self._sizes = exchanges.add_minor("sizes")
        self._placement = exchanges.add_minor("row order", Kind.SEND)

    def run(self, context: ExecutionContext, partition: Partition, *, in_order: bool) -> Partition:
        """Collective. `partition` is on rank 0, where a small one stays."""
        store, heights = BatchStore(context.workspace), list[int]()
        with context.sending(self._rows, store) as send:
            if context.is_root:
                heights = _send_batches(context, partition, send)
        table = store.take(like=partition.frame)
        heights, size = context.allgather(self._sizes, (heights, table.bytes))[ROOT]
        total = sum(heights)
        if len(heights) > 1:
            if in_order:
                table = self._in_rank_order(context, table, heights)
            return Partition.of(table, total)
        on_root = partition.then(table).counted(total)
        if total < context.settings.spread_rows:
            return on_root
        counts = [total, *[0] * (context.size - 1)]
        measured = movement.Measured(on_root, table, counts, size)
        return movement.spread(context, self._placement, measured)

    def _in_rank_order(
        self, context: ExecutionContext, table: MaterializedTable, heights: Sequence[int]
    ) -> MaterializedTable:
        moves = [each for each in _moves(heights, context.size) if context.rank in each[:2]]
        like, longest = table.lazy(), max(heights) // context.size + 1
        received, own = BatchStore(context.workspace), Cursor(table.batches(longest))
        with context.sending(self._placement, received) as send:
            for move in moves:
                if move.sender == context.rank:
                    context.pause()
                    send(own.read(move.height), [move.receiver])
        parts = (received.table(like, [rank]) for rank in range(context.size))
        by_sender = [Cursor(part.batches(longest)) for part in parts]
        ordered = BatchStore(context.workspace)
        for move in moves:
            if move.receiver == context.rank:
                ordered.add(0, by_sender[move.sender].read(move.height))
        return ordered.take(like)


def _send_batches(context: ExecutionContext, partition: Partition, send: Send) -> list[int]:
    """Gives their heights. The first waits for a second, and without one stays on rank 0."""
    heights: list[int] = []
    waiting: list[pl.DataFrame] = []

    def take(batch: pl.DataFrame) -> None:
        if not batch.height:
            return
        heights.append(batch.height)
        waiting.append(batch)
        while waiting and len(heights) > 1:
            number, rows = len(heights) - len(waiting), waiting.pop(0)
            for rank, span in _parts(number, rows.height, context.size):
                send(rows.slice(span.start, len(span)), [rank])

    context.stream(partition, take)
    for rows in waiting:
        send(rows, [ROOT])
    return heights


def _parts(number: int, height: int, size: int) -> Iterator[tuple[int, range]]:
    """The ranks and rows of a batch's parts. Ranks take turns, so that remainders even out."""
    for turn, span in enumerate(movement.even_spans(height, size), number):
        if span:
            yield turn % size, span


def _moves(heights: Sequence[int], size: int) -> Iterator[_Move]:
    """In the table's order."""
    homes, receiver, start = movement.even_spans(sum(heights), size), 0, 0
    for number, height in enumerate(heights):
        for sender, span in _parts(number, height, size):
            stop = start + len(span)
            while start < stop:
                while start >= homes[receiver].stop:
                    receiver += 1
                end = min(stop, homes[receiver].stop)
                yield _Move(sender, receiver, end - start)
                start = end
