"""Rewrites `cumulative_eval` of reductions in terms of running functions such as `cum_sum`."""

import math

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes, shapes


def as_running(source: Operator, part: Expression) -> Expression:
    """The same values as `part`, whose operand is a column."""
    (values,), (evaluation,) = part.operands, part.evaluations
    opaque = Unsupported(f"{shapes.function_name(part)} needs all earlier rows for each row")
    nested = any(each.evaluations for each in evaluation.walk())
    if evaluation.columns or nested or not evaluation.is_repeatable:
        raise opaque
    function = evaluation.bound_to(values)
    if shapes.parts_of(source, function)[1]:
        raise opaque

    def replaced(reduction: Expression) -> Expression:
        (operand,) = reduction.operands[:1] or [values]
        dtype, result = probes.dtypes(source, [operand, reduction])
        running = _running(reduction, dtype)
        if running is None or not operand.columns or not probes.is_row_wise(source, operand):
            raise opaque
        named = running.cast(result).alias(probes.output_name(source, reduction))
        return Expression.of(named).with_columns_replaced({"x": operand})

    least, dtype = part.fields["variant"]["Cumulative"]["min_samples"], probes.dtype(source, part)
    return Expression.build(
        lambda x, value: pl.when(x.cum_count() >= least).then(value).cast(dtype),
        values,
        shapes.split(source, function, replaced),
    )


def _running(reduction: Expression, dtype: pl.DataType) -> pl.Expr | None:
    """The reduction of the column `x` up to each row."""
    x, operation = pl.col("x"), reduction.operation
    height = pl.int_range(1, pl.len() + 1)
    is_number = dtype.is_integer() or dtype in (pl.Float32, pl.Float64, pl.Boolean)
    match operation:
        case "Agg.First":
            return x.first()
        case "Agg.Last":
            return x
        case "Agg.Count":
            return height if reduction.options["include_nulls"] else x.cum_count()
        case "Len":
            return height
        case "NullCount":
            return x.is_null().cum_sum()
        case "Agg.NUnique" if not dtype.is_nested():
            return x.is_first_distinct().cum_sum()
        case "Agg.Sum" if is_number:
            return x.cum_sum().forward_fill().fill_null(0)
        case "Agg.Mean" if is_number:
            return x.cast(pl.Float64).cum_sum().forward_fill() / x.cum_count()
        case "Agg.Min" | "Agg.Max" if (is_number or dtype.is_temporal()) and not reduction.options[
            "propagate_nans"
        ]:
            if IS_POLARS_1 and dtype.is_float():  # There NaN sometimes wins.
                return None
            numbers = x.fill_nan(None) if dtype.is_float() else x
            best = (
                numbers.cum_min() if operation == "Agg.Min" else numbers.cum_max()
            ).forward_fill()
            if dtype.is_float():  # NaN is the result only while there is nothing else.
                return pl.when(x.cum_count() > 0).then(best.fill_null(math.nan))
            return best
    return None
