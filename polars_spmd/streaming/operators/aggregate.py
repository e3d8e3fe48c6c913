"""The operator behind `group_by().agg()` and reductions of a whole table."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import Schema, only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.nesting import unnested
from polars_spmd.streaming.exchange.distribution import OnRootRank, Strategies
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.exchange.stealing import Stealing
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.aggregations import (
    Aggregation,
    Halves,
    as_one_row,
    combined,
    final_values,
    partial_values,
)
from polars_spmd.streaming.operators.base import Operator, assigned, columns_of, named
from polars_spmd.streaming.operators.grouped import Grouping, groupable
from polars_spmd.streaming.operators.keyed_steps import KeyedStep
from polars_spmd.streaming.operators.partial_aggregation import PartialAggregation, can_steal
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.spread_groups import SpreadGroups
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, TypedKeys
from polars_spmd.streaming.runtime.row_counts import naming_the_64_bit_runtime


@dataclass(eq=False, repr=False)
class Aggregate(Grouping):
    """`group_by().agg()`, or with no keys a reduction of the whole table to one row."""

    reads_all_before_output = True

    source: InitVar[Operator]
    keys: Sequence[str]
    aggregations: dict[str, Aggregation]
    schema: Schema
    maintain_order: bool = False
    # Whether the halves are spelled so that cuDF translates them.
    suits_gpu = False

    def __post_init__(self, source: Operator) -> None:
        super().__init__([source], self.schema)
        self.bounded = source.bounded or not self.keys

    @property
    def _outputs(self) -> dict[str, Expression]:
        return {name: each.expression for name, each in self.aggregations.items()}

    def describe(self) -> str:
        values = assigned(self._outputs)
        return f"group by {listed(self.keys)}: {values}" if self.keys else f"aggregate {values}"

    def _aggregate(self, frame: pl.LazyFrame, values: Sequence[pl.Expr]) -> pl.LazyFrame:
        if not self.keys:
            return frame.select(values)
        if self.suits_gpu and self._halves() is not None:
            frame, values = unnested(frame, self.keys, values)

        def grouped(rows: pl.LazyFrame) -> pl.LazyFrame:
            in_order = self.maintain_order and self.ordered
            return rows.group_by(map(column, self.keys), maintain_order=in_order).agg(values)

        if IS_POLARS_1 and self._filters_whole_groups():
            # Now and then its streaming engine loses a group's value, and shifts the others.
            return frame.map_batches(
                lambda rows: grouped(rows.lazy()).collect(engine="in-memory"),
                schema=grouped(frame).collect_schema(),
                predicate_pushdown=False,
                projection_pushdown=False,
                slice_pushdown=False,
            )
        return grouped(groupable(frame, self.keys, self.schema))

    def _filters_whole_groups(self) -> bool:
        parts = (part for each in self._outputs.values() for part in each.walk())
        return self._halves() is None and any(part.kind == "Filter" for part in parts)

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self._aggregate(frames[0], named(self._outputs))

    def _halves(self) -> dict[str, Halves] | None:
        halves = {name: each.halves for name, each in self.aggregations.items() if each.halves}
        return halves if len(halves) == len(self.aggregations) else None

    def _halves_by_values(self) -> tuple[TypedKeys, dict[str, Halves]] | None:
        """If only the distinct counts of one column do not decompose: the keys by which they do."""
        counted, halves = set(), {}
        for name, each in self.aggregations.items():
            if each.by_values:
                counted.add(each.by_values[0])
                halves[name] = each.by_values[1]
            elif each.halves:
                halves[name] = each.halves
        if len(counted) != 1 or len(halves) < len(self.aggregations) or self.observes_order()[0]:
            return None
        schema = self.inputs[0].schema
        return [(name, schema[name]) for name in dict.fromkeys([*self.keys, *counted])], halves

    def forms(self) -> list[pl.LazyFrame]:
        if (halves := self._halves()) is None:
            return super().forms()
        partial = self._aggregate(self.inputs[0].empty, partial_values(halves.values()))
        return [*super().forms(), self._aggregate(partial, final_values(halves))]

    @property
    def has_small_partials(self) -> bool:
        return self.has_few_groups and self._halves() is not None

    def strategies(self) -> Strategies:
        if not self.keys:
            return {"gathered": [OnRootRank("one row of partial results from each rank")]}
        return self._shuffling("whole groups" if self._halves() is None else "partial results")

    def declare(self, exchanges: Exchanges) -> None:
        # Those whose first half the input that `execute` gets has been through.
        self._begun: dict[str, Halves] | None = None
        self._spreading: SpreadGroups | None = None
        in_order = self.observes_order()[0]
        if not self.keys:
            self._stealing = None if self._counts_source or in_order else Stealing(exchanges)
        elif self._halves() is not None:
            self._partial = PartialAggregation(exchanges, in_order=in_order)
        elif by_values := self._halves_by_values():
            self._spreading = SpreadGroups(exchanges, *by_values)

    @property
    def _counts_source(self) -> bool:
        """Polars counts the rows of a bare scan without decoding any."""
        return isinstance(self.inputs[0], Source) and not columns_of(self._outputs.values())

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        halves = self._halves()
        if not self.keys:
            assert halves is not None
            inputs[0] = self._reduced(context, inputs[0], halves)
            return "gathered"
        if halves is not None:
            step = self._step(partial_values(halves.values()), decomposes=True)
            inputs[0], is_partial = self._partial.run(context, self, inputs[0], step)
            self._begun = halves if is_partial else None
        elif self._spreading and self._spreading.pays(context, self, inputs[0]):
            self._begun = self._spreading.halves
            step = self._step(partial_values(self._begun.values()), decomposes=False)
            inputs[0] = self._spreading.run(context, inputs[0], step)
        return super().choose(context, inputs)

    def _reduced(
        self, context: ExecutionContext, partition: Partition, halves: dict[str, Halves]
    ) -> Partition:
        """A few rows of partial results, unless rank 0 has the whole table and room for it."""

        def checked(rows: pl.LazyFrame) -> pl.LazyFrame:
            return rows if self._counts_source else context.stoppable(partition.then(rows))

        if partition.on_root and (not context.is_root or context.has_room(partition)):
            return partition.then(checked(partition.frame))
        self._begun, partials = halves, partial_values(halves.values())
        if self._stealing and can_steal(context, partition):
            return self._stealing.run(
                context, partition, lambda f: f.select(partials), context.size
            )
        reduced = context.in_parts(partition, lambda part: checked(part).select(partials))
        if partition.on_root:
            return context.hold(reduced.as_table(context.size, SINGLE))
        return reduced.as_table(context.size)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        halves = self._begun
        if not self.keys and not context.is_root:
            return Partition(self.empty, 1, SINGLE)
        if halves is None:
            values = named(self._outputs)
        elif self.keys or context.on_gpu or len(halves) < context.settings.stacked_reductions:
            values = final_values(halves)
        else:
            rows = context.materialize(inputs[0]).rows
            with naming_the_64_bit_runtime():
                row = combined(rows, halves, context.settings.stacked_reductions)
            return Partition.of(MemoryTable(row), 1, SINGLE)
        if not self.keys:
            return Partition(as_one_row(inputs[0].frame, values), 1, SINGLE)
        step = self._step(values, decomposes=(halves or self._halves()) is not None)
        result = self.run_step(context, inputs[0], step)
        return result.with_keys_renamed({name: name for name in self.keys})

    def on_groups(self, rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
        """The output for some whole groups, perhaps with the `POSITION` of each one's first row."""
        return self._step(named(self._outputs), decomposes=False).apply(rows, with_position)

    def _step(self, values: Sequence[pl.Expr], *, decomposes: bool) -> KeyedStep:
        def apply(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
            return self._aggregate(rows, [*values, *[pl.col(POSITION).min()] * with_position])

        return self.reducing(apply) if decomposes else KeyedStep(apply)

    def estimate_rows(self, *input_rows: float) -> float:
        return self.estimate_groups(input_rows[0]) if self.keys else 1

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.aggregations = {name: a for name, a in self.aggregations.items() if name in needed}
        self.schema = only(self.schema, [*self.keys, *self.aggregations])
        return [self.inputs[0].at_least_one(columns_of(self._outputs.values()) | set(self.keys))]

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self.maintain_order and inputs_do[0]

    def observes_order(self) -> list[bool]:
        within_groups = any(each.observes_order for each in self.aggregations.values())
        return [within_groups or (self.maintain_order and self.ordered)]
