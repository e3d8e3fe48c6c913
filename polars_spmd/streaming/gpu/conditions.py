"""Conditions on an operand's values, under which cuDF computes and casts as Polars does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.calls import ExpressionCall
from polars_spmd.streaming.translate.durations import tick, ticks_a_day

Bounds = tuple[float, float]

_DECIMAL_STEPS = ("Cast", "Operator.Minus", "Operator.Multiply", "Operator.Plus")
_WRAPPING = 2
# Up to here, a Float32 holds every integer.
_EXACT = 2**24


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


def is_utc(dtype: Any) -> bool:
    """Whether it is a date or a time whose calendar needs no time zone."""
    return bool(dtype == pl.Date or (dtype == pl.Datetime and dtype.time_zone in (None, "UTC")))


def of_cast(call: ExpressionCall) -> Iterator[Condition]:
    (operand,) = call.operands
    if call.options == (_WRAPPING,) and operand.dtype.is_integer() and call.dtype.is_integer():
        return
    yield from of_conversion(operand, call.dtype)


def of_conversion(operand: ExpressionCall, target: Any) -> Iterator[Condition]:
    source = operand.dtype
    if source == target or _is_exact(source, target):
        return
    overflow = f"cuDF does not check that a value fits {target}"
    if target.is_integer() and (source.is_integer() or source.is_temporal()):
        yield from in_range(operand, *bounds_of_type(target), overflow)
    elif target.is_integer() and source.is_float():
        # A large bound could round to a float that lies outside it.
        low, high = (b if abs(b) <= _EXACT else b * (1 - 1e-6) for b in bounds_of_type(target))
        yield from in_range(operand, low, high, overflow)
    elif target.is_decimal() and (source.is_integer() or source.is_decimal()):
        added = target.scale - getattr(source, "scale", 0)
        if added < 0:
            raise Differs("cuDF cuts off a Decimal's digits where Polars rounds")
        if added == 0 and source.is_decimal() and target.precision < source.precision:
            raise Differs("cuDF does not check that a Decimal fits a lower precision")
        most = bounds_of_type(target)[1] // 10**added
        yield from in_range(operand, -most, most, overflow)
    elif _is_change_of_unit(source, target):
        low, high = bounds_of_type(target)
        if tick(source) >= tick(target):
            most = high // (tick(source) // tick(target))
            yield from in_range(operand, -most, most, overflow)
        elif target == pl.Date:
            day = ticks_a_day(source)
            yield from in_range(operand, low * day, high * day, overflow)
        else:
            reason = "cuDF may round a negative time to a coarser unit otherwise than Polars"
            yield from in_range(operand, 0, high, reason)
    else:
        raise Differs(f"cuDF's cast from {source} to {target} is not known to equal Polars'")


def _is_exact(source: Any, target: Any) -> bool:
    """Whatever the value, but for the rounding of floats."""
    is_whole = source.is_integer() or source == pl.Boolean
    if target.is_float():
        return bool(is_whole or source.is_numeric() or source.is_temporal())
    if target == pl.String:
        return bool(is_whole)
    if target == pl.Boolean:
        return bool(is_whole or source.is_float())
    if target in (pl.Datetime, pl.Duration) and source == pl.Int64:
        return True
    if source == pl.Datetime and target == pl.Datetime:
        return bool(source.time_unit == target.time_unit)
    return bool(source == pl.Boolean and target.is_integer())


def _is_change_of_unit(source: Any, target: Any) -> bool:
    if source == pl.Datetime and target == pl.Datetime:
        return True
    return (is_utc(source) and is_utc(target)) or (source == pl.Duration and target == pl.Duration)
