"""Translates `concat`, and the steps that change a table's columns or shape."""

from collections.abc import Callable
from typing import Any

import polars as pl

from polars_spmd.common.dtypes import nested_types
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expansion import selected_names
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Heights, Union, Zip
from polars_spmd.streaming.operators.map_partitions import MapPartitions
from polars_spmd.streaming.operators.positional import RowIndex, Slice
from polars_spmd.streaming.operators.rowwise import EachRow, Project
from polars_spmd.streaming.translate import probes, projections
from polars_spmd.streaming.translate.context import StepContext, by_name, known
from polars_spmd.streaming.udfs.item_loader import FILTER_BARRIER
from polars_spmd.streaming.udfs.partition_function import partition_function_in

_UNION_OPTIONS = "parallel rechunk to_supertypes diagonal strict from_partitioned_ds maintain_order"


def translate_concat(context: StepContext) -> Operator:
    options = known(context.fields["args"], _UNION_OPTIONS)
    for source in context.inputs:
        same_names = options["diagonal"] or list(source.schema) == list(context.schema)
        same_types = all(_stacks(t, context.schema.get(name)) for name, t in source.schema.items())
        if not same_names or not (same_types or options["to_supertypes"]):
            raise Unsupported("its inputs have different schemas")
    inputs = [_conformed(source, context.schema) for source in context.inputs]
    return Union(inputs, maintain_order=options["maintain_order"])


def _stacks(dtype: pl.DataType, onto: pl.DataType | None) -> bool:
    """Polars casts nulls, and decimals to the precision and scale of the first table."""
    are_decimals = isinstance(dtype, pl.Decimal) and isinstance(onto, pl.Decimal)
    return dtype == onto or are_decimals or pl.Null() in nested_types(dtype)


def _conformed(source: Operator, schema: Schema) -> Operator:
    computed = {
        name: Expression.column(name).cast(dtype, strict=False)
        if name in source.schema
        else Expression.of(pl.lit(None, dtype))
        for name, dtype in schema.items()
        if source.schema.get(name) != dtype
    }
    project = Project(source, schema, computed)
    return source if project.changes_nothing else project


def translate_horizontal_concat(context: StepContext) -> Operator:
    options = known(context.fields["options"], "parallel strict broadcast_unit_length")
    heights: Heights = "equal" if options["strict"] else "pad"
    if options["broadcast_unit_length"]:
        if options["strict"]:
            raise Unsupported("it both forbids and repeats single rows")
        heights = "repeat single rows"
    return Zip(context.inputs, heights)


def translate_match_to_schema(context: StepContext) -> Operator:
    for options in context.fields["per_column"]:
        _, inserted = variant(options["missing_columns"])
        if inserted is not None:
            (expression,) = context.expressions([inserted])
            if not probes.is_row_wise(context.source, expression):
                raise Unsupported("it inserts a column that is not row-wise")
    return EachRow(context.source, context.schema, context.label, context.step.on)


def translate_function(context: StepContext) -> Operator:
    name, options = variant(context.fields["function"])
    if name not in _FUNCTIONS:
        raise Unsupported("it has no distributed form")
    return _FUNCTIONS[name](context, options)


def _rename(context: StepContext, options: Any) -> Operator:
    known(options, "existing new strict")
    pairs = zip(context.schema, context.source.schema, strict=True)
    renamed = {new: old for new, old in pairs if new != old}
    return Project(context.source, context.schema, {}, renamed)


def _row_index(context: StepContext, options: Any) -> Operator:
    if options["name"] == FILTER_BARRIER:
        return context.source
    return RowIndex(context.source, known(options, "name offset")["name"], options["offset"] or 0)


def _explode_or_unnest(context: StepContext, options: Any) -> Operator:
    known(options, "columns options allow_empty separator")
    names = selected_names(options["columns"], context.source.empty)
    function = {variant(context.fields["function"])[0]: {**options, "columns": by_name(names)}}
    return EachRow(
        context.source,
        context.schema,
        f"{context.label} {', '.join(names)}",
        lambda rows: context.step.on(rows, function=function),
        reads=names or None,
    )


def _unpivot(context: StepContext, options: Any) -> Operator:
    arguments = known(known(options, "args")["args"], "on index variable_name value_name")
    source = context.source
    *index, variable, value = context.schema
    if arguments["on"] is None:
        names = [name for name in source.schema if name not in index]
    else:
        names = selected_names(arguments["on"], source.empty)
    if not names:
        nulls = {
            name: Expression.of(pl.lit(None, context.schema[name])) for name in (variable, value)
        }
        return Project(Slice(source, 0, 0), context.schema, nulls)
    parts = [
        {
            variable: Expression.of(pl.lit(name, pl.String)),
            value: Expression.column(name).cast(context.schema[value], strict=False),
        }
        for name in names
    ]
    return Union([Project(source, context.schema, computed) for computed in parts])


def _fill_nan(context: StepContext, options: Any) -> Operator:
    (value,) = context.expressions([options])
    floats = (name for name, dtype in context.source.schema.items() if dtype.is_float())
    filled = [
        Expression.build(pl.Expr.fill_nan, Expression.column(n), value).alias(n) for n in floats
    ]
    return projections.with_columns(context, filled)


def _statistics(context: StepContext, options: Any) -> Operator:
    """`lf.sum()` and its kin, which give null for a column whose type has no such statistic."""
    name, arguments = variant(options)

    def statistic(values: Expression) -> Expression:
        if name == "Quantile":
            function = {"Quantile": {"method": arguments["method"]}}
            return values.function(function, arguments["quantile"])
        if name not in ("Max", "Mean", "Median", "Min", "Std", "Sum", "Var"):
            raise Unsupported(f"the statistic {name} is not known")
        return Expression.build(lambda x: getattr(x, name.lower())(**(arguments or {})), values)

    def has_statistic(dtype: pl.DataType) -> bool:
        plan = context.step.on(pl.LazyFrame(schema={"x": dtype}))
        return 'col("x")' in plan.explain(optimized=False, engine="in-memory")

    supported = {dtype: has_statistic(dtype) for dtype in set(context.source.schema.values())}
    expressions = [
        statistic(Expression.column(name))
        if supported[dtype]
        else Expression.of(pl.lit(None, context.schema[name]))
        for name, dtype in context.source.schema.items()
    ]
    return projections.select(context, expressions, keep_rows=False)


def _map_batches(context: StepContext, options: Any) -> Operator:
    if function := partition_function_in(context.step.objects.values()):
        return MapPartitions(context.source, context.schema, function)
    if not options["streamable"]:
        raise Unsupported("its function wants the whole table; pass streamable=True if it does not")
    udfs = [*context.step.objects.values()]
    return EachRow(context.source, context.schema, context.label, context.step.on, functions=udfs)


def _hint(context: StepContext, options: Any) -> Operator:
    if variant(options)[0] != "Sorted":
        raise Unsupported("the hint is not known")
    return context.source  # An exchange could make it untrue, and it changes no result.


_FUNCTIONS: dict[str, Callable[[StepContext, Any], Operator]] = {
    "Explode": _explode_or_unnest,
    "FillNan": _fill_nan,
    "Hint": _hint,
    "OpaquePython": _map_batches,
    "Rename": _rename,
    "RowIndex": _row_index,
    "Stats": _statistics,
    "Unnest": _explode_or_unnest,
    "Unpivot": _unpivot,
}
