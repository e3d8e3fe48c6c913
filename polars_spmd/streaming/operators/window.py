"""`over`."""

import functools
from collections.abc import Sequence

import polars as pl

from polars_spmd.common.schemas import Schema, only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange.round_trip import RoundTrip
from polars_spmd.streaming.operators.base import AddsColumns, Operator, Run, assigned, columns_of
from polars_spmd.streaming.operators.grouped import Grouping
from polars_spmd.streaming.operators.keyed_steps import ByKey, InPlace, KeyedStep, in_row_order
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition


class Window(AddsColumns, Grouping):
    """Expressions whose value in a row depends only on the rows with the same keys."""

    def __init__(
        self,
        source: Operator,
        keys: Sequence[str],
        outputs: dict[str, Expression],
        dtypes: Schema,
        *,
        observes_order: bool,
    ) -> None:
        super().__init__([source], outputs, dtypes)
        self.keys = keys
        self._observes_order = observes_order

    def describe(self) -> str:
        return f"window {assigned(self.outputs)}"

    def lower(self, exchanges: Exchanges) -> Run:
        step = KeyedStep(lambda rows, _: self.apply(rows))
        if not self.ordered:
            return functools.partial(ByKey(self, self.keys, exchanges).run, step=step)

        in_place = InPlace(self, self.keys)
        round_trip = RoundTrip(exchanges, listed(self.keys))
        reads = list(
            only(self.inputs[0].schema, columns_of(self.outputs.values()) | self.keys_read())
        )

        def run(context: ExecutionContext, partition: Partition) -> Partition:
            if partition.keeps_together(self.keys):
                return in_place.run(context, partition, step)

            def compute(rows: Partition) -> pl.LazyFrame:
                result = in_row_order(context, self.apply, [rows], [in_place.keys], step.copies)
                return result.select(map(column, self.outputs))

            return round_trip.run(context, partition, in_place.keys, reads, compute, self.empty)

        return run

    def keys_read(self) -> set[str]:
        return set(self.keys)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if predicate.columns <= set(self.keys) else []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0] or self._observes_order

    def observes_order(self) -> list[bool]:
        return [self.ordered or self._observes_order]
