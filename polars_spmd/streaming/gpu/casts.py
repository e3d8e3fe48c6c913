"""The casts that cuDF makes as Polars does."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.calls import ExpressionCall
from polars_spmd.streaming.gpu.conditions import Condition, Differs, bounds_of_type, in_range
from polars_spmd.streaming.translate.durations import tick, ticks_a_day

_WRAPPING = 2
# Up to here, a Float32 holds every integer.
_EXACT = 2**24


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
