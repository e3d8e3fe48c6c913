"""The operator behind `Expr.reshape`."""

import math
from collections.abc import Sequence

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition


class Reshape(Operator):
    """Makes arrays of one flat column. The values of an array that spans ranks go to the first."""

    def __init__(self, source: Operator, schema: Schema, shape: Sequence[int]) -> None:
        """The first size may be -1, and the others are positive."""
        super().__init__([source], schema)
        self._shape = tuple(shape)

    def describe(self) -> str:
        return f"reshape to {self._shape}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].select(pl.first().reshape(self._shape))

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._borders = exchanges.add(Kind.SEND, "rows across the borders between ranks")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = movement.measure(context, self._counts, inputs[0])
        height, *inner = self._shape
        width = math.prod(inner)
        if table.total % width or height not in (-1, table.total // width):
            shape = ", ".join("inferred" if each == -1 else str(each) for each in self._shape)
            raise pl.exceptions.InvalidOperationError(
                f"cannot reshape array of size {table.total} into shape ({shape})"
            )
        wanted = [range(s.start + -s.start % width, s.stop + -s.stop % width) for s in table.spans]
        values = movement.fetch(context, self._borders, table, wanted)

        def arrays(span: range) -> pl.DataFrame:
            rows = values.slice(range(span.start * width, span.stop * width)).read()
            return rows.select(pl.first().reshape((-1, *inner)))

        rows = Stretches(context, [values], values.height // width).map(arrays)
        return Partition.of(rows, table.total // width)
