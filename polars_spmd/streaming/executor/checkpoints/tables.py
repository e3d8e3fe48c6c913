"""Saves all rows of an operator, and reads them back on any number of ranks."""

import itertools
from collections.abc import Iterator, Sequence

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.common.sizes import bytes_of
from polars_spmd.common.text import listed
from polars_spmd.streaming.exchange.movement import even_spans
from polars_spmd.streaming.executor.checkpoints.inputs import GatherValues
from polars_spmd.streaming.executor.checkpoints.pieces import PieceStore, SavedPiece, piece_bytes
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import RowBatches, joined
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, SPLIT

# Consecutive pieces that make up a table.
SavedTable = list[SavedPiece]


def write_table(
    context: ExecutionContext,
    store: PieceStore,
    key: str,
    attempt: str,
    rows: RowBatches,
    spans: Sequence[range],
) -> None:
    """This rank's part, which has the positions `spans[rank]`. All ranks give one `attempt`."""
    start, tag = spans[context.rank].start, f"{attempt}_{spans[-1].stop}"
    for piece in _pieces_of(context, rows) if rows.height else ():
        if not store.write(key, range(start, start := start + piece.height), tag, piece):
            return


def _pieces_of(context: ExecutionContext, rows: RowBatches) -> Iterator[pl.DataFrame]:
    batches, size = [], 0
    for batch in context.batches(rows):
        batches.append(batch)
        if (size := size + bytes_of(batch)) >= piece_bytes(context):
            yield joined(batches)
            batches, size = [], 0
    if batches:
        yield joined(batches)


def whole_tables(pieces: Sequence[SavedPiece]) -> list[SavedTable]:
    """Those of which one attempt has saved all rows. Two may have had other rows or orders."""
    by_attempt: dict[str, SavedTable] = {}
    for piece in pieces:
        by_attempt.setdefault(piece.tag, []).append(piece)
    return [
        table
        for tag, table in by_attempt.items()
        if table[0].start == 0 and tag.endswith(f"_{table[-1].stop}")
        if all(one.stop == other.start for one, other in itertools.pairwise(table))
    ]


def first_sound(
    context: ExecutionContext, store: PieceStore, tables: Sequence[SavedTable], gather: GatherValues
) -> SavedTable | None:
    """Collective."""
    for table in tables:
        own = table[context.rank :: context.size]
        if all(gather(all(store.is_sound(context, each) for each in own))):
            return table
        store.report_damage(context)
    return None


class SavedScan(Source):
    """Stands in for an operator and all under it. Its rows are divided evenly, in their order."""

    def __init__(
        self, store: PieceStore, pieces: SavedTable, replaced: Operator | None = None
    ) -> None:
        schema: Schema = replaced.schema if replaced else dict(store.read(pieces[0]).schema)
        super().__init__([], schema)
        self._store, self._pieces, self._replaced = store, pieces, replaced
        if replaced is not None:
            self.ordered, self.bounded = replaced.ordered, replaced.bounded

    def describe(self) -> str:
        return f"checkpoint of {self._pieces[-1].stop} rows: {listed(self.schema)}"

    def row_sources(self) -> Sequence[Operator]:
        return [self._replaced] if self._replaced else []

    def estimate_rows(self, *input_rows: float) -> float:
        return self._pieces[-1].stop

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        total, rows = self._pieces[-1].stop, BatchStore(context.workspace)
        is_single = context.size == 1 or total < max(1, context.settings.spread_rows)
        span = range(total * context.is_root)
        span = span if is_single else even_spans(total, context.size)[context.rank]
        for piece in self._pieces:
            context.check()
            if (own := piece.overlap(span)) or not total:
                rows.add(0, self._store.read(piece).slice(own.start - piece.start, len(own)))
        context.recorder.reused_rows += len(span)
        context.recorder.note("reused a checkpoint")
        return Partition.of(rows.take(like=self.empty), total, SINGLE if is_single else SPLIT)
