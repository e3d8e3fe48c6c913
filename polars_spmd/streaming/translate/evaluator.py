"""Splits expressions into row-wise work, and operators for the parts that need other rows."""

import itertools
from collections.abc import Sequence, Set

from polars_spmd.streaming.dsl.expression import Expression, is_pattern
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Zip
from polars_spmd.streaming.operators.scalars import WithScalars
from polars_spmd.streaming.translate import probes, reductions, relations, windows
from polars_spmd.streaming.translate.shapes import (
    Shape,
    require_constant_arguments,
    shape_of,
    split,
)


class Evaluator:
    """Builds the operators that compute expressions. One for each query, so no names collide."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return helper_name(next(self._numbers))

    def split(
        self, source: Operator, expressions: Sequence[Expression], *, once: bool = False
    ) -> tuple[dict[str, Expression], list[Expression]]:
        """The parts that are not row-wise by new names, and the expressions with those columns."""
        names: dict[Expression, str] = {}

        def stand_in(part: Expression) -> Expression:
            name = names.get(part) or names.setdefault(part, self.new_name())
            return probes.stand_in(source, part, name)

        row_wise = [split(source, each, stand_in, once=once) for each in expressions]
        return {name: part for part, name in names.items()}, row_wise

    def evaluate(
        self, source: Operator, expressions: Sequence[Expression], *, keep_rows: bool = True
    ) -> tuple[Operator, list[Expression]]:
        """A table, and row-wise expressions on it that give the same values.

        With `keep_rows` the table has the rows and columns of `source`, as `with_columns` needs.
        Without, its height is that of `source.select(expressions)`.
        """
        named, row_wise = self.split(source, expressions, once=True)
        parts: dict[Shape, dict[str, Expression]] = {shape: {} for shape in Shape}
        for name, part in named.items():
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
        table, row_wise = self._with_udfs_apart(table, row_wise, scalars.schema.keys())
        readers = (each for each in row_wise if each.columns & scalars.schema.keys())
        outputs = {self.new_name(): each for each in dict.fromkeys(readers)}
        both = Zip([table, scalars], "first")  # Only to resolve types on.
        columns = {each: probes.stand_in(both, each, name) for name, each in outputs.items()}
        result = WithScalars(table, scalars, outputs, probes.schema(both, outputs))
        return result, [columns.get(each, each) for each in row_wise]

    def _with_udfs_apart(
        self, table: Operator, expressions: Sequence[Expression], scalars: Set[str]
    ) -> tuple[Operator, list[Expression]]:
        """A UDF beside a scalar becomes a step of its own, which can be balanced and saved."""
        udfs: dict[str, Expression] = {}

        def apart(part: Expression) -> Expression:
            if not referenced(part.encoded) or part.kind == "Ternary" or part.evaluations:
                return part
            if part.kind == "AnonymousFunction" and part.columns and not part.columns & scalars:
                udfs[name := self.new_name()] = part
                return probes.stand_in(table, part, name)
            return part.with_children([*map(apart, part.children)])

        rest = [apart(each) if each.columns & scalars else each for each in expressions]
        return windows.with_columns(table, udfs) if udfs else table, rest

    def columns(
        self, source: Operator, expressions: Sequence[Expression], *, keep_rows: bool = True
    ) -> tuple[Operator, list[str]]:
        """As `evaluate`, but each expression becomes a column of the table.

        None has a name such as `^a$`, which the methods of a Series would take for a pattern.
        """
        if expressions and all(e.kind == "Column" and _is_usable(e) for e in expressions):
            return source, [each.fields for each in expressions]
        table, row_wise = self.evaluate(source, expressions, keep_rows=keep_rows)
        computed = {self.new_name(): e for e in dict.fromkeys(row_wise) if not _is_usable(e)}
        if computed:
            table = windows.with_columns(table, computed)
        names = {expression: name for name, expression in computed.items()}
        return table, [names.get(each) or str(each.column_name) for each in row_wise]

    def on_columns(
        self, source: Operator, parts: dict[str, Expression], *, paired: bool = False
    ) -> tuple[Operator, dict[str, Expression]]:
        """Make each part's first operand a column, and require constants for the others.

        If they are `paired`, all operands become columns.
        """
        for part in parts.values():
            if not paired:
                require_constant_arguments(source, part)
        by_part = [part.operands[: None if paired else 1] for part in parts.values()]
        table, names = self.columns(source, [*itertools.chain(*by_part)])
        columns = iter(names)
        return table, {
            name: part.on_columns(*itertools.islice(columns, len(operands)))
            for (name, part), operands in zip(parts.items(), by_part, strict=True)
        }


def _is_usable(expression: Expression) -> bool:
    return expression.column_name is not None and not is_pattern(expression.column_name)
