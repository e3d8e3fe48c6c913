"""Sorts the lists in a plan that came from a set, whose order differs from process to process.

Only where the order cannot show in the result. It is the plan that changes, not just its
fingerprint, because the order of keys and columns decides what goes over the wire.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from polars_spmd.common.graph import dicts_in
from polars_spmd.streaming.dsl.document import Document, PlanNode
from polars_spmd.streaming.dsl.expression import Expression

_UPDATE_SUFFIX = "__POLARS_RIGHT"  # Of the join that `LazyFrame.update` makes.


def settle_order(document: Document, node: PlanNode) -> None:
    """Change a known node in place. Call it before its inputs are read."""
    ((kind, fields),) = node.items()
    if kind in _SETTLERS:
        _SETTLERS[kind](document, fields)


def _sort(values: list[Any]) -> None:
    values.sort(key=msgspec.msgpack.encode)


def _sort_names(value: Any) -> None:
    """Of every selector by name inside `value`."""
    for each in dicts_in(value):
        if "ByName" in each:
            each["ByName"]["names"].sort()


def _with_columns(document: Document, fields: Any) -> None:
    """`cast` of a mapping, and the end of `update`: both only replace columns that exist."""

    def replaces(expression: Expression) -> bool:
        if expression.kind == "Cast":
            return expression.children[0].kind in ("Column", "Selector")
        is_named = expression.kind == "Alias"
        return is_named and f"{expression.fields[1]}{_UPDATE_SUFFIX}".encode() in expression.encoded

    if len(fields["exprs"]) > 1 and all(replaces(Expression(each)) for each in fields["exprs"]):
        _sort(fields["exprs"])


def _join(document: Document, fields: Any) -> None:
    arguments, keys = fields["options"].get("args", {}), fields["condition"].get("Equi", {})
    if arguments.get("suffix") == _UPDATE_SUFFIX:
        _sort(document.node(fields["input_right"]).get("Select", {}).get("expr", []))
    # SQL's NATURAL JOIN, on Polars 1 and 2.
    pairs = keys.get("on") or list(
        zip(keys.get("left_on", ()), keys.get("right_on", ()), strict=False)
    )
    if len(pairs) > 1 and all(left == right and "Column" in left for left, right in pairs):
        for columns in keys.values():
            _sort(columns)


def _unique(document: Document, fields: Any) -> None:
    subset = fields["options"].get("subset") or []
    _sort_names([each for each in subset if "Selector" in each])
    _sort(subset)


def _filter(document: Document, fields: Any) -> None:
    """`drop_nulls` and `drop_nans`."""
    predicate = Expression(fields["predicate"])
    if predicate.operation == "NotEqValidity":
        predicate = Expression(predicate.fields["left"])
    if predicate.operation in ("Boolean.AllHorizontal", "Boolean.AnyHorizontal"):
        for test in map(Expression, predicate.fields["input"]):
            if test.operation in ("Boolean.IsNotNull", "Boolean.IsNan"):
                _sort_names([each for each in test.fields["input"] if "Selector" in each])


_SETTLERS: dict[str, Callable[[Document, Any], None]] = {
    "Distinct": _unique,
    "Filter": _filter,
    "HStack": _with_columns,
    "Join": _join,
}
