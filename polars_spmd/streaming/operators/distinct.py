"""`unique`."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.grouped import Grouping, groupable
from polars_spmd.streaming.operators.keyed_steps import ByKey, KeyedStep
from polars_spmd.streaming.operators.partial_aggregation import (
    PartialAggregation,
    in_parts,
    reducing,
)
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition


class Distinct(Grouping):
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

    def lower(self, exchanges: Exchanges) -> Run:
        # To keep none of a row's duplicates, a rank must see them all.
        partial_aggregation = (
            None if self._keep == "none" else PartialAggregation(self, self.keys, exchanges)
        )
        by_key = ByKey(self, self.keys, exchanges)

        def run(context: ExecutionContext, partition: Partition) -> Partition:
            unique = KeyedStep(lambda rows, _: self.apply(rows))
            step = reducing(unique, self.key_statistics)
            if partial_aggregation and not partition.keeps_together(self.keys):
                partition, _ = partial_aggregation.run(
                    context, partition, step, self.key_statistics
                )
            elif partial_aggregation and not context.has_room(partition):
                partition = in_parts(context, partition, step)
            return by_key.run(context, partition, step)

        return run

    def estimate_rows(self, *input_rows: float) -> float:
        return self.estimate_groups(input_rows[0]) if self.key_statistics else input_rows[0]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed | set(self.keys))]

    def cheapest_column(self) -> str:
        return self.keys[0]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if predicate.columns <= set(self.keys) else []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self._maintain_order and inputs_do[0]

    def observes_order(self) -> list[bool]:
        return [self.ordered or self._keep in ("first", "last")]
