"""Operators that work on the rows of one key at a time: aggregation, `unique` and `over`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.streaming import movement
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.facts import KeyFacts
from polars_spmd.streaming.movement import POSITION
from polars_spmd.streaming.operators.base import (
    AddsColumns,
    Operator,
    Run,
    columns_of,
    listed,
    named,
)
from polars_spmd.streaming.operators.keyed_steps import ByKey, KeyedStep, in_row_order
from polars_spmd.streaming.operators.memory import Source
from polars_spmd.streaming.operators.shrinking import Shrinking, can_steal, has_few_groups, reducing
from polars_spmd.streaming.round_trip import RoundTrip
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.schemas import Schema, has_categories, only
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.stealing import Stealing

_GROUPS_PER_ROW = 0.3


def _groupable(frame: pl.LazyFrame, keys: Sequence[str], schema: Schema) -> pl.LazyFrame:
    """Hide from Polars 1.44 that lists of categories are sorted, as a single row always is.

    Its streaming group-by for sorted keys panics on them.
    """
    is_affected = any(schema[name].is_nested() and has_categories(schema[name]) for name in keys)
    if is_affected and pl.__version__.startswith("1."):
        return frame.map_batches(lambda rows: rows, streamable=True)
    return frame


class Grouping(Operator):
    """An operator whose output for a key depends on that key's rows alone."""

    keys: Sequence[str]
    # From the survey.
    key_facts: KeyFacts | None = None

    @property
    def has_small_partials(self) -> bool:
        """Whether each rank can reduce its own rows to a few, wherever their keys belong."""
        return False

    def estimate_groups(self, rows: float) -> float:
        return (
            rows * _GROUPS_PER_ROW if self.key_facts is None else min(rows, self.key_facts.values)
        )


@dataclass(frozen=True)
class Aggregation:
    """An expression in a group, and if it decomposes, its two halves."""

    expression: Expression
    observes_order: bool
    # Computed on each rank, by column name; then `combine` makes the value from those columns.
    partials: dict[str, pl.Expr] | None = None
    combine: pl.Expr | None = None


