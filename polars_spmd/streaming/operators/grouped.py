"""What operators that work on one key's rows at a time share, and the most general of them."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.common.dtypes import has_categories
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.keyed_steps import ByKey, KeyedStep
from polars_spmd.streaming.operators.statistics import ColumnStatistics
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition

_GROUPS_PER_ROW = 0.3


def groupable(frame: pl.LazyFrame, keys: Sequence[str], schema: Schema) -> pl.LazyFrame:
    """Hide from Polars 1.44 that lists of categories are sorted, as a single row always is.

    Its streaming group-by for sorted keys panics on them.
    """
    is_affected = any(schema[name].is_nested() and has_categories(schema[name]) for name in keys)
    if is_affected and IS_POLARS_1:
        return frame.map_batches(lambda rows: rows, streamable=True)
    return frame


class Grouping(Operator):
    """An operator whose output for a key depends on that key's rows alone."""

    keys: Sequence[str]
    # From the survey.
    key_statistics: ColumnStatistics | None = None

    @property
    def has_small_partials(self) -> bool:
        """Whether each rank can reduce its own rows to a few, wherever their keys belong."""
        return False

    def estimate_groups(self, rows: float) -> float:
        return (
            rows * _GROUPS_PER_ROW
            if self.key_statistics is None
            else min(rows, self.key_statistics.values)
        )


class WholeGroups(Operator):
    """A step that needs each group whole, and puts groups in the order of their first rows."""

    def __init__(
        self,
        source: Operator,
        keys: Sequence[str],
        schema: Schema,
        label: str,
        step: Callable[[pl.LazyFrame, bool], pl.LazyFrame],
        *,
        maintain_order: bool,
    ) -> None:
        """`step(rows, True)` hands on each group's `POSITION`, which is constant in the group."""
        super().__init__([source], schema)
        self.bounded = False
        self._keys = keys
        self._label = label
        self._step = step
        self._maintain_order = maintain_order

    def describe(self) -> str:
        return f"{self._label} by {listed(self._keys)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self._step(frames[0], False)

    def lower(self, exchanges: Exchanges) -> Run:
        by_key = ByKey(self, self._keys, exchanges, "whole groups", positions_repeat=True)

        def step(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
            if with_position:
                rows = rows.with_columns(pl.col(POSITION).min().over(*map(column, self._keys)))
            return self._step(rows, with_position)

        def run(context: ExecutionContext, partition: Partition) -> Partition:
            # Placed rows are shuffled all the same: that is how an empty rank is known as one.
            place = by_key.run if partition.on_root else by_key.shuffled
            # The step may return anything under the names of its keys.
            return place(context, partition, KeyedStep(step)).unplaced()

        return run

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self._maintain_order
