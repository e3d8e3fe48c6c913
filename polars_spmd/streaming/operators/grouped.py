"""The base class of group-by, `unique` and windows, and the operator for opaque group functions."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass

import polars as pl

from polars_spmd.common.dtypes import has_categories
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.keyed_steps import KeyedOperator, KeyedStep
from polars_spmd.streaming.operators.statistics import ColumnStatistics
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition

_GROUPS_PER_ROW = 0.3
# Up to this many groups, Polars reduces rows as they come instead of keeping them.
_FEW_GROUPS = 1 << 11


def groupable(frame: pl.LazyFrame, keys: Sequence[str], schema: Schema) -> pl.LazyFrame:
    """Hide from Polars 1.44 that lists of categories are sorted, as a single row always is.

    Its streaming group-by for sorted keys panics on them.
    """
    is_affected = any(schema[name].is_nested() and has_categories(schema[name]) for name in keys)
    if is_affected and IS_POLARS_1:
        return frame.map_batches(lambda rows: rows, streamable=True)
    return frame


class Grouping(KeyedOperator):
    """An operator whose output for a key depends on that key's rows alone."""

    # Of the keys together, once the sources have been sampled.
    key_statistics: ColumnStatistics | None = None

    @property
    def has_small_partials(self) -> bool:
        """Whether each rank can reduce its own rows to a few, wherever their keys belong."""
        return False

    @property
    def has_few_groups(self) -> bool:
        return self.key_statistics is not None and self.key_statistics.values <= _FEW_GROUPS

    def reducing(self, apply: Callable[[pl.LazyFrame, bool], pl.LazyFrame]) -> KeyedStep:
        """A step that keeps one row for each key, with what Polars holds for it."""
        return KeyedStep(apply, copies=0 if self.has_few_groups else 2, reduces=True)

    def estimate_groups(self, rows: float) -> float:
        keys = self.key_statistics
        return rows * _GROUPS_PER_ROW if keys is None else min(rows, keys.values)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if self.keys and predicate.columns <= set(self.keys) else []


@dataclass(eq=False, repr=False)
class WholeGroups(KeyedOperator):
    """A step that needs each group whole, and puts groups in the order of their first rows."""

    repeats_positions = True
    _is_light = False

    source: InitVar[Operator]
    keys: Sequence[str]
    schema: Schema
    label: str
    # `step(rows, True)` hands on each group's `POSITION`, which is constant in the group.
    step: Callable[[pl.LazyFrame, bool], pl.LazyFrame]
    maintain_order: bool

    def __post_init__(self, source: Operator) -> None:
        super().__init__([source], self.schema)
        self.bounded = False

    def describe(self) -> str:
        return f"{self.label} by {listed(self.keys)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(frames[0], False)

    def strategies(self) -> Strategies:
        return self._shuffling("whole groups")

    def _is_in_place(self, partition: Partition) -> bool:
        # Partitioned rows are shuffled all the same: that is how an empty rank is known as one.
        return partition.on_root

    def on_groups(self, rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
        """The output for some whole groups, perhaps with the `POSITION` of each one's first row."""
        if with_position:
            rows = rows.with_columns(pl.col(POSITION).min().over(*map(column, self.keys)))
        return self.step(rows, with_position)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        # The step may return anything under the names of its keys.
        return self.run_step(context, inputs[0], KeyedStep(self.on_groups)).without_keys()

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self.maintain_order
