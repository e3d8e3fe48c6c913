"""The operator behind `gather`, which picks the rows at given positions."""

from collections.abc import Callable

import polars as pl

from polars_spmd.common.schemas import only
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.lookup import Lookup
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

# Picking more than this fraction of a piece's rows is worth making it one chunk first.
_MANY = 1 / 64


class RowsAtPositions:
    """Each position travels to the rank that holds its row, and the row travels back."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._lookup = Lookup(exchanges, "positions")

    def run(
        self,
        context: ExecutionContext,
        table: MaterializedTable,
        positions: Callable[[int], Partition],
    ) -> MaterializedTable:
        """Collective. Given the table's height, `positions` has one column of them, or nulls."""
        stretches = Stretches(context, [table])
        by_rank = context.allgather(self._counts, ([*map(len, stretches.spans)], table.bytes))
        heights = [height for own, _ in by_rank for height in own]
        spans, pieces = movement.spans_of(heights), [len(own) for own, _ in by_rank]
        starts = pl.Series([span.start for span in spans[1:]], dtype=pl.Int64)
        first, total = sum(pieces[: context.rank]), sum(heights)

        def locate(batch: pl.DataFrame) -> pl.Series:
            wanted = batch.to_series()
            return starts.cast(wanted.dtype).search_sorted(wanted.fill_null(0), "right")

        def open_piece(piece: int, count: int) -> Callable[[pl.DataFrame], pl.DataFrame]:
            rows = table.slice(stretches.spans[piece - first]).read()
            rows = rows.rechunk() if count > _MANY * rows.height else rows

            def picked(batch: pl.DataFrame) -> pl.DataFrame:
                if not rows.height:  # All positions are null.
                    return rows.clear(batch.height)
                local = (batch.to_series() - spans[piece].start).cast(pl.get_index_type())
                return rows[local]

            return picked

        width = sum(size for _, size in by_rank) // max(total, 1)
        empty = table.slice(range(0)).lazy()
        return self._lookup.run(context, positions(total), pieces, locate, open_piece, empty, width)


class Take(Operator):
    """The rows of the first input at the positions in the second."""

    runs_on_root_as_is = False

    def __init__(self, source: Operator, positions: Operator, *, null_beyond_end: bool) -> None:
        """`positions` has one column, of integers; negative ones count from the end."""
        super().__init__([source, positions], source.schema)
        self.bounded = positions.bounded
        self._null_beyond_end = null_beyond_end

    def describe(self) -> str:
        return "rows at given positions"

    def declare(self, exchanges: Exchanges) -> None:
        self._rows = RowsAtPositions(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        partition, positions = inputs

        def from_start(total: int) -> Partition:
            given = context.table(positions)

            def of(span: range) -> pl.DataFrame:
                return self._from_start(given.slice(span).read(), total)

            return positions.then(Stretches(context, [given]).map(of))

        rows = self._rows.run(context, context.table(partition), from_start)
        return Partition.of(rows, positions.estimated_rows)

    def _from_start(self, positions: pl.DataFrame, total: int) -> pl.DataFrame:
        # What Int64 cannot hold is beyond any table's end.
        index = pl.first().cast(pl.Int64, strict=False)
        is_inside = index.is_between(-total, total, closed="left")
        inside = positions.select(
            pl.when(is_inside).then(index + (index < 0) * pl.lit(total, pl.Int64))
        )
        if not self._null_beyond_end and inside.to_series().count() < positions.to_series().count():
            raise pl.exceptions.OutOfBoundsError("gather indices are out of bounds")
        return inside

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.schema = only(self.schema, needed)
        return [needed, set(self.inputs[1].schema)]

    def observes_order(self) -> list[bool]:
        return [True, self.ordered]
