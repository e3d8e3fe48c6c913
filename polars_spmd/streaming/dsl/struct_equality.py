"""Rewrites `==` and `!=` on structs into a form that Polars can always evaluate.

It panics when one side is a single null struct. A rank's partition can have that shape
although the whole table does not. `eq_missing` and `ne_missing` are free of the fault.
"""

import polars as pl

from polars_spmd.streaming.dsl.expression import Dtypes, Expression
from polars_spmd.streaming.dsl.helper_columns import helper_name

_TOTAL_FORMS = {"Eq": pl.Expr.eq_missing, "NotEq": pl.Expr.ne_missing}
_LEFT, _RIGHT = helper_name("left"), helper_name("right")


def guarded(expression: Expression, dtypes: Dtypes) -> Expression:
    if b"Eq" not in expression.encoded:
        return expression
    children = [guarded(each, dtypes) for each in expression.operands]
    children += [guarded(each, expression.dtypes_inside(dtypes)) for each in expression.evaluations]
    if expression.operation in _TOTAL_FORMS and all(
        isinstance(dtype, pl.Struct) for dtype in dtypes(children)
    ):
        return _spelled(expression, *children)
    return expression.with_children(children)


def _spelled(comparison: Expression, *sides: Expression) -> Expression:
    def compared(left: pl.Expr, right: pl.Expr) -> pl.Expr:
        # Not `when`: on Polars 1.44 it panics on a single struct too.
        null_or_false = (left.is_null() | right.is_null()) & pl.lit(None, pl.Boolean)
        return _TOTAL_FORMS[comparison.operation](left, right) ^ null_or_false

    if comparison.is_repeatable:
        return Expression.build(compared, *sides)

    def each_side_once(left: pl.Expr, right: pl.Expr) -> pl.Expr:
        pair = pl.struct(left.alias(_LEFT), right.alias(_RIGHT))
        result = pair.struct.with_fields(compared(pl.field(_LEFT), pl.field(_RIGHT)))
        name = comparison.polars.meta.output_name(raise_if_undetermined=False)
        return result.struct.field(_LEFT).alias(name or "")

    return Expression.build(each_side_once, *sides)
