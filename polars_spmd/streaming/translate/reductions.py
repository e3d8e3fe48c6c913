"""Translates expressions that reduce the whole table to one value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.operations import ROW_WISE
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.approximate_distinct import ApproximateDistinct
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Zip
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.fallback import OnRoot
from polars_spmd.streaming.operators.positional import RowIndex
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.translate import correlations, probes, quantiles, relations
from polars_spmd.streaming.translate.partials import Decomposer, is_separable, reduced
from polars_spmd.streaming.translate.shapes import (
    Shape,
    function_name,
    has_constant_arguments,
    is_reduction,
    shape_of,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


_QUANTILES = ("Agg.Median", "ApproxQuantile", "Quantile")


def as_one_value(source: Operator, function: Expression, dtype: pl.DataType) -> Expression:
    """What an expression gives for one group of all rows, where it has the type `dtype`."""
    is_list = dtype == pl.List(probes.dtype(source, function))
    return Expression.build(pl.Expr.implode, function) if is_list else function


def one_row(evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]) -> Operator:
    """A table of one row, with each reduction under its name."""
    if not parts:
        name = evaluator.new_name()
        row = pl.LazyFrame({name: [True]})
        return OnRoot([], {name: pl.Boolean()}, "one row", lambda: row, bounded=True)
    tables = []
    in_one_pass = {}
    selections: defaultdict[Expression | None, dict[str, Expression]] = defaultdict(dict)
    estimates: defaultdict[Expression | None, dict[str, Expression]] = defaultdict(dict)
    for name, part in parts.items():
        if not is_reduction(part):
            tables.append(relations.applied(evaluator, source, name, part))
        elif part.operation == "Product" and probes.dtype(source, part).is_float():
            tables.append(_product(evaluator, source, name, part))
        elif part.operation in _QUANTILES and not has_constant_arguments(source, part):
            tables.append(quantiles.by_argument(evaluator, source, name, part))
        elif part.operation in (*_QUANTILES, "ApproxNUnique"):
            values = part.operands[0]
            is_column = values.kind == "Column" or shape_of(source, values) is Shape.ROWS
            batches = selections if part.operation in _QUANTILES else estimates
            batches[None if is_column else values][name] = part
        elif part.operation == "Correlation" and not all(
            each.reads_rows and shape_of(source, each) is not Shape.SCALAR for each in part.operands
        ):
            raise Unsupported(
                f"{function_name(part)} pairs a column with a constant or single value"
            )
        elif part.operation == "Correlation" and "SpearmanRank" in part.options["method"]:
            tables.append(correlations.spearman(evaluator, source, name, part))
        elif special := _SPECIAL.get(part.operation):
            tables.append(special(evaluator, source, name, part))
        elif all(
            (is_separable(source, operand) and len(reduced(part)) == 1)
            or shape_of(source, operand) is Shape.ROWS
            for operand in reduced(part)
        ):
            in_one_pass[name] = part
        else:
            table, names = evaluator.columns(source, reduced(part), keep_rows=False)
            tables.append(_aggregate(table, {name: part.on_columns(*names)}))
    tables += [quantiles.in_one_selection(evaluator, source, each) for each in selections.values()]
    tables += [_estimates(evaluator, source, each) for each in estimates.values()]
    if in_one_pass:
        tables.append(_in_one_pass(evaluator, source, in_one_pass))
    return tables[0] if len(tables) == 1 else Zip(tables, "equal")


def _in_one_pass(
    evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]
) -> Operator:
    operands = [operand for part in parts.values() for operand in reduced(part)]
    nested = [operand for operand in operands if not is_separable(source, operand)]
    table, evaluated = evaluator.evaluate(source, nested)
    row_wise = dict(zip(nested, evaluated, strict=True))
    rewritten = {
        name: part.with_children([row_wise.get(operand, operand) for operand in part.operands])
        for name, part in parts.items()
    }
    table, hoisted = with_functions_called(evaluator, table, list(rewritten.values()))
    return _aggregate(table, dict(zip(rewritten, hoisted, strict=True)))


def with_functions_called(
    evaluator: "Evaluator", source: Operator, expressions: Sequence[Expression]
) -> tuple[Operator, list[Expression]]:
    """Give UDFs and random draws columns of their own, as a mean reads its operand twice."""
    found = (call for each in expressions for call in _outermost_calls(source, each))
    calls = [each for each in found if each.columns and probes.is_row_wise(source, each)]
    table, names = evaluator.columns(source, calls)
    columns = {c: probes.stand_in(source, c, name) for c, name in zip(calls, names, strict=True)}

    def replaced(node: Expression) -> Expression:
        return columns.get(node) or node.with_children([*map(replaced, node.operands)])

    return table, [replaced(each) if calls else each for each in expressions]


def _outermost_calls(source: Operator, node: Expression) -> Iterator[Expression]:
    """With the `when` around one, which may spare it rows."""
    is_guard = node.kind == "Ternary" and not all(e.is_repeatable for e in node.children[1:])
    if (node.may_vary and node.operation in ROW_WISE) or (
        is_guard and probes.is_row_wise(source, node)
    ):
        yield node
    else:
        for operand in node.operands:
            yield from _outermost_calls(source, operand)


def _aggregate(source: Operator, parts: dict[str, Expression]) -> Operator:
    aggregations, schema = Decomposer(source, grouped=False).aggregations(parts), {}
    for name, aggregation in aggregations.items():
        if aggregation.halves is None:
            raise Unsupported(f"{function_name(aggregation.expression)} needs all rows at once")
        schema[name] = aggregation.halves.dtype
    return Aggregate(source, [], aggregations, schema)


def _values(evaluator: "Evaluator", source: Operator, part: Expression) -> tuple[Operator, str]:
    table, (name,) = evaluator.columns(source, part.operands[:1], keep_rows=False)
    return Project.keeping(table, [name]), name


def _n_unique(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    table, values = _values(evaluator, source, part)
    return _aggregate(Distinct(table, [values]), {name: Expression("Len")})


def _product(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """Of floats, in row order: one rank's own product may overflow where the whole does not."""
    table, values = _values(evaluator, source, part)
    product = Expression.of(column(values).cum_prod().last(ignore_nulls=True).fill_null(1))
    return relations.applied(evaluator, table, name, product)


def _at_best(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """`min_by` and its kin: the first of the rows that have the best value."""
    table, (value, *others) = evaluator.columns(source, part.operands, keep_rows=False)
    by = column(others[0] if others else value)
    if not others:
        value = evaluator.new_name()
        table = RowIndex(table, value)
    is_best = Expression.of(by == (by.min() if "Min" in part.operation else by.max()))
    best_rows = Filter(*evaluator.evaluate(table, [is_best]))
    return _aggregate(best_rows, {name: Expression.of(column(value).first())})


def _estimates(evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]) -> Operator:
    """`approx_n_unique` of operands that are equally long."""
    operands = [part.operands[0] for part in parts.values()]
    table, names = evaluator.columns(source, operands, keep_rows=False)
    if any(table.schema[name].is_nested() for name in names):
        raise Unsupported("approx_n_unique counts nested values")
    return ApproximateDistinct(table, dict(zip(parts, names, strict=True)))


def _get(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    if shape_of(source, part.operands[1]) is not Shape.SCALAR:
        raise Unsupported(f"{function_name(part)} may have more than one position")
    return relations.gathered(evaluator, source, name, part)


_SPECIAL = {
    "Agg.NUnique": _n_unique,
    "ArgMax": _at_best,
    "ArgMin": _at_best,
    "MaxBy": _at_best,
    "MinBy": _at_best,
    "Gather": _get,
}
