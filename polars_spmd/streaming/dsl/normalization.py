"""Removes from a plan what differs from process to process: the order of sets, and SQL's names.

It is the plan that changes, not just its fingerprint, because the names and the order of keys and
columns decide what goes over the wire.
"""

import re
from typing import Any

import msgspec

from polars_spmd.common.graph import dicts_in
from polars_spmd.streaming.dsl.document import Document
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.node_specs import PlanNode

_UPDATE_SUFFIX = "__POLARS_RIGHT"  # Of the join that `LazyFrame.update` makes.
_PREFIX = "_POLARS_TMP_"
_NAME = re.compile(rf"{_PREFIX}(?:SQL_|SPMD_)?\d+")


def renumber_temporary_names(document: Document) -> None:
    """Number SQL's columns, in place, as they appear. Polars counts them for each process."""
    if _PREFIX.encode() not in document.encoded:
        return
    numbers: dict[str, int] = {}

    def new_name(match: re.Match[str]) -> str:
        # Under a tag of its own, so that no name that Polars makes later is the same.
        return f"{_PREFIX}SPMD_{numbers.setdefault(match[0], len(numbers))}"

    def renamed(value: Any) -> Any:
        if isinstance(value, str):
            return _NAME.sub(new_name, value)
        if isinstance(value, list):
            return [renamed(each) for each in value]
        if isinstance(value, dict):
            return {renamed(key): renamed(each) for key, each in value.items()}
        return value

    for node in document.nodes:
        node.update(renamed(node))


def settle_order(document: Document, node: PlanNode) -> None:
    """Sort the lists that came from a set, where their order cannot show in the result.

    It changes a known node in place. Call it before the node's inputs are read.
    """
    ((kind, fields),) = node.items()
    match kind:
        case "Distinct":
            subset = fields["options"].get("subset") or []
            _sort_names(subset)
            _sort(subset)
        case "Filter":
            _filter(Expression(fields["predicate"]))
        case "HStack":
            # `cast` of a mapping, `describe` and the end of `update` only replace columns.
            if len(fields["exprs"]) > 1 and all(map(_replaces, map(Expression, fields["exprs"]))):
                _sort(fields["exprs"])
        case "Join":
            _join(document, fields)


def _sort(values: list[Any]) -> None:
    values.sort(key=msgspec.msgpack.encode)


def _sort_names(raws: list[Any]) -> None:
    """Of every selector by name, in those of these expressions that are selectors."""
    for each in dicts_in([raw for raw in raws if "Selector" in raw]):
        if "ByName" in each:
            each["ByName"]["names"].sort()


def _replaces(expression: Expression) -> bool:
    if expression.kind == "Cast":
        return expression.children[0].kind in ("Column", "Selector")
    if expression.kind == "Sort":
        return expression.children[0].kind == "Column"
    is_named = expression.kind == "Alias"
    return is_named and f"{expression.fields[1]}{_UPDATE_SUFFIX}".encode() in expression.encoded


def _join(document: Document, fields: Any) -> None:
    arguments, keys = fields["options"].get("args", {}), fields["condition"].get("Equi", {})
    if arguments.get("suffix") == _UPDATE_SUFFIX:
        _sort(document.node(fields["input_right"]).get("Select", {}).get("expr", []))
    # SQL's NATURAL JOIN, on Polars 1 and 2.
    sides = keys.get("left_on", ()), keys.get("right_on", ())
    pairs = keys.get("on") or list(zip(*sides, strict=False))
    if len(pairs) > 1 and all(left == right and "Column" in left for left, right in pairs):
        for columns in keys.values():
            _sort(columns)


def _filter(predicate: Expression) -> None:
    """`drop_nulls` and `drop_nans`."""
    if predicate.operation == "NotEqValidity":
        predicate = Expression(predicate.fields["left"])
    if predicate.operation in ("Boolean.AllHorizontal", "Boolean.AnyHorizontal"):
        for test in map(Expression, predicate.fields["input"]):
            if test.operation in ("Boolean.IsNotNull", "Boolean.IsNan"):
                _sort_names(test.fields["input"])
