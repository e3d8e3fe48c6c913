"""Spells some functions in another way that means the same, and that works on any share of rows."""

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes

_ELEMENT = Expression("Element")
_NAMELESS = Expression.column("")
# Only an expression whose encoding has one of these is walked.
_MARKS = (b"erBound", b"Diff", _NAMELESS.encoded)


def rewritten(source: Operator, expression: Expression) -> Expression:
    if not any(mark in expression.encoded for mark in _MARKS):
        return expression
    node = expression.with_children([rewritten(source, each) for each in expression.operands])
    if node.operation in ("LowerBound", "UpperBound"):
        return _bound(source, node)
    if node.operation == "ListExpr.Diff" and probes.dtype(source, node.operands[0]) == pl.List:
        # `list.diff` forgets the type of lists that are all null.
        n, nulls = node.options["n"], node.options["null_behavior"].lower()
        return Expression.build(lambda x: x.list.eval(pl.element().diff(n, nulls)), *node.operands)
    if node.kind == "Eval":
        # `list.filter` writes `pl.col("")` for the element, which is no column of the table.
        evaluation = node.evaluations[0].with_columns_replaced({"": _ELEMENT})
        return node.with_children([*node.operands, evaluation])
    return node


def _bound(source: Operator, node: Expression) -> Expression:
    """A single value that depends only on the type of the operand."""
    typed = pl.lit(None, probes.dtype(source, node.operands[0]))
    value = probes.constant(node.with_children([Expression.of(typed)]))
    # Through text, since Polars reads no Python integer beyond 127 bits.
    literal = pl.lit(str(value)).cast(probes.dtype(source, node))
    return Expression.of(literal).alias(probes.output_name(source, node))
