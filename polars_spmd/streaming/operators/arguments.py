"""An operator whose arguments are values of the whole table, as in `x.shift(n.max())`."""

from collections.abc import Callable

import polars as pl

from polars_spmd.common.schemas import empty_frame
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Replicated, Strategies
from polars_spmd.streaming.exchange.movement import WHOLE_ON_EVERY_RANK
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import RunTimeFallback
from polars_spmd.streaming.operators.scalars import literals_of
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition


class WithArguments(Operator):
    """Computes `function` as the column `name`, once the one row of `arguments` is known."""

    runs_on_root_as_is = False

    def __init__(
        self,
        source: Operator,
        arguments: Operator,
        name: str,
        function: Expression,
        build: Callable[[Expression], Operator],
    ) -> None:
        """`build` gives an operator on `source`, for `function` with literals as its arguments.

        That needs no strategy, and has the same exchanges whatever the literals are.
        """
        self._name, self._function, self._build = name, function, build
        row = (
            empty_frame(arguments.schema).clear(1).with_columns(pl.selectors.numeric().fill_null(0))
        )
        self._example = build(self._given(row))
        super().__init__([source, arguments], self._example.schema)
        self.multiplies_rows = self._example.multiplies_rows
        self.bounded = source.bounded and not self.multiplies_rows

    def _given(self, row: pl.DataFrame) -> Expression:
        return self._function.with_columns_replaced(literals_of(row))

    def describe(self) -> str:
        return f"with arguments from the whole table {self._function}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        result = self._given(frames[1].collect(engine="in-memory")).polars.alias(self._name)
        return frames[0].select(
            result if each == self._name else column(each) for each in self.schema
        )

    def forms(self) -> list[pl.LazyFrame]:
        return self._example.forms()

    def strategies(self) -> Strategies:
        return {"all-gathered": [None, Replicated("one row of values", WHOLE_ON_EVERY_RANK)]}

    def declare(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges.fork()
        self._example.declare(exchanges)
        self._fallback = RunTimeFallback(
            exchanges, self, self._function.operation.lower(), self.apply
        )

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        partition, row = inputs[0], context.materialize(inputs[1])
        try:
            operator = self._build(self._given(row.rows))
        except Unsupported as reason:
            context.collect(self.apply(self.inputs[0].empty, row.lazy()))  # Polars' own error.
            on_root = movement.all_on_root(context, row.rows).partition
            return self._fallback.run(context, str(reason), partition, on_root)
        operator.declare(self._exchanges)
        return operator.execute(context, partition)

    def observes_order(self) -> list[bool]:
        return [self._example.observes_order()[0], False]