class Aggregate(Grouping):
    """`group_by().agg()`, or with no keys a reduction of the whole table to one row."""

    def __init__(
        self,
        source: Operator,
        keys: Sequence[str],
        aggregations: dict[str, Aggregation],
        schema: Schema,
        *,
        maintain_order: bool = False,
    ) -> None:
        super().__init__([source], schema)
        self.keys = list(keys)
        self.aggregations = aggregations
        self.maintain_order = maintain_order
        self.bounded = source.bounded or not keys

    def describe(self) -> str:
        values = listed(each.expression for each in self.aggregations.values())
        return f"group by {listed(self.keys)}: {values}" if self.keys else f"aggregate {values}"

    def _aggregate(self, frame: pl.LazyFrame, values: Sequence[pl.Expr]) -> pl.LazyFrame:
        if not self.keys:
            return frame.select(values)

        def grouped(rows: pl.LazyFrame) -> pl.LazyFrame:
            in_order = self.maintain_order and self.ordered
            return rows.group_by(map(column, self.keys), maintain_order=in_order).agg(values)

        if pl.__version__.startswith("1.") and self._filters_whole_groups():
            # Now and then its streaming engine loses a group's value, and shifts the others.
            return frame.map_batches(
                lambda rows: grouped(rows.lazy()).collect(engine="in-memory"),
                schema=grouped(frame).collect_schema(),
                predicate_pushdown=False,
                projection_pushdown=False,
                slice_pushdown=False,
            )
        return grouped(_groupable(frame, self.keys, self.schema))

    def _filters_whole_groups(self) -> bool:
        parts = (part for each in self.aggregations.values() for part in each.expression.walk())
        return self._halves() is None and any(part.kind == "Filter" for part in parts)

    def _values(self) -> list[pl.Expr]:
        return named({name: each.expression for name, each in self.aggregations.items()})

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self._aggregate(frames[0], self._values())

    def _halves(self) -> tuple[list[pl.Expr], list[pl.Expr]] | None:
        partials: dict[str, pl.Expr] = {}
        combined = []
        for name, aggregation in self.aggregations.items():
            if aggregation.partials is None or aggregation.combine is None:
                return None
            partials |= aggregation.partials
            combined.append(aggregation.combine.alias(name))
        return [partial.alias(name) for name, partial in partials.items()], combined

    @property
    def has_small_partials(self) -> bool:
        return has_few_groups(self.key_facts) and self._halves() is not None

    def lower(self, exchanges: Exchanges) -> Run:
        return self._lower_grouped(exchanges) if self.keys else self._lower_global(exchanges)

    def _lower_global(self, exchanges: Exchanges) -> Run:
        halves = self._halves()
        assert halves is not None
        partials, combined = halves
        # Polars counts the rows of a bare scan without decoding any.
        reads = columns_of(each.expression for each in self.aggregations.values())
        counts_source = isinstance(self.inputs[0], Source) and not reads
        stealing = None if counts_source or self.observes_order()[0] else Stealing(exchanges)
        gather = exchanges.add(Kind.GATHER, "one row of partial results from each rank")

        def run(runtime: Runtime, share: Share) -> Share:
            rows = share.frame if counts_source else runtime.stoppable(share)
            if share.on_root:
                return Share(self.apply(rows) if runtime.is_root else self.empty, 1, on_root=True)
            if stealing and can_steal(runtime, share):
                partial = stealing.run(runtime, share, lambda f: f.select(partials), runtime.size)
            else:
                partial = Share(rows.select(partials), runtime.size)
            gathered = movement.gather(runtime, gather, partial)
            result = gathered.frame.select(combined) if runtime.is_root else self.empty
            return Share(result, 1, on_root=True)

        return run

    def _step(self, values: Sequence[pl.Expr], *, decomposes: bool) -> KeyedStep:
        def apply(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
            return self._aggregate(rows, [*values, *[pl.col(POSITION).min()] * with_position])

        return reducing(KeyedStep(apply), self.key_facts) if decomposes else KeyedStep(apply)

    def _lower_grouped(self, exchanges: Exchanges) -> Run:
        halves = self._halves()
        shrinking = Shrinking(self, self.keys, exchanges) if halves else None
        what = "partial results" if halves else "whole groups"
        by_key = ByKey(self, self.keys, exchanges, what)

        def run(runtime: Runtime, share: Share) -> Share:
            values = self._values()
            if halves and shrinking and not share.keeps_together(self.keys):
                partial = self._step(halves[0], decomposes=True)
                share, is_partial = shrinking.run(runtime, share, by_key, partial, self.key_facts)
                values = halves[1] if is_partial else values
            result = by_key.run(runtime, share, self._step(values, decomposes=bool(halves)))
            return result.with_keys_renamed({name: name for name in self.keys})

        return run

    def estimate_rows(self, *input_rows: float) -> float:
        return self.estimate_groups(input_rows[0]) if self.keys else 1

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.aggregations = {name: a for name, a in self.aggregations.items() if name in needed}
        self.schema = only(self.schema, [*self.keys, *self.aggregations])
        read = columns_of(each.expression for each in self.aggregations.values())
        return [self.inputs[0].at_least_one(read | set(self.keys))]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if self.keys and predicate.columns <= set(self.keys) else []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self.maintain_order and inputs_do[0]

    def observes_order(self) -> list[bool]:
        within_groups = any(each.observes_order for each in self.aggregations.values())
        return [within_groups or (self.maintain_order and self.ordered)]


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

        def run(runtime: Runtime, share: Share) -> Share:
            # Placed rows are shuffled all the same: that is how an empty rank is known as one.
            place = by_key.run if share.on_root else by_key.shuffled
            # The step may return anything under the names of its keys.
            return place(runtime, share, KeyedStep(step)).unplaced()

        return run

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self._maintain_order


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
        return _groupable(frames[0], self.keys, self.schema).unique(
            [column(name) for name in self.keys],
            keep=self._keep,  # type: ignore[arg-type]
            maintain_order=self._maintain_order and self.ordered,
        )

    def lower(self, exchanges: Exchanges) -> Run:
        # To keep none of a row's duplicates, a rank must see them all.
        shrinking = None if self._keep == "none" else Shrinking(self, self.keys, exchanges)
        by_key = ByKey(self, self.keys, exchanges)

        def run(runtime: Runtime, share: Share) -> Share:
            step = reducing(KeyedStep(lambda rows, _: self.apply(rows)), self.key_facts)
            if shrinking and not share.keeps_together(self.keys):
                share, _ = shrinking.run(runtime, share, by_key, step, self.key_facts)
            return by_key.run(runtime, share, step)

        return run

    def estimate_rows(self, *input_rows: float) -> float:
        return self.estimate_groups(input_rows[0]) if self.key_facts else input_rows[0]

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
        return f"window {listed(self.outputs.values())}"

    def lower(self, exchanges: Exchanges) -> Run:
        by_key = ByKey(self, self.keys, exchanges, only_in_place=self.ordered)
        round_trip = RoundTrip(exchanges, listed(self.keys)) if self.ordered else None
        step = KeyedStep(lambda rows, _: self.apply(rows))
        schema = self.inputs[0].schema
        keys = [(name, schema[name]) for name in self.keys]
        reads = list(only(schema, columns_of(self.outputs.values()) | self.keys_read()))

        def run(runtime: Runtime, share: Share) -> Share:
            if round_trip is None or share.keeps_together(self.keys):
                return by_key.run(runtime, share, step)

            def compute(rows: Share) -> pl.LazyFrame:
                result = in_row_order(runtime, self.apply, [rows], [keys], step.copies)
                return result.select(map(column, self.outputs))

            return round_trip.run(runtime, share, keys, reads, compute, self.empty)

        return run

    def keys_read(self) -> set[str]:
        return set(self.keys)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)] if predicate.columns <= set(self.keys) else []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0] or self._observes_order

    def observes_order(self) -> list[bool]:
        return [self.ordered or self._observes_order]
