"""Translates `median`, `quantile` and `approx_quantile` of a whole table."""

import functools
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.dtypes import inner_dtypes
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.quantiles import APPROXIMATE, Quantile, Quantiles
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.translate import arguments, probes
from polars_spmd.streaming.translate.shapes import (
    function_name,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


def in_one_selection(
    evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]
) -> Operator:
    """Of operands that are equally long."""
    operands = [part.operands[0] for part in parts.values()]
    table, names = evaluator.columns(source, operands, keep_rows=False)
    constant = functools.cache(probes.constant)
    dtypes = probes.schema(source, parts)
    outputs, schema, lists = {}, {}, {}
    for (name, part), values in zip(parts.items(), names, strict=True):
        fractions = constant(part.children[1]) if part.kind == "Function" else 0.5
        # Polars 1.44 declares a number where it gives a list.
        if not isinstance(fractions, pl.Series) or fractions.is_empty() or IS_POLARS_1:
            outputs[name], schema[name] = _quantile(table, values, part, fractions), dtypes[name]
            continue
        items = {evaluator.new_name(): _quantile(table, values, part, each) for each in fractions}
        outputs |= items
        schema |= dict.fromkeys(items, *inner_dtypes(dtypes[name]))
        lists[name] = Expression.of(pl.concat_list(*items))
    row = Quantiles(table, outputs, schema)
    return Project(row, dtypes, lists) if lists else row


def _quantile(table: Operator, values: str, part: Expression, fraction: object) -> Quantile:
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise Unsupported(f"{function_name(part)} does not ask for quantiles from 0 to 1")
    if part.operation != "ApproxQuantile":
        method = part.options["method"].lower() if part.kind == "Function" else None
        return Quantile(values, fraction, method)
    if table.schema[values].is_nested():
        raise Unsupported(f"{function_name(part)} is on the type {table.schema[values]}")
    return Quantile(values, fraction, APPROXIMATE)


def by_argument(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """One whose fraction is a value of the whole table."""

    def build(table: Operator, given: Expression) -> Operator:
        quantile = _quantile(table, name, given, probes.constant(given.children[1]))
        return Quantiles(table, {name: quantile}, probes.schema(source, {name: part}))

    row = arguments.computed(evaluator, source, name, part, build, name)
    row.bounded = True
    return row
