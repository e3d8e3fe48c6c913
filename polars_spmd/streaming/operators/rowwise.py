"""Operators that look at one row at a time, and so need no exchange."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import InitVar, dataclass
from typing import Any

import polars as pl

from polars_spmd.common.schemas import Schema, only, row_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.batch_steps import closed_to_filters
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.operations import ROW_WISE, UNREPEATABLE
from polars_spmd.streaming.dsl.references import is_by_row, referenced
from polars_spmd.streaming.exchange.balancing import Balancing
from polars_spmd.streaming.exchange.runs import Runs
from polars_spmd.streaming.operators.base import Operator, columns_of, named
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition, Transform

# Those left out run the user's code, draw random numbers, or may order a list as they like.
_DETERMINISTIC = (ROW_WISE - UNREPEATABLE).difference(
    ["Eval", "StructEval", "ListExpr.Sample", "ListExpr.SetOperation"]
)
# For each rank. A function of larger batches may well cost less than holding them.
_MOST_BALANCED_ROWS = 1 << 20


def _are_deterministic(expressions: Iterable[Expression]) -> bool:
    return all(part.operation in _DETERMINISTIC for each in expressions for part in each.walk())


class RowWise(Operator):
    """An operator whose output for a row depends on that row alone."""

    # From the optimiser: ranks may balance the work of its UDFs, and leave the rows elsewhere.
    is_balanced = may_spread = False

    @property
    def expressions(self) -> Iterable[Expression]:
        return ()

    @property
    def udfs(self) -> Sequence[Any]:
        """The Python functions that it calls, as Polars has wrapped them."""
        return [udf for each in self.expressions for udf in referenced(each.encoded).values()]

    def copies(self) -> dict[str, str]:
        """The output columns that are unchanged input columns, with the names they had."""
        raise NotImplementedError

    def declare(self, exchanges: Exchanges) -> None:
        if self.is_balanced:
            self.balancing = Balancing(exchanges, may_spread=self.may_spread)

    def stays_on_root(self, context: ExecutionContext, estimated_rows: float) -> bool:
        return not (self.is_balanced and context.size > 1)

    @property
    def is_by_row(self) -> bool:
        return any(map(is_by_row, self.udfs))

    def can_hold(self, context: ExecutionContext, partition: Partition) -> bool:
        """Whether its input and output may be held. A larger table streams, in even parts."""
        rows = partition.estimated_rows / context.size
        fits = rows * row_bytes(self.inputs[0].schema) <= context.settings.gather_bytes
        return self.is_balanced and fits and (self.is_by_row or rows <= _MOST_BALANCED_ROWS)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        if context.size == 1 or not self.can_hold(context, inputs[0]):
            return self.as_output(inputs[0].through(self.apply))
        runs = Runs(context, self.apply, by_row=self.is_by_row)
        return self.as_output(self.balancing.run(context, inputs[0], runs))

    def as_output(self, computed: Partition) -> Partition:
        """With the estimates and keys that hold after the step."""
        result = computed.filtered_to(self.selectivity)
        if result.rereadable_from and not self.is_deterministic:
            result = result.replace(rereadable_from=None)
        return result.with_keys_renamed(self.copies()) if result.partitioning.keys else result

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        copies = self.copies()
        if not predicate.columns <= copies.keys():
            return []
        return [(0, predicate.with_columns_renamed(copies))]

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0]

    def observes_order(self) -> list[bool]:
        return [self.ordered]


class Filter(RowWise):
    """Keeps the rows for which all `conditions` hold."""

    # A guess, unless statistics give a better one.
    selectivity = 0.4

    def __init__(self, source: Operator, conditions: Sequence[Expression]) -> None:
        super().__init__([source], source.schema)
        self.conditions = list(conditions)

    def describe(self) -> str:
        return f"filter {listed(self.conditions)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        frame = frames[0].filter(*(condition.polars for condition in self.conditions))
        return closed_to_filters(frame) if self.is_barrier else frame

    @property
    def is_deterministic(self) -> bool:
        return _are_deterministic(self.conditions)

    @property
    def expressions(self) -> Iterable[Expression]:
        return self.conditions

    def copies(self) -> dict[str, str]:
        return {name: name for name in self.schema}

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)]

    def estimate_rows(self, *input_rows: float) -> float:
        return input_rows[0] * self.selectivity

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed | columns_of(self.conditions))]

    def cheapest_column(self) -> str:
        return min(columns_of(self.conditions), default=None) or super().cheapest_column()


class Project(RowWise):
    """`select` and `with_columns`: one row out for each row in."""

    def __init__(
        self,
        source: Operator,
        schema: Schema,
        computed: dict[str, Expression] | None = None,
        renamed: dict[str, str] | None = None,
    ) -> None:
        """A column of `schema` that is neither computed nor renamed passes through."""
        super().__init__([source], schema)
        self.computed: dict[str, Expression] = {}
        self.renamed = dict(renamed or {})
        for name, expression in (computed or {}).items():
            if expression.column_name is None:
                self.computed[name] = expression
            elif expression.column_name != name:
                self.renamed[name] = expression.column_name

    @staticmethod
    def keeping(source: Operator, names: Iterable[str]) -> Operator:
        schema = only(source.schema, names)
        return source if len(schema) == len(source.schema) else Project(source, schema)

    @staticmethod
    def renaming(source: Operator, renamed: dict[str, str]) -> Operator:
        """Only these columns. Each new name maps to the old one."""
        schema = {new: source.schema[old] for new, old in renamed.items()}
        return Project(source, schema, {}, renamed)

    def describe(self, label: Callable[[str], str] = str) -> str:
        """Computed columns come first, so that a long list is not cut off before them."""

        def show(name: str) -> str:
            if name in self.computed:
                return f"{name} = {self.computed[name].without_alias()}"
            old = self.renamed.get(name, name)
            return name if label(old) == label(name) else f"{name} = {old}"

        return f"select {listed(self.computed | self.schema, show=show)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        (frame,) = frames
        if not self.computed:
            return frame.select(
                column(new) if new == old else column(old).alias(new)
                for new, old in self.copies().items()
            )
        # Unlike `select`, this keeps the height when every expression is a literal.
        renames = [column(old).alias(new) for new, old in self.renamed.items()]
        frame = frame.with_columns(*named(self.computed), *renames)
        names = list(self.inputs[0].schema | self.computed | self.renamed)
        return frame if names == list(self.schema) else frame.select(map(column, self.schema))

    def copies(self) -> dict[str, str]:
        kept = (name for name in self.schema if name not in self.computed)
        return {name: self.renamed.get(name, name) for name in kept}

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        if not self.computed.keys().isdisjoint(predicate.columns):
            return []
        return [(0, predicate.with_columns_renamed(self.renamed))]

    @property
    def is_deterministic(self) -> bool:
        return _are_deterministic(self.computed.values())

    @property
    def expressions(self) -> Iterable[Expression]:
        return self.computed.values()

    @property
    def udf_columns(self) -> dict[str, Expression]:
        return {name: each for name, each in self.computed.items() if referenced(each.encoded)}

    @property
    def changes_nothing(self) -> bool:
        return not (self.computed or self.renamed) and [*self.schema] == [*self.inputs[0].schema]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        if len(needed) < len(self.schema):
            self.schema = only(self.schema, needed)
            self.computed = {name: e for name, e in self.computed.items() if name in needed}
            self.renamed = {name: old for name, old in self.renamed.items() if name in needed}
        passed = self.schema.keys() - self.computed.keys() - self.renamed.keys()
        read = passed.union(columns_of(self.computed.values()), self.renamed.values())
        return [self.inputs[0].at_least_one(read)]

    def cheapest_column(self) -> str:
        below = self.inputs[0]
        copies = {old: new for new, old in self.copies().items()}
        if copies and not isinstance(below, Project):
            return copies.get(below.cheapest_column()) or next(iter(copies.values()))
        return next(iter(copies.values()), None) or super().cheapest_column()


@dataclass(eq=False, repr=False)
class EachRow(RowWise):
    """A step such as `explode` or `unnest`, which makes each row's output from that row alone."""

    source: InitVar[Operator]
    schema: Schema
    label: str
    step: Transform
    # If given, the step hands on every other column and works without them.
    reads: Collection[str] | None = None
    functions: Sequence[Any] = ()

    def __post_init__(self, source: Operator) -> None:
        super().__init__([source], self.schema)
        self.bounded = False
        dtypes = source.schema.values()
        self.multiplies_rows = any(isinstance(each, pl.List | pl.Array) for each in dtypes)
        self._untouched = set() if self.reads is None else source.schema.keys() - self.reads

    @property
    def udfs(self) -> Sequence[Any]:
        return self.functions

    def describe(self) -> str:
        return self.label

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(frames[0])

    def copies(self) -> dict[str, str]:
        return {name: name for name in self.schema if name in self._untouched}

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        """The elements of one list have an order, even if the rows have none."""
        return inputs_do[0] or self.multiplies_rows

    def narrow(self, needed: set[str]) -> list[set[str]]:
        dropped = self._untouched - needed
        self.schema = only(self.schema, self.schema.keys() - dropped)
        return [self.inputs[0].schema.keys() - dropped]
