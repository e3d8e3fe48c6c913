"""Drops `set_sorted` from expressions.

It is a claim about the rows as plain Polars would hold them at that point. Here a sort that nothing
observes is skipped and an exchange mixes rows, and a true claim changes no result.
"""

from polars_spmd.streaming.dsl.expression import Expression

_FUNCTION = "SetSortedFlag"


def without_set_sorted(expression: Expression) -> Expression:
    if _FUNCTION.encode() not in expression.encoded:
        return expression
    children = [without_set_sorted(each) for each in expression.children]
    if expression.operation == _FUNCTION:
        return children[0]
    return expression.with_children(children) if children else expression
