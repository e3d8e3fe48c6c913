"""Windows in time without keys: each rank borrows the other ranks' rows near its own."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.exchange.range_shuffle import RangePartitioned
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import AddsColumns, Operator, assigned, columns_of, named
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_IS_OWN = helper_name("is_own")
_OPERANDS = "a rank's partition of the columns that a window in time without keys reads"


class _Borrowing:
    """Extends each partition by the rows whose index is within `reach` of one of its own."""

    def __init__(self, index: str, reach: int, exchanges: Exchanges) -> None:
        self._index = index
        self._reach = reach
        self._bounds = exchanges.add(Kind.ALL_GATHER, f"each rank's range of {index}")
        self._borders = exchanges.add(Kind.SEND, "rows near another rank's range")

    def run(self, context: ExecutionContext, table: MemoryTable) -> tuple[MemoryTable, range]:
        """Collective. The extended partition, and where in it the rank's own rows are."""
        rows = table.rows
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
        return extended, range(before, before + len(rows))


@dataclass(eq=False, repr=False)
class NearbyTimes(AddsColumns):
    """`rolling_*_by` and `Expr.rolling`."""

    index: str
    reach: int

    def describe(self) -> str:
        return f"with rows nearby in time {assigned(self.outputs)}"

    def strategies(self) -> Strategies:
        ranges = RangePartitioned([SortKey(self.index)], self.schema, keeps_order=True)
        return {"in place": [None], "by ranges": [ranges]}

    def declare(self, exchanges: Exchanges) -> None:
        self._spans = exchanges.add(Kind.ALL_GATHER, f"whether ranges of {self.index} overlap")
        self._borrowing = _Borrowing(self.index, self.reach, exchanges)

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        inputs[0] = context.hold(inputs[0])
        # `Expr.rolling` has to see an unsorted index, to refuse it.
        if any(each.kind == "Rolling" for each in self.outputs.values()):
            return "in place"
        column = context.load(context.table(inputs[0]).select([self.index]), _OPERANDS)
        index = column.rows.to_series().to_physical().drop_nulls()
        own = [index.min(), index.max()] if len(index) else []
        ends = [end for each in context.allgather(self._spans, own) for end in each]
        # If the ranks' ranges overlap, each would have to borrow all rows.
        return "in place" if ends == sorted(ends) else "by ranges"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        operands = table.select(sorted(columns_of(self.outputs.values())))
        extended, own = self._borrowing.run(context, context.load(operands, _OPERANDS))
        values = context.collect(extended.rows.lazy().select(named(self.outputs)))

        def with_values(span: range) -> pl.DataFrame:
            return table.slice(span).read().hstack(values.slice(own.start + span.start, len(span)))

        return inputs[0].then(Stretches(context, [table]).map(with_values))


@dataclass(eq=False, repr=False)
class TimeWindows(Operator):
    """`rolling` and `group_by_dynamic`. A dynamic window belongs to the rank of its first row."""

    source: InitVar[Operator]
    schema: Schema
    label: str
    # `step(rows, name)` also gives the value of that column in each window's first row.
    step: Callable[[pl.LazyFrame, str | None], pl.LazyFrame]
    index: str
    reach: int
    one_per_row: bool

    def __post_init__(self, source: Operator) -> None:
        super().__init__([source], self.schema)

    def describe(self) -> str:
        return f"{self.label} on {self.index}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(frames[0], None)

    def declare(self, exchanges: Exchanges) -> None:
        self._borrowing = _Borrowing(self.index, self.reach, exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        extended, own = self._borrowing.run(context, context.materialize(partition, _OPERANDS))
        rows = extended.rows.lazy()
        if not own:
            windows = self.empty
        elif self.one_per_row:
            windows = self.apply(rows).slice(own.start, len(own))
        else:
            is_own = pl.int_range(pl.len()).is_between(own.start, own.stop, closed="left")
            marked = rows.with_columns(is_own.alias(_IS_OWN))
            windows = self.step(marked, _IS_OWN).filter(_IS_OWN).drop(_IS_OWN)
        # Computed now: a filter or slice that Polars moved into the windows would shift them.
        return Partition.of(MemoryTable(context.collect(windows)), partition.estimated_rows)
