"""Splits expressions into row-wise work, and operators for the parts that need other rows."""

import itertools
from collections.abc import Sequence

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Zip
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.scalars import WithScalars
from polars_spmd.streaming.translate import probes, reductions, relations, windows
from polars_spmd.streaming.translate.shapes import Shape, shape_of, split


class Evaluator:
    """Builds the operators that compute expressions. One for each query, so no names collide."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return helper_name(next(self._numbers))

    def evaluate(
        self, source: Operator, expressions: Sequence[Expression], *, keep_rows: bool
    ) -> tuple[Operator, list[Expression]]:
        """A table, and row-wise expressions on it that give the same values.

        With `keep_rows` the table has the rows and columns of `source`, as `with_columns` needs.
        Without, its height is that of `source.select(expressions)`.
        """
        names: dict[Expression, str] = {}

        def stand_in(part: Expression) -> Expression:
            name = names.get(part) or names.setdefault(part, self.new_name())
            return Expression.column(name).alias(probes.output_name(source, part))

        row_wise = [split(source, each, stand_in, once=True) for each in expressions]
        parts: dict[Shape, dict[str, Expression]] = {shape: {} for shape in Shape}
        for part, name in names.items():
            parts[shape_of(source, part)][name] = part

        reads_rows = any(name in source.schema for each in row_wise for name in each.columns)
        tables = []
        if keep_rows or reads_rows or parts[Shape.ROWS]:
            tables.append(windows.add_columns(self, source, parts[Shape.ROWS]))
        tables += relations.tables(self, source, parts[Shape.OWN_LENGTH])
        if not tables:
            return reductions.one_row(self, source, parts[Shape.SCALAR]), row_wise
        table = tables[0]
        if len(tables) > 1:
            table = Zip(tables, "first" if keep_rows else "repeat single rows")
        if not parts[Shape.SCALAR]:
            return table, row_wise
        scalars = reductions.one_row(self, source, parts[Shape.SCALAR])
        return self._with_scalars(table, scalars, row_wise)

    def _with_scalars(
        self, table: Operator, scalars: Operator, expressions: Sequence[Expression]
    ) -> tuple[Operator, list[Expression]]:
        readers = [
            each for each in expressions if not scalars.schema.keys().isdisjoint(each.columns)
        ]
        outputs = {self.new_name(): each for each in dict.fromkeys(readers)}
        both = Zip([table, scalars], "first")  # Only to resolve types on.
        columns = {
            each: Expression.column(name).alias(probes.output_name(both, each))
            for name, each in outputs.items()
        }
        result = WithScalars(table, scalars, outputs, probes.schema(both, outputs))
        return result, [columns.get(each, each) for each in expressions]

    def columns(
        self, source: Operator, expressions: Sequence[Expression], *, keep_rows: bool = True
    ) -> tuple[Operator, list[str]]:
        """As `evaluate`, but each expression becomes a column of the table."""
        table, row_wise = self.evaluate(source, expressions, keep_rows=keep_rows)
        computed = {self.new_name(): e for e in dict.fromkeys(row_wise) if e.column_name is None}
        if computed:
            table = Project(table, table.schema | probes.schema(table, computed), computed)
        names = {expression: name for name, expression in computed.items()}
        return table, [names[e] if e.column_name is None else e.column_name for e in row_wise]
