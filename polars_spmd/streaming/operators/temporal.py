"""Windows in time without keys: each rank borrows the other ranks' rows near its own."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.range_shuffle import RangeShuffle, SortKey
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.operators.base import (
    AddsColumns,
    Operator,
    Run,
    assigned,
    columns_of,
    named,
)
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext, stored
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_IS_OWN = helper_name("is_own")
_OPERANDS = "a rank's share of the columns that a window in time without keys reads"


@dataclass(frozen=True)
class _Extended:
    rows: pl.DataFrame
    own: range


class _Borrowing:
    """Extends each share by the rows whose index is within `reach` of one of its own."""

    def __init__(self, index: str, reach: int, exchanges: Exchanges) -> None:
        self._index = index
        self._reach = reach
        self._bounds = exchanges.add(Kind.ALL_GATHER, f"each rank's range of {index}")
        self._borders = exchanges.add(Kind.SEND, "rows near another rank's range")

    def run(self, context: ExecutionContext, rows: pl.DataFrame) -> _Extended:
        index = rows.get_column(self._index).to_physical().cast(pl.Int128)
        bounds = context.allgather(self._bounds, (len(rows), index.min(), index.max()))
        # With every rank's first and last row, Polars starts its windows where it would on the
        # whole table, and notices if the table is not sorted.
        positions = pl.int_range(len(rows), eager=True)
        is_end = (positions == 0) | (positions == len(rows) - 1)
        store = BatchStore(context.workspace)
        with context.sending(self._borders, store) as send:
            for rank, (count, low, high) in enumerate(bounds):
                if rank == context.rank:
                    send(rows, [rank])
                elif count and len(rows):
                    wanted = is_end
                    if low is not None:
                        wanted |= (index >= low - self._reach) & (index <= high + self._reach)
                    send(rows.filter(wanted), [rank])
        before = sum(store.heights[rank] for rank in range(context.rank))
        extended = context.load(store.take(like=rows.lazy()), _OPERANDS)
        return _Extended(extended, range(before, before + len(rows)))


class NearbyTimes(AddsColumns):
    """`rolling_*_by` and `Expr.rolling`."""

    def __init__(
        self,
        source: Operator,
        outputs: dict[str, Expression],
        dtypes: Schema,
        index: str,
        reach: int,
    ) -> None:
        super().__init__([source], outputs, dtypes)
        self._index = index
        self._reach = reach

    def describe(self) -> str:
        return f"with rows nearby in time {assigned(self.outputs)}"

    def lower(self, exchanges: Exchanges) -> Run:
        spans = exchanges.add(
            Kind.ALL_GATHER, f"whether the ranks' ranges of {self._index} overlap"
        )
        ranges = RangeShuffle([SortKey(self._index)], self.schema, exchanges)
        borrowing = _Borrowing(self._index, self._reach, exchanges)
        restore = exchanges.add(Kind.SEND, "rows back into their order after a range shuffle")
        operands = sorted(columns_of(self.outputs.values()))
        # `Expr.rolling` has to see an unsorted index, to refuse it.
        may_sort = all(each.kind != "Rolling" for each in self.outputs.values())

        def run(context: ExecutionContext, partition: Partition) -> Partition:
            partition = context.hold(partition)
            overlap = may_sort and self._ranges_overlap(context, spans, partition)
            if overlap:  # Every rank would have to borrow all rows.
                partition = ranges.run(context, movement.with_positions(context, partition))
            table = context.table(partition)
            extended = borrowing.run(context, context.load(table.select(operands), _OPERANDS))
            values = context.collect(extended.rows.lazy().select(named(self.outputs)))

            def with_values(span: range) -> pl.DataFrame:
                own = values.slice(extended.own.start + span.start, len(span))
                return table.slice(span).read().hstack(own)

            partition = stored(partition, Stretches(context, [table]).map(with_values))
            return movement.restore_order(context, restore, partition) if overlap else partition

        return run

    def _ranges_overlap(
        self, context: ExecutionContext, exchange: Exchange, partition: Partition
    ) -> bool:
        column = context.load(context.table(partition).select([self._index]), _OPERANDS)
        index = column.to_series().to_physical().drop_nulls()
        own = [index.min(), index.max()] if len(index) else []
        ends = [end for each in context.allgather(exchange, own) for end in each]
        return ends != sorted(ends)


class TimeWindows(Operator):
    """`rolling` and `group_by_dynamic`. A dynamic window belongs to the rank of its first row."""

    def __init__(
        self,
        source: Operator,
        schema: Schema,
        label: str,
        step: Callable[[pl.LazyFrame, str | None], pl.LazyFrame],
        index: str,
        reach: int,
        *,
        one_per_row: bool,
    ) -> None:
        """`step(rows, name)` also gives the value of that column in each window's first row."""
        super().__init__([source], schema)
        self._label = label
        self._step = step
        self._index = index
        self._reach = reach
        self._one_per_row = one_per_row

    def describe(self) -> str:
        return f"{self._label} on {self._index}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self._step(frames[0], None)

    def lower(self, exchanges: Exchanges) -> Run:
        borrowing = _Borrowing(self._index, self._reach, exchanges)

        def run(context: ExecutionContext, partition: Partition) -> Partition:
            extended = borrowing.run(context, context.materialize(partition, _OPERANDS))
            rows, own = extended.rows.lazy(), extended.own
            if not own:
                windows = self.empty
            elif self._one_per_row:
                windows = self.apply(rows).slice(own.start, len(own))
            else:
                is_own = pl.int_range(pl.len()).is_between(own.start, own.stop, closed="left")
                marked = rows.with_columns(is_own.alias(_IS_OWN))
                windows = self._step(marked, _IS_OWN).filter(_IS_OWN).drop(_IS_OWN)
            # Computed now: a filter or slice that Polars moved into the windows would shift them.
            return Partition(windows, partition.estimated_rows).holding(context.collect(windows))

        return run
