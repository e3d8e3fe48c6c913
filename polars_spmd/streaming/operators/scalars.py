"""Row-wise expressions that also read values of the whole table, as in `x - x.mean()`."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.common.schemas import Schema, empty_frame
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.exchange.distribution import Replicated, Strategies
from polars_spmd.streaming.exchange.movement import WHOLE_ON_EVERY_RANK
from polars_spmd.streaming.operators.base import AddsColumns, Operator, assigned, columns_of, named
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition

_NUMBERS = (pl.Float32, pl.Float64, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt32)


class WithScalars(AddsColumns):
    """`outputs` read the columns of the one-row table `scalars` as if they were literals.

    A cross join would do, but would copy the list behind an `is_in` into every row.
    """

    runs_on_root_as_is = False

    def __init__(
        self, source: Operator, scalars: Operator, outputs: dict[str, Expression], dtypes: Schema
    ) -> None:
        super().__init__(source, outputs, dtypes)
        self.inputs.append(scalars)
        self.bounded &= scalars.bounded

    def describe(self) -> str:
        return f"with values of the whole table {assigned(self.outputs)}"

    def strategies(self) -> Strategies:
        return {"all-gathered": [None, Replicated("one row of values", WHOLE_ON_EVERY_RANK)]}

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        outputs = self._outputs_given(context.materialize(inputs[1]).rows, context.on_gpu)
        return context.in_parts(inputs[0], lambda frame: frame.with_columns(outputs))

    def forms(self) -> list[pl.LazyFrame]:
        nulls = empty_frame(self.inputs[1].schema).clear(1)
        return [self.inputs[0].empty.with_columns(self._outputs_given(nulls, on_gpu=True))]

    def _outputs_given(self, row: pl.DataFrame, on_gpu: bool) -> list[pl.Expr]:
        literals = literals_of(row, on_gpu=on_gpu)
        return named({name: e.with_columns_replaced(literals) for name, e in self.outputs.items()})

    def narrow(self, needed: set[str]) -> list[set[str]]:
        scalars = self.inputs[1]
        self.outputs = {name: each for name, each in self.outputs.items() if name in needed}
        read = columns_of(self.outputs.values())
        rows = self.keep_columns((needed | read) - scalars.schema.keys(), added=self.outputs)
        return [rows, scalars.at_least_one(read & scalars.schema.keys())]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if predicate.columns <= self.inputs[0].schema.keys() else []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0]

    def observes_order(self) -> list[bool]:
        return [self.ordered, False]


def literals_of(row: pl.DataFrame, *, on_gpu: bool = False) -> dict[str, Expression]:
    dtypes = list(dict.fromkeys(row.dtypes))
    return {
        # A GPU has been asked for the form with a Series, which is the same for every value.
        each.name: _number(each)
        if each.dtype in _NUMBERS and not on_gpu
        else _literal(each, dtypes.index(each.dtype))
        for each in row
    }


def _number(value: pl.Series) -> Expression:
    """The streaming engine would compute each `first()` of a Series in a pipeline of its own."""
    return Expression.of(pl.lit(value.item(), value.dtype))


def _literal(value: pl.Series, type_number: int) -> Expression:
    # Polars 1.44 takes Series of equal values for one subexpression, whatever their types.
    if type_number:
        value = pl.concat([value, value.clear(type_number)], rechunk=True)
    # Through a Series, since a Python value would lose nanoseconds and exact types.
    return Expression.of(pl.lit(value).first())
