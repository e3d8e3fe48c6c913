"""The operator behind `sample` and `shuffle`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1, variant
from polars_spmd.common.schemas import index_type
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.exchange import movement, random_shuffle
from polars_spmd.streaming.exchange.permutation import Permutation
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.take import RowsAtPositions
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.runtime.row_counts import check_count

_DRAW = "Polars' draw of the positions for a sample or shuffle with a seed"
_REMEDY = "leave out the seed, so that all ranks can draw"
# To take more than this fraction of a column's rows, Polars first copies it into one chunk.
_FEW = 1 / 64
_LEAST_PERIOD = 1 << 16
# A draw holds the positions, and two copies of those that it picks.
_BYTES_OF_POSITION = 4


class RandomRows(Operator):
    """The same rows of all columns.

    A seed fixes one sequence of random numbers, so rank 0 draws the positions as Polars does.
    Otherwise the ranks agree on how many rows each gives, draw those, and shuffle them.
    """

    def __init__(self, source: Operator, draw: Expression, amount: Any = None) -> None:
        """`amount` is the value of the argument of `draw`: a number of rows, or a fraction."""
        super().__init__([source], source.schema)
        self._draw, self._amount = draw, amount
        options = variant(draw.options["method"])[1]
        self._is_fraction = options is None or options["is_fraction"]
        self._replaces = options is not None and options["with_replacement"]
        self._shuffles = options is None or options["shuffle"]
        self.bounded = source.bounded and not self._replaces
        self.multiplies_rows = self._replaces

    def describe(self) -> str:
        return f"random rows {self._draw.on_columns('*')}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].select(self._draw.on_columns(name).polars for name in self.schema)

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._drawn = exchanges.add_minor("number of positions")
        self._spread = exchanges.add(Kind.SEND, "the positions that rank 0 has drawn")
        self._rows = RowsAtPositions(exchanges)
        self._shuffle = exchanges.add(Kind.SHUFFLE, "rows to their random positions")

    def _size(self, total: int) -> int | None:
        """How many rows are wanted. `None` leaves an unusual argument to Polars."""
        amount = 1.0 if len(self._draw.operands) == 1 else self._amount
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            return None
        size = int(total * float(amount) if self._is_fraction else amount)
        return size if self._replaces or size <= total else None

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        stretches = Stretches(context, [table])
        is_seeded = self._draw.options["seed"] is not None
        own = [*map(len, stretches.spans)]
        heights = context.allgather(self._counts, own)
        total = sum(map(sum, heights))
        size = self._size(total)
        if is_seeded or size is None or total <= context.settings.drawn_rows:
            del stretches  # The draw may need its room.
            positions = self._positions(context, total, size)
            rows = self._rows.run(context, table, lambda _: positions)
        else:
            rows = self._drawn_by_all(context, table, stretches, heights, size)
        return Partition.of(rows, size or 0)

    def _positions(self, context: ExecutionContext, total: int, size: int | None) -> Partition:
        """Collective: those that Polars picks."""
        check_count(total, "a sample with a seed")
        positions = MemoryTable(pl.Series(dtype=index_type()).to_frame())
        if context.is_root:
            is_sparse, room = False, None
            if total > context.settings.drawn_rows:
                is_sparse = (size or 0) < _FEW * total
                count = 2 * (size or 0) + (0 if is_sparse else total)
                room = context.workspace.require(count * _BYTES_OF_POSITION, _DRAW, _REMEDY)
            drawn = self._sparse(total) if is_sparse else self._of(_range(total))
            positions = MemoryTable(drawn.to_frame(""), room)
        on_root = Partition.of(positions, size or 0, SINGLE)
        if (size or 0) < context.settings.spread_rows:
            return on_root
        return movement.spread(
            context, self._spread, movement.measure(context, self._drawn, on_root)
        )

    def _of(self, values: pl.Series) -> pl.Series:
        return values.to_frame("").select(self._draw.on_columns("").polars).to_series()

    def _sparse(self, total: int) -> pl.Series:
        """The positions, without a column of all.

        Columns that repeat one chunk take no memory. The remainders by two periods tell a position.
        """
        period = max(_LEAST_PERIOD, math.isqrt(total) + 2)
        low, other = (
            self._of(pl.concat([_range(each)] * (total // each + 1)).head(total)).cast(pl.Int64)
            for each in (period, period - 1)
        )
        return (low + period * ((other - low) % (period - 1))).cast(index_type())

    def _drawn_by_all(
        self,
        context: ExecutionContext,
        table: MaterializedTable,
        stretches: Stretches,
        heights: Sequence[Sequence[int]],
        size: int,
    ) -> MaterializedTable:
        # From Polars' generator, so that `pl.set_random_seed` repeats the draw.
        bits = pl.Series([0, 1]).sample(64, with_replacement=True) if context.is_root else ()
        seed = context.allgather(self._drawn, sum(bit << at for at, bit in enumerate(bits)))[0]
        random, flat = np.random.default_rng(seed), np.concatenate(heights)
        if self._replaces:
            counts = random.multinomial(size, flat / flat.sum())
        else:
            counts = _hypergeometric(random, flat, size)
        seeds = random.integers(1 << 63, size=len(flat)).tolist()
        by_rank = movement.spans_of([*map(len, heights)])
        numbers = dict(zip(stretches.spans, by_rank[context.rank], strict=True))
        is_whole = size == flat.sum() and not self._replaces
        shuffles = not is_whole if self._shuffles is None else self._shuffles
        shuffles |= self._replaces and IS_POLARS_1  # It never sorts such a draw.

        def drawn(span: range) -> pl.DataFrame:
            rows, at = table.slice(span).read(), numbers[span]
            return rows.sample(
                int(counts[at]), with_replacement=self._replaces, shuffle=shuffles, seed=seeds[at]
            )

        rows = table if is_whole else stretches.map(drawn)
        if not shuffles or not size:
            return rows
        held = movement.spans_of([int(counts[e.start : e.stop].sum()) for e in by_rank])
        # A whole table keeps its division, so that a column beside it need not move.
        wanted = held if is_whole else movement.even_spans(size, context.size)
        pieces = random_shuffle.shuffle(
            context,
            self._shuffle,
            Partition.of(rows, size),
            held[context.rank],
            Permutation(size, seed),
            wanted,
        )
        store = BatchStore(context.workspace)
        for piece in pieces:
            context.pause()
            store.add(0, random_shuffle.in_new_order(piece))
        return store.take(like=self.empty)

    def estimate_rows(self, *input_rows: float) -> float:
        return self._size(int(min(input_rows[0], 2**62))) or input_rows[0]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed)]


def _range(count: int) -> pl.Series:
    return pl.int_range(count, dtype=pl.get_index_type(), eager=True)


def _hypergeometric(
    random: np.random.Generator, heights: npt.NDArray[np.int64], size: int
) -> npt.NDArray[np.int64]:
    """How many rows of a sample without replacement each part gives.

    NumPy's own is limited to a billion rows. Here each row is picked with the same probability,
    and then as many as are missing or in excess change sides.
    """
    counts = random.binomial(heights, size / heights.sum())
    missing = size - int(counts.sum())
    ends = (heights - counts if missing > 0 else counts).cumsum()
    parts = ends.searchsorted(random.choice(ends[-1], abs(missing), replace=False), "right")
    counts += np.sign(missing) * np.bincount(parts, minlength=len(heights))
    return counts
