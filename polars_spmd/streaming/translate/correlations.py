"""Translates Spearman's correlation of a whole table."""

import math
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.shapes import (
    function_name,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


def spearman(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """Pearson's correlation of the ranks, among the rows that have both values."""
    table, names = evaluator.columns(source, _in_one_type(source, part), keep_rows=False)
    x, y = map(column, names)
    pairs = Filter(table, [Expression.of(x.is_not_null() & y.is_not_null())])
    value = pl.corr(x.rank(), y.rank())
    if IS_POLARS_1:
        value = value.fill_null(math.nan)
    if part.options["method"]["SpearmanRank"] and table.schema[names[0]].is_float():
        value = pl.when((x.is_nan() | y.is_nan()).any()).then(math.nan).otherwise(value)
    row, (result,) = evaluator.evaluate(pairs, [Expression.of(value)], keep_rows=False)
    schema = probes.schema(source, {name: part})
    return Project(row, schema, {name: result.cast(schema[name])})


def _in_one_type(source: Operator, part: Expression) -> list[Expression]:
    """The operands of a correlation, cast to their supertype, in which values may tie."""
    first, second = dtypes = probes.dtypes(source, part.operands)
    numbers = [each.is_numeric() or each == pl.Boolean for each in dtypes]
    is_known = all(
        is_number or e.is_temporal() for is_number, e in zip(numbers, dtypes, strict=True)
    )
    # Polars 1.44 declares a narrow float where it gives a Float64.
    is_misdeclared = IS_POLARS_1 and probes.dtype(source, part) != pl.Float64
    if is_misdeclared or not (first == second or (is_known and any(numbers))):
        raise Unsupported(f"{function_name(part)} is on the types {first} and {second}")
    if first == second:
        return [*part.operands]
    pairs = zip(part.operands, numbers, strict=True)
    operands = [
        e if is_number else Expression.build(pl.Expr.to_physical, e) for e, is_number in pairs
    ]
    common = probes.dtype(source, Expression.build(pl.coalesce, *operands))
    return [each.cast(common) for each in operands]
