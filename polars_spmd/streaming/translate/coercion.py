"""Casts that an expression needs, so that computing it in parts does not change its result."""

import polars as pl

from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl import operations
from polars_spmd.streaming.dsl.expression import Dtypes, Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported


def with_casts(expression: Expression, dtypes: Dtypes, *, in_group: bool) -> Expression:
    settled = _with_dynamic_types_settled(expression, dtypes)
    return settled if in_group else _with_xor_on_integers(settled, dtypes)


def _with_xor_on_integers(expression: Expression, dtypes: Dtypes) -> Expression:
    """Polars' streaming engine takes a constant batch of Booleans for one value in `bitwise_xor`.

    Equal rows from several ranks make such a batch, although the whole table has none. Groups are
    free of the fault, and an empty window of Booleans gives false where one of integers gives null.
    """
    if b"Xor" not in expression.encoded or expression.kind == "Rolling":
        return expression
    operands = [_with_xor_on_integers(each, dtypes) for each in expression.operands]
    if expression.operation == "Bitwise.Xor" and dtypes(operands) == [pl.Boolean]:
        return Expression.build(lambda x: x.cast(pl.UInt8).bitwise_xor() == 1, *operands)
    return expression.with_children(operands)


def _with_dynamic_types_settled(expression: Expression, dtypes: Dtypes) -> Expression:
    """`when(c).then(1).sum()` has no type of its own, as `1` has none: beside a Float32 it is one.

    Computed apart, into a column, it would be an Int32, and the result a Float64.
    """
    if b"Dyn" not in expression.encoded:
        return expression
    operands = [_with_dynamic_types_settled(each, dtypes) for each in expression.operands]
    if any(new is not old for new, old in zip(operands, expression.operands, strict=True)):
        expression = expression.with_children(operands)
    if len(operands) < 2 or expression.operation not in operations.ROW_WISE:
        return expression
    dynamic = [each for each in operands if _may_be_dynamic(each) and _may_be_split(each)]
    if not dynamic or all(map(_may_be_dynamic, _values(expression))):
        return expression

    types = dict(zip(operands, dtypes(operands), strict=True))
    numbers = [each for each in _values(expression) if types[each].is_numeric()]
    dynamic = [each for each in dynamic if each in numbers]
    if not dynamic:
        return expression
    common, wanted = dtypes([Expression.build(pl.coalesce, *numbers), expression])
    apart = expression.with_children([_cast(e, types[e]) if e in dynamic else e for e in operands])
    cast = expression.with_children([_cast(e, common) if e in dynamic else e for e in operands])
    type_apart, type_cast = dtypes([apart, cast])
    # A comparison does not show in its type that it rounds to a narrow float first.
    if type_cast == wanted and (type_apart != wanted or common in (pl.Float16, pl.Float32)):
        return cast
    if type_apart != wanted:
        raise Unsupported(f"the type of {dynamic[0]} depends on its use; give it one with cast()")
    return expression


def _cast(operand: Expression, dtype: pl.DataType) -> Expression:
    return Expression.build(lambda x: x.cast(dtype, strict=False), operand)


def _values(node: Expression) -> tuple[Expression, ...]:
    """The operands that the type of a row-wise function follows from."""
    return node.operands[1:] if node.kind == "Ternary" else node.operands


def _may_be_dynamic(node: Expression) -> bool:
    if node.kind == "Literal":
        return variant(node.fields) == ("Scalar", {"Null": "Null"}) or "Dyn" in node.fields
    if node.kind == "Cast" or not node.operands:
        return False
    is_row_wise = node.operation in operations.ROW_WISE
    return all(map(_may_be_dynamic, _values(node) if is_row_wise else node.operands[:1]))


def _may_be_split(node: Expression) -> bool:
    return any(each.operation not in operations.ROW_WISE for each in node.walk())
