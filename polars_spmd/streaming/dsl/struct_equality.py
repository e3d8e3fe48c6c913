"""Spells `==` and `!=` on structs in a way that Polars can always evaluate.

It panics when one side is a single null struct. A rank's share of the rows can have that shape
although the whole table does not. `eq_missing` and `ne_missing` are free of the fault.
"""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression

_TOTAL_FORMS = {"Eq": pl.Expr.eq_missing, "NotEq": pl.Expr.ne_missing}
# The spelling evaluates each side twice, which these would show.
_UNREPEATABLE = ("AnonymousFunction", "FfiPlugin", "Mode", "Random", "Unique", "ValueCounts")


def guarded(
    expression: Expression, dtypes: Callable[[Sequence[Expression]], list[pl.DataType]]
) -> Expression:
    if b"Eq" not in expression.encoded:
        return expression
    operands = [guarded(each, dtypes) for each in expression.operands]
    if (
        expression.operation in _TOTAL_FORMS
        and not any(each.operation.startswith(_UNREPEATABLE) for each in expression.walk())
        and all(isinstance(dtype, pl.Struct) for dtype in dtypes(operands))
    ):
        return _spelled(expression.operation, *operands)
    if all(new is old for new, old in zip(operands, expression.operands, strict=True)):
        return expression
    return expression.with_children(operands)


def _spelled(operation: str, *sides: Expression) -> Expression:
    def recipe(left: pl.Expr, right: pl.Expr) -> pl.Expr:
        # Not `when`: on Polars 1.44 it panics on a single struct too.
        null_or_false = (left.is_null() | right.is_null()) & pl.lit(None, pl.Boolean)
        return _TOTAL_FORMS[operation](left, right) ^ null_or_false

    return Expression.build(recipe, *sides)
