"""Translates the functions that a prefix scan computes: `ewm_*`, `rle_id`, and those that bin."""

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.binning import Binning, EqualWidthBins, kind_of
from polars_spmd.streaming.operators.by_time import EwmByTime, InterpolationByTime
from polars_spmd.streaming.operators.ewm import Ewm
from polars_spmd.streaming.operators.prefix_scan import PrefixFunction, PrefixScan
from polars_spmd.streaming.operators.run_lengths import RunNumbers
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.shapes import function_name

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator

Parts = dict[str, Expression]
Family = Callable[["Evaluator", Operator, Parts], Operator]

_BY_TIME: dict[str, type[PrefixFunction[Any]]] = {
    "EwmMeanBy": EwmByTime,
    "EwmSumBy": EwmByTime,
    "InterpolateBy": InterpolationByTime,
}
# With adjust=False, a rank would lose the digits of a slower decay.
_LEAST_ALPHA = 1e-9
# What those take. Polars refuses the others, or rounds Float16 so that every earlier value shows.
_TIMED_VALUES = (pl.Float32, pl.Float64, pl.Int32, pl.Int64, pl.UInt32, pl.UInt64)


def family(part: Expression) -> tuple[Family, Hashable] | None:
    """What adds its column, and what the parts that share the operator have in common."""
    if part.operation in _BY_TIME:
        return _by_time, (part.operation == "InterpolateBy", part.operands[1])
    if part.operation.startswith("Ewm"):
        return _ewm, None
    if part.operation == "RLEID":
        return _run_numbers, None
    if part.operation in ("Bin", "QCut"):
        return _scan_with(EqualWidthBins) if kind_of(part) == "Intervals" else _binning, None
    return None


@functools.cache
def _scan_with(function: type[PrefixFunction[Any]]) -> Family:
    def add(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
        table, outputs = evaluator.on_columns(source, parts)
        return PrefixScan(table, outputs, probes.schema(source, parts), function)

    return add


def _run_numbers(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    return RunNumbers(*evaluator.on_columns(source, parts), probes.schema(source, parts))


def _in_type(part: Expression, dtype: pl.DataType) -> Expression:
    return part.with_children([part.operands[0].cast(dtype)])


def _in_result_types(source: Operator, parts: Parts, takes: Callable[[pl.DataType], bool]) -> Parts:
    result = {}
    for name, part in parts.items():
        before, after = probes.dtypes(source, [part.operands[0], part])
        if not takes(before) or after not in (pl.Float32, pl.Float64):
            raise Unsupported(f"{function_name(part)} is on the type {before}")
        result[name] = part if before == after else _in_type(part, after)
    return result


def _ewm(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    for part in parts.values():
        options = part.options["options"]
        if not (0 if options["adjust"] else _LEAST_ALPHA) < options["alpha"] <= 1:
            raise Unsupported(f"the weights of {function_name(part)} hardly decay")
    typed = _in_result_types(source, parts, lambda each: each.is_numeric() or each == pl.Boolean)
    return _scan_with(Ewm)(evaluator, source, typed)


def _by_time(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    typed = _in_result_types(source, parts, _TIMED_VALUES.__contains__)
    for name, part in typed.items():
        values, times = part.operands
        if part.operation != "InterpolateBy" and probes.dtype(source, times) == pl.UInt64:
            typed[name] = part.with_children([values, times.cast(pl.Int64(), strict=False)])
    table, outputs = evaluator.on_columns(source, typed, paired=True)
    first = next(iter(outputs.values()))
    by = first.operands[1].fields
    if table.schema[by] not in (*_TIMED_VALUES, pl.Date, pl.Datetime):
        raise Unsupported(f"{function_name(first)} is by the type {table.schema[by]}")
    return PrefixScan(table, outputs, probes.schema(source, parts), _BY_TIME[first.operation], by)


def _binning(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    typed = dict(parts)
    for name, part in parts.items():
        if part.operation != "QCut":
            continue
        if not all(0 <= each <= 1 for each in part.options["probs"]):
            raise Unsupported(f"{function_name(part)} does not ask for quantiles from 0 to 1")
        dtype = probes.dtype(source, part.operands[0])
        if not (dtype.is_numeric() or dtype.is_temporal() or dtype in (pl.Boolean, pl.Null)):
            raise Unsupported(f"{function_name(part)} is on the type {dtype}")
        if dtype != pl.Float64:
            typed[name] = _in_type(part, pl.Float64())
    table, outputs = evaluator.on_columns(source, typed)
    return Binning(table, outputs, probes.schema(source, parts))
