"""Operators that depend on where a row stands in the whole table; ranks exchange counts."""

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import index_type
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.row_counts import LARGEST_INDEX, check_count

_LONGEST_BOUNDED_SLICE = 1 << 16
_TO_THE_END = 1 << 62  # More rows than any table has.
_LONGEST_HEAD = min(LARGEST_INDEX, _TO_THE_END)


class Slice(Operator):
    """A span of the table's rows, which stay on their ranks."""

    def __init__(self, source: Operator, offset: int, length: int | None) -> None:
        super().__init__([source], source.schema)
        self.offset = offset
        # Polars 1 writes its largest index for "to the end".
        if length is None or (IS_POLARS_1 and length == LARGEST_INDEX):
            length = _TO_THE_END
        self.length = min(length, _TO_THE_END)
        self.bounded = source.bounded or self.length <= _LONGEST_BOUNDED_SLICE
        # Left to Polars 1.44, counting the rows of a concat's slice would ignore the offset.
        self.runs_on_root_as_is = offset == 0

    @property
    def is_head(self) -> bool:
        """Whether no row behind `offset + length` matters."""
        return self.offset >= 0 and self.offset + self.length < _LONGEST_HEAD

    def describe(self) -> str:
        end = "to the end" if self.length == _TO_THE_END else f"at most {self.length} rows"
        return f"slice from {self.offset}, {end}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].slice(self.offset, self.length if self.length < _LONGEST_HEAD else None)

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        # No rank needs more of its rows than would fill the slice alone.
        reach = self.offset + self.length if self.offset >= 0 else -self.offset
        if reach < _LONGEST_HEAD:
            frame = partition.frame
            partition = partition.then(frame.head(reach) if self.offset >= 0 else frame.tail(reach))
        table = movement.measure(context, self._counts, partition)
        start = self.offset if self.offset >= 0 else table.total + self.offset
        wanted = range(start, start + self.length)
        own = table.table.slice(movement.within(table.spans[context.rank], wanted))
        return partition.then(own).replace(estimated_rows=self.estimate_rows(table.total))

    def estimate_rows(self, *input_rows: float) -> float:
        return min(input_rows[0], self.length)

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed)]


class RowIndex(Operator):
    """Adds each row's position in the whole table."""

    def __init__(self, source: Operator, name: str, offset: int = 0) -> None:
        super().__init__([source], {name: index_type()} | source.schema)
        self.name = name
        self._offset = offset

    def describe(self) -> str:
        return f"row index {self.name}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].with_row_index(self.name, self._offset)

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        table = movement.measure(context, self._counts, partition)
        check_count(self._offset + table.total, "a row index, or a position in the table,")
        first = self._offset + table.spans[context.rank].start
        return table.partition.then(table.partition.frame.with_row_index(self.name, first))

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed, added=[self.name])]


class Reverse(Operator):
    """The table's rows in the opposite order."""

    def __init__(self, source: Operator) -> None:
        super().__init__([source], source.schema)

    def describe(self) -> str:
        return "reverse"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        # Polars' `reverse` forgets the type of a list column that has no rows, or only nulls.
        backward = pl.int_range(pl.len(), dtype=pl.get_index_type()).reverse()
        return frames[0].select(
            column(name).gather(backward) if dtype.is_nested() else column(name).reverse()
            for name, dtype in self.schema.items()
        )

    def declare(self, exchanges: Exchanges) -> None:
        self._mirror = exchanges.add(Kind.SEND, "each partition to the rank opposite")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        opposite = pl.lit(context.size - 1 - context.rank, pl.UInt32)
        partition = movement.route(context, self._mirror, partition, opposite, in_order=True)
        if partition.rows is not None:
            return partition.then(self.apply(partition.frame))
        table = context.table(partition)

        def mirrored(span: range) -> pl.DataFrame:
            rows = table.slice(range(table.height - span.stop, table.height - span.start))
            return context.collect(self.apply(rows.read().lazy()))

        return partition.then(Stretches(context, [table]).map(mirrored))

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed)]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)]
