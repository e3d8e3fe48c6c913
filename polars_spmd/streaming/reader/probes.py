"""Asks Polars about expressions, so that no list of its functions has to be kept up to date."""

import functools
from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_spmd.streaming.dsl import struct_equality
from polars_spmd.streaming.dsl.expression import Expression, variant
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.helper_columns import helper_name
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.schemas import Schema, empty_frame, has_categories, has_type

# Row-wise if their operands are, and never row-wise.
_PLAIN = frozenset({"Alias", "BinaryExpr", "Cast", "Column", "RenameAlias", "Ternary"})
_WHOLE_COLUMN = frozenset(
    {"Agg", "Explode", "Filter", "Gather", "Len", "Over", "Rolling", "Slice", "Sort", "SortBy"}
)
_PROBE = helper_name("probe")
_NARROW_TABLE = 64


def dtypes(source: Operator, expressions: Sequence[Expression]) -> list[pl.DataType]:
    names = [each.column_name for each in expressions]
    if all(name in source.schema for name in names):
        return [source.schema[name] for name in names if name is not None]
    numbered = [each.polars.alias(str(number)) for number, each in enumerate(expressions)]
    return _table(source, expressions).select(numbered).collect_schema().dtypes()


def dtype(source: Operator, expression: Expression) -> pl.DataType:
    return dtypes(source, [expression])[0]


def schema(source: Operator, outputs: dict[str, Expression]) -> Schema:
    return dict(zip(outputs, dtypes(source, list(outputs.values())), strict=True))


def output_name(source: Operator, expression: Expression) -> str:
    if expression.kind == "Alias":
        return str(expression.fields[1])
    if expression.kind == "Column":
        return str(expression.fields)
    return _table(source, [expression]).select(expression.polars).collect_schema().names()[0]


def _table(source: Operator, expressions: Sequence[Expression]) -> pl.LazyFrame:
    """An empty table to resolve expressions on. Resolving takes time for each of its columns."""
    if len(source.schema) <= _NARROW_TABLE:
        return source.empty
    names = {name for each in expressions for name in each.columns}
    return empty_frame({name: source.schema[name] for name in names}).lazy()


def constant(expression: Expression) -> Any:
    """The Python value of an argument such as the `n` of `shift(n)`."""
    if expression.is_constant:
        values = pl.LazyFrame().select(expression.polars).collect(engine="in-memory")
        if values.shape == (1, 1):
            return values.item()
    raise Unsupported(f"the argument {expression} is not a single constant")


def integer(expression: Expression) -> int:
    value = constant(expression)
    if type(value) is not int:
        raise Unsupported(f"the argument {expression} is not an integer")
    return value


def is_row_wise(source: Operator, expression: Expression) -> bool:
    """Whether each row's value comes from that row alone. A single literal counts."""
    needs_probe = False
    pending = [expression]
    while pending:
        node = pending.pop()
        if node.kind in _WHOLE_COLUMN:
            return False
        needs_probe |= node.kind not in _PLAIN and not is_single_literal(node)
        pending.extend(node.operands)
    return not needs_probe or _filter_passes(_table(source, [expression]), expression)


def row_wise_operands(source: Operator, expression: Expression) -> list[bool] | None:
    """If the outermost function is row-wise: which operands it takes a value from in each row.

    The others are constant arguments, such as the Series in `is_in(series)`.
    """
    operands = expression.operands
    if expression.kind in _WHOLE_COLUMN or not operands:
        return None
    if expression.kind in _PLAIN:
        return [True] * len(operands)
    varying = [not each.is_constant for each in operands]
    long = [not (each.is_constant and is_row_wise(source, each)) for each in operands]
    for by_row in dict.fromkeys((tuple(varying), tuple(long))):
        if any(by_row) and _is_row_wise_in(source, expression, by_row):
            return list(by_row)
    return None


def _is_row_wise_in(source: Operator, expression: Expression, by_row: Sequence[bool]) -> bool:
    operands = list(expression.operands)
    columns = {name: source.schema[name] for name in expression.columns}
    for position, operand in enumerate(operands):
        if by_row[position]:
            name = f"{_PROBE}_{position}"
            columns[name] = dtype(source, operand)
            operands[position] = Expression.column(name).alias(output_name(source, operand))
    try:
        return _filter_passes(empty_frame(columns).lazy(), expression.with_children(operands))
    except pl.exceptions.PolarsError:  # The function wants a single value there.
        return False


def is_single_literal(node: Expression) -> bool:
    return node.kind == "Literal" and variant(node.fields)[0] in ("Dyn", "Scalar")


@functools.cache
def _only_predicate_pushdown() -> pl.QueryOptFlags:
    return pl.QueryOptFlags.none(predicate_pushdown=True)


def _filter_passes(table: pl.LazyFrame, expression: Expression) -> bool:
    """Polars moves a filter below exactly those expressions that are row-wise."""
    plan = (
        table.with_row_index(_PROBE)
        .with_columns(expression.polars.alias(f"{_PROBE}_output"))
        .filter(pl.col(_PROBE) > 0)
        .explain(optimizations=_only_predicate_pushdown(), engine="in-memory")
    )
    return plan.lstrip().startswith("WITH_COLUMNS")


def with_struct_equality_guarded(source: Operator, expression: Expression) -> Expression:
    read = (source.schema.get(name, pl.Null()) for name in expression.columns)
    if b"Struct" not in expression.encoded and not has_type(pl.Struct, read):
        return expression
    return struct_equality.guarded(expression, functools.partial(dtypes, source))


def refuse_category_codes(source: Operator, expressions: Sequence[Expression]) -> None:
    suspects = [
        each
        for each in expressions
        if b"Categorical" in each.encoded
        or any(has_categories(source.schema.get(name, pl.Null())) for name in each.columns)
    ]
    while suspects:
        node = suspects.pop()
        suspects.extend(node.operands)
        if node.operation not in ("Cast", "Hash", "ToPhysical", "Categorical.Physical"):
            continue
        before, after = dtypes(source, [node.operands[0], node])
        if has_categories(before) and (node.kind != "Cast" or after.is_numeric()):
            raise Unsupported("a Categorical's codes differ from process to process")
