"""The operator behind `gather`, which picks the rows at given positions."""

import polars as pl

from polars_spmd.common.schemas import frame_of, only
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_INDEX = helper_name("index")
_POSITIONS = "the column of positions for gather"


class Take(Operator):
    """Each position travels to the rank that holds its row, and the row travels back."""

    runs_on_root_as_is = False

    def __init__(self, source: Operator, positions: Operator, *, null_beyond_end: bool) -> None:
        """`positions` has one column, of integers; negative ones count from the end."""
        super().__init__([source, positions], source.schema)
        self.bounded = positions.bounded
        self._null_beyond_end = null_beyond_end

    def describe(self) -> str:
        return "rows at given positions"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._requests = exchanges.add(Kind.SEND, "positions to the ranks that hold their rows")
        self._replies = exchanges.add(Kind.SEND, "those rows back, in the order asked for")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        partition, positions = inputs
        table = movement.measure(context, self._counts, partition)
        wanted = context.materialize(positions, _POSITIONS).rows.to_series()
        indexes = self._from_start(wanted, table.total)
        asked = movement.with_positions(
            context, positions.then(MemoryTable(indexes.to_frame(_INDEX)))
        )
        ends = pl.lit(pl.Series([span.stop for span in table.spans], dtype=pl.Int64))
        holder = ends.search_sorted(pl.col(_INDEX).fill_null(0), side="right")
        holder = holder.clip(upper_bound=context.size - 1)
        routed = movement.route(context, self._requests, asked, holder, in_order=False)
        here = context.materialize(routed, _POSITIONS)
        local = here.rows[_INDEX] - table.spans[context.rank].start
        source = table.table.rows
        if source is None:
            distinct = local.drop_nulls().unique().sort()
            size = table.table.bytes * len(local) // table.table.height
            _room = context.workspace.require(2 * size, "the rows that gather picks on one rank")
            source = table.table.take(distinct.to_numpy())
            local = local.rank("dense") - 1
        rows = frame_of([*(series.gather(local) for series in source), here.rows[POSITION]])
        found = Partition.of(MemoryTable(rows), positions.estimated_rows)
        return movement.restore_order(context, self._replies, found.replace(positions=(POSITION,)))

    def _from_start(self, positions: pl.Series, total: int) -> pl.Series:
        index = pl.col(_INDEX)
        is_inside = index.is_between(-total, total, closed="left")
        wide = positions.cast(pl.Int128).to_frame(_INDEX)
        if not self._null_beyond_end and not wide.select(is_inside.all()).item():
            raise pl.exceptions.OutOfBoundsError("gather indices are out of bounds")
        return wide.select(pl.when(is_inside).then(index % total).cast(pl.Int64)).to_series()

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.schema = only(self.schema, needed)
        return [needed, set(self.inputs[1].schema)]

    def observes_order(self) -> list[bool]:
        return [True, self.ordered]
