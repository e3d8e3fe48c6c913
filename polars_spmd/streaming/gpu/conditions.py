"""Conditions on an operand's values, under which cuDF computes what Polars does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.calls import ExpressionCall

Bounds = tuple[float, float]

# The most rows that a cuDF column has.
MOST_ROWS = 2**31 - 1


class Differs(Exception):
    """cuDF is not known to give Polars' answer here. The message says why."""


@dataclass(frozen=True)
class InRange:
    """Each value is null or within the bounds, which are of the physical type. NaN is not."""

    operand: ExpressionCall
    low: float
    high: float
    reason: str


@dataclass(frozen=True)
class IsAscii:
    """Each value is null or ASCII text."""

    operand: ExpressionCall
    reason: str


Condition = InRange | IsAscii


def in_range(operand: ExpressionCall, low: float, high: float, reason: str) -> Iterator[Condition]:
    """The condition, unless the plan alone shows that it holds."""
    known = _known_bounds(operand)
    if known is not None and low <= known[0] and known[1] <= high:
        return
    if operand.is_literal:
        raise Differs(reason)
    least, most = bounds_of_type(operand.dtype)
    yield InRange(operand, max(low, least), min(high, most), reason)


def without_nan(operand: ExpressionCall, reason: str) -> Iterator[Condition]:
    if operand.dtype.is_float():
        yield from in_range(operand, -math.inf, math.inf, reason)


def bounds_of_type(dtype: Any) -> Bounds:
    if dtype.is_float():
        return -math.inf, math.inf
    if dtype.is_decimal():
        return 1 - 10**dtype.precision, 10**dtype.precision - 1
    if dtype == pl.Boolean:
        return 0, 1
    bits = 32 if dtype == pl.Date else 64 if dtype.is_temporal() else _BITS[dtype.base_type()]
    if dtype.is_unsigned_integer():
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


_BITS = {
    getattr(pl, f"{sign}Int{bits}"): bits for sign in ("", "U") for bits in (8, 16, 32, 64, 128)
}


def _known_bounds(call: ExpressionCall) -> Bounds | None:
    """Nothing for floats that may be NaN."""
    if call.is_literal:
        value = pl.Series([call.value], dtype=call.dtype).to_physical().item()
        # A null is within any bounds.
        return (math.inf, -math.inf) if value is None else (value, value)
    sources = [each.dtype for each in call.operands]
    if call.dtype.is_float():
        is_exact = call.name == "Cast" and not sources[0].is_float() and sources[0] != pl.String
        return (-1e38, 1e38) if is_exact else None
    scales = {getattr(each, "scale", None) for each in (call.dtype, *sources)}
    if call.name in _DECIMAL_STEPS and call.dtype.is_decimal() and len(scales) == 1:
        sizes = [max(map(abs, _known_bounds(each) or ())) for each in call.operands]
        is_product = call.name == "Operator.Multiply"
        most = math.prod(sizes) // 10**call.dtype.scale + 1 if is_product else sum(sizes)
        if most < 10**call.dtype.precision:
            return -most, most
    return bounds_of_type(call.dtype)


_DECIMAL_STEPS = ("Cast", "Operator.Minus", "Operator.Multiply", "Operator.Plus")
