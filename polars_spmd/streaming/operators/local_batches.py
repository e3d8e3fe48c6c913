"""The result of `local_batches`: each rank gets its share of the rows, for as many batches."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from polars_spmd.streaming.exchange import movement, random_shuffle
from polars_spmd.streaming.exchange.permutation import Permutation
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, compacted
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.repeatable_order import in_repeatable_order
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_SEED_BITS = 128


@dataclass(frozen=True)
class Batching:
    """The arguments of `local_batches`, checked."""

    batch_size: int
    shuffle: bool
    seed: int | None
    drop_last: bool

    def count(self, rows: int, ranks: int) -> int:
        """How many batches each rank gets."""
        step = self.batch_size * ranks
        return rows // step if self.drop_last else -(-rows // step)

    def spans(self, rows: int, ranks: int) -> list[range]:
        """The positions of each rank's rows."""
        left_out = rows % (self.batch_size * ranks) if self.drop_last else 0
        return movement.even_spans(rows - left_out, ranks)

    def heights(self, rows: int, count: int) -> Iterator[tuple[int, int]]:
        """For a rank's `rows` in `count` batches: heights, and how many batches in a row have each.

        If full batches would leave no row for the last, the last two share those of one.
        """
        if not count:
            return
        full, last = count - 1, rows - (count - 1) * self.batch_size
        if last or not full:
            yield from [(self.batch_size, full), (last, 1)]
        else:
            half = self.batch_size // 2
            yield from [(self.batch_size, full - 1), (self.batch_size - half, 1), (half, 1)]


class LocalBatches(Result):
    """Leaves this rank's rows in `pieces`, in memory or on disk. Its output has no rows."""

    def __init__(self, source: Operator, batching: Batching) -> None:
        is_seeded = batching.shuffle and batching.seed is not None
        super().__init__(in_repeatable_order(source) if is_seeded else source)
        self._batching = batching
        # Rows without columns are all alike.
        self.is_shuffled = batching.shuffle and bool(self.schema)
        # If `is_shuffled`, each has yet to pass `random_shuffle.in_new_order`.
        self.pieces: list[MaterializedTable] = []

    @property
    def may_be_saved(self) -> bool:
        return False

    def describe(self) -> str:
        order = "shuffled " * self.is_shuffled
        return f"result stays on the ranks, in {order}batches of {self._batching.batch_size}"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        if self.is_shuffled:
            self._rows = exchanges.add(Kind.SHUFFLE, "rows to random positions")
        else:
            self._rows = exchanges.add(Kind.SEND, "rows whose rank changes")
        self._types = exchanges.add_minor("the types of empty batches")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        self.workspace = context.workspace
        (self._shuffle if self.is_shuffled else self._balance)(context, partition)
        return partition.then(MemoryTable(self._empty_batch(context)))

    def _balance(self, context: ExecutionContext, partition: Partition) -> None:
        measured = movement.measure(context, self._counts, partition)
        self.total_rows = measured.total
        wanted = self._batching.spans(measured.total, context.size)
        self.pieces = movement.fetch_in_pieces(context, self._rows, measured, wanted)

    def _shuffle(self, context: ExecutionContext, partition: Partition) -> None:
        if partition.rereadable_from == "disk" and not partition.table and context.streams_sources:
            # Counting reads at most the columns of filters, where holding could spill them all.
            height = context.collect(context.stoppable(partition).select(pl.len())).item()
        else:
            table = context.table(partition)
            partition, height = partition.then(table), table.height
        seed = secrets.randbits(_SEED_BITS) if self._batching.seed is None else self._batching.seed
        counts, seeds = zip(*context.allgather(self._counts, (height, seed)), strict=True)
        self.total_rows = total = sum(counts)
        held, wanted = movement.spans_of(counts), self._batching.spans(total, context.size)
        self.pieces = random_shuffle.shuffle(
            context,
            self._rows,
            partition,
            held[context.rank],
            Permutation(total, seeds[ROOT]),
            wanted,
        )

    def _empty_batch(self, context: ExecutionContext) -> pl.DataFrame:
        """For a rank without rows, which has only the planned schema. The last rank has a row."""
        if self._batching.drop_last or not 0 < self.total_rows < context.size:
            return pl.DataFrame()
        own = None
        if self.pieces:
            (row,) = self.pieces
            own = compacted(random_shuffle.in_new_order(row) if self.is_shuffled else row.read())
        rows: pl.DataFrame = context.allgather(self._types, own)[-1]
        return rows.clear()
