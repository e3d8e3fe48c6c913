"""Refuses the expressions whose value would depend on how rows are divided among ranks."""

import polars as pl

from polars_spmd.common.dtypes import has_categories, nested_types
from polars_spmd.streaming.dsl import operations
from polars_spmd.streaming.dsl.expression import Dtypes, Expression
from polars_spmd.streaming.dsl.randomness import is_random
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.shapes import function_name

_READS_CODES = frozenset({"Categorical.Physical", "Hash", "Mm3Hash", "ToPhysical"})
# Unlike comparisons and sorts, these order a Categorical by its codes: from this operand on.
_COMPARES_CODES = {
    **dict.fromkeys(["Clip", "MaxHorizontal", "MinHorizontal", "PeakMax", "PeakMin"], 0),
    **dict.fromkeys(["ListExpr.Max", "ListExpr.Min", "CumMax", "CumMin"], 0),
    **dict.fromkeys(["MaxBy", "MinBy"], 1),
}
_OTHER_CODES = "a Categorical's codes differ from process to process"
# In an expression's encoding. A literal Series spells the type in capitals.
_MAKES_CODES = (b"Categorical", b"CATEGORICAL", b"Cut")


def check(source: Operator, expression: Expression, *, in_group: bool) -> None:
    """With `in_group`, Polars will evaluate it as it is, on the groups that a rank has."""
    may_show_codes = any(word in expression.encoded for word in _MAKES_CODES)
    pending = [(expression, in_group)]
    while pending:
        node, in_group = pending.pop()
        operation = node.operation
        if operation not in operations.ROW_WISE and operation not in operations.WHOLE_COLUMN:
            unknown = f"the translator does not know the function {operation}"
            raise Unsupported(operations.REFUSED.get(operation, unknown))
        if in_group:
            _check_in_group(node)
        if node.kind == "Eval" and any(map(probes.infers_format, node.children[1].walk())):
            raise Unsupported(f"{function_name(node)} infers one format for all lists")
        may_show_codes |= operation in _READS_CODES or operation == "Categorical.To"
        grouped_child = {"Eval": 1, "Over": 0, "Rolling": 0}.get(node.kind)
        pending += [(e, in_group or at == grouped_child) for at, e in enumerate(node.children)]
    if may_show_codes or probes.reads_type(source, expression, pl.Categorical):
        _refuse_codes(expression, probes.dtypes_on(source))


def refuse_draws_for_each_row(expression: Expression) -> None:
    """For windows that reach across ranks, where two ranks would draw for the same row."""
    for node in expression.walk():
        if node.may_vary and node.operation in operations.ROW_WISE and is_random(node.raw):
            raise Unsupported(f"{function_name(node)} is random, and a row is in several windows")


def _check_in_group(node: Expression) -> None:
    # Polars evaluates these once, on the whole table.
    if node.kind in ("Over", "Rolling"):
        for key in node.children[1:]:
            if not all(map(_is_surely_row_wise, key.walk())):
                raise Unsupported(f"{function_name(node)} is in a group, with a key from all rows")
    elif node.may_vary and not node.reads_rows:
        raise Unsupported(f"{function_name(node)} is in a group, and must be evaluated once")


def _is_surely_row_wise(node: Expression) -> bool:
    if node.kind == "Literal":
        return probes.is_single_literal(node)
    depends_on_options = node.may_vary or node.operation == "Bin" or probes.infers_format(node)
    return node.operation in operations.ROW_WISE and not depends_on_options


def _refuse_codes(node: Expression, dtypes: Dtypes) -> None:
    if node.operation in _READS_CODES or node.operation in ("Cast", "Categorical.To"):
        before, after = dtypes([node.operands[0], node])
        shows_codes = has_categories(before)
        if node.operation not in _READS_CODES:
            shows_codes |= has_categories(after)
            shows_codes &= _numbers(before) != _numbers(after)
        if shows_codes:
            raise Unsupported(_OTHER_CODES)
    first = _COMPARES_CODES.get(node.operation)
    if first is not None and any(map(has_categories, dtypes([*node.operands[first:]]))):
        raise Unsupported(f"{function_name(node)} compares codes, and {_OTHER_CODES}")
    for operand in node.operands:
        _refuse_codes(operand, dtypes)
    for evaluation in node.evaluations:
        _refuse_codes(evaluation, node.dtypes_inside(dtypes))


def _numbers(dtype: pl.DataType) -> int:
    return sum(each.is_integer() or each.is_float() for each in nested_types(dtype))
