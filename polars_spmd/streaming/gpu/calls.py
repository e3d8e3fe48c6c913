"""Reads an expression of Polars' optimised plan into a tree, through the visitor cuDF uses."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import polars as pl

from polars_spmd.common import polars_compat

# What an expression is evaluated on: a table, the groups of `group_by`, or those of `over`.
Context = Literal["table", "groups", "window"]

_OPERANDS = {
    "Agg": ("arguments",),
    "BinaryExpr": ("left", "right"),
    "Cast": ("expr",),
    "Filter": ("input", "by"),
    "Function": ("input",),
    "Sort": ("expr",),
    "SortBy": ("expr", "by"),
    "Ternary": ("predicate", "truthy", "falsy"),
    "Window": ("function", "partition_by", "order_by"),
}


@dataclass(frozen=True, eq=False)
class ExpressionCall:
    """One node of an optimised expression, with its type and its operands."""

    # Such as `Column`, `Operator.Plus`, `Agg.sum`, `StringFunction.Contains` or `cum_sum`.
    name: str
    dtype: Any
    operands: tuple["ExpressionCall", ...] = ()
    options: tuple[Any, ...] = ()
    context: Context = "table"
    # Of a `Literal`, which is a single value, or of a `Series`.
    value: Any = None
    # The visitor's number for it.
    number: int = -1

    @property
    def is_literal(self) -> bool:
        return self.name == "Literal"

    @property
    def input_type(self) -> Any:
        """The type of the first operand."""
        return self.operands[0].dtype

    @property
    def reads_rows(self) -> bool:
        return self.name in ("Column", "Len") or any(each.reads_rows for each in self.operands)


def read_call(visitor: Any, number: int, context: Context) -> ExpressionCall:
    node = visitor.view_expression(number)
    kind, dtype = type(node).__name__, visitor.get_dtype(number)
    if dtype == pl.UInt128:
        # Polars adds up the lengths of a concat in this type, and cuDF takes no other use of it.
        dtype = pl.UInt64()
    numbers = [each for field in _OPERANDS.get(kind, ()) for each in _listed(getattr(node, field))]
    operands = tuple(
        read_call(visitor, each, "window" if kind == "Window" and at == 0 else context)
        for at, each in enumerate(numbers)
    )
    call = ExpressionCall(kind, dtype, operands, context=context, number=number)
    match kind:
        case "Agg":
            return replace(call, name=f"Agg.{node.name}", options=(node.options,))
        case "BinaryExpr":
            return replace(call, name=str(node.op))
        case "Cast":
            return _folded(replace(call, options=(node.options,)))
        case "Function":
            name, *options = node.function_data
            return replace(call, name=str(name), options=tuple(options))
        case "Literal" if isinstance(node.value, polars_compat.PySeries):
            return replace(call, name="Series", value=polars_compat.wrap_s(node.value))
        case "Literal":
            return replace(call, value=node.value)
        case "Window":
            return replace(call, options=(node.order_by is not None,))
    return call


def _listed(numbers: int | list[int] | None) -> list[int]:
    return [] if numbers is None else [numbers] if isinstance(numbers, int) else numbers


def _folded(cast: ExpressionCall) -> ExpressionCall:
    """cuDF has Polars cast a literal, except a float to a Decimal."""
    (source,) = cast.operands
    if not source.is_literal or (source.dtype.is_float() and cast.dtype.is_decimal()):
        return cast
    value = pl.Series([source.value], dtype=source.dtype).cast(cast.dtype, strict=False)
    return replace(cast, name="Literal", value=value.to_list()[0])
