"""The operator behind `unique`."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.grouped import Grouping, groupable
from polars_spmd.streaming.operators.keyed_steps import KeyedStep
from polars_spmd.streaming.operators.partial_aggregation import PartialAggregation
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition


class Distinct(Grouping):
    """Keeps one row for each value of the keys, or with `keep="none"` those that occur once."""

    def __init__(
        self, source: Operator, keys: Sequence[str], keep: str = "any", maintain_order: bool = False
    ) -> None:
        super().__init__([source], source.schema)
        self.keys = list(keys)
        self._keep = keep
        self._maintain_order = maintain_order

    def describe(self) -> str:
        return f"unique by {listed(self.keys)}, keep {self._keep}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return groupable(frames[0], self.keys, self.schema).unique(
            [column(name) for name in self.keys],
            keep=self._keep,  # type: ignore[arg-type]
            maintain_order=self._maintain_order and self.ordered,
        )

    def strategies(self) -> Strategies:
        return self._shuffling("rows")

    def declare(self, exchanges: Exchanges) -> None:
        self._partial = None
        if self._keep != "none":  # To keep none of a row's duplicates, a rank must see them all.
            self._partial = PartialAggregation(exchanges, in_order=self.observes_order()[0])

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        if self._partial is not None:
            inputs[0], _ = self._partial.run(context, self, inputs[0], self._step())
        return super().choose(context, inputs)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        return self.run_step(context, inputs[0], self._step())

    def _step(self) -> KeyedStep:
        return self.reducing(lambda rows, _: self.apply(rows))

    def estimate_rows(self, *input_rows: float) -> float:
        return self.estimate_groups(input_rows[0]) if self.key_statistics else input_rows[0]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed | set(self.keys))]

    def cheapest_column(self) -> str:
        return self.keys[0]

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self._maintain_order and inputs_do[0]

    def observes_order(self) -> list[bool]:
        return [self.ordered or self._keep in ("first", "last")]
