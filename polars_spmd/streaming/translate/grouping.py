"""Translates `group_by` in all its forms, `pivot` and `unique`."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.schemas import Schema, schema_of
from polars_spmd.streaming.dsl.expansion import selected_names
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.aggregations import Aggregation
from polars_spmd.streaming.operators.base import Operator, columns_of
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.grouped import WholeGroups
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.operators.temporal import TimeWindows
from polars_spmd.streaming.translate import checks, durations
from polars_spmd.streaming.translate.context import StepContext, by_name, choice, known
from polars_spmd.streaming.translate.partials import Decomposer
from polars_spmd.streaming.translate.projections import select
from polars_spmd.streaming.translate.reductions import as_one_value, with_functions_called

_KEEP = {"Any": "any", "First": "first", "Last": "last", "None": "none"}


def translate_group_by(context: StepContext) -> Operator:
    options = known(context.fields["options"], "dynamic rolling", slice=None)
    keys = context.expressions(context.fields["keys"])
    windows = options["dynamic"] or options["rolling"]
    if context.fields["apply"] is not None:
        if windows or context.fields["predicates"]:
            raise Unsupported("map_groups runs on time windows or after having")
        return _map_groups(context, keys)
    # Selectors in aggregations leave out the keys, and the index of a time window.
    index = [Expression.column(windows["index_column"])] if windows else []
    values = context.expressions(context.fields["aggs"], [*keys, *index])
    conditions = context.expressions(context.fields["predicates"], [*keys, *index])
    table, key_names = context.evaluator.columns(context.source, keys)
    if windows:
        label = "group_by_dynamic" if options["dynamic"] else "rolling"
        if conditions:
            raise Unsupported(f"{label} is followed by having")
        return _time_windows(context, label, table, key_names, values)
    if not keys:
        if conditions or not values:
            raise Unsupported("it has no keys")
        pairs = zip(values, context.schema.values(), strict=True)
        return select(context, [as_one_value(table, *pair) for pair in pairs], keep_rows=False)
    table, expressions = with_functions_called(context.evaluator, table, [*values, *conditions])
    aggregations, results = _decomposed(context, table, expressions)
    distinct_keys = list(dict.fromkeys(key_names))
    schema = _schema(table, distinct_keys, aggregations)
    maintain_order = context.fields["maintain_order"]
    table = Aggregate(table, distinct_keys, aggregations, schema, maintain_order=maintain_order)
    if conditions:
        table = Filter(table, results[len(values) :])
    columns = [*map(Expression.column, key_names), *results[: len(values)]]
    return Project(table, context.schema, dict(zip(context.schema, columns, strict=True)))


def _schema(table: Operator, keys: Sequence[str], aggregations: dict[str, Aggregation]) -> Schema:
    known = {name: each.halves.dtype for name, each in aggregations.items() if each.halves}
    if len(known) == len(aggregations):
        return {name: table.schema[name] for name in keys} | known
    outputs = [each.expression.polars.alias(name) for name, each in aggregations.items()]
    return schema_of(table.empty.group_by(map(column, keys)).agg(outputs))


def _decomposed(
    context: StepContext, table: Operator, expressions: Sequence[Expression]
) -> tuple[dict[str, Aggregation], list[Expression]]:
    """Aggregations, and each expression as a row-wise one of their results.

    `a.sum() / b.sum()` becomes two sums and a division, if everything else decomposes too.
    """
    decomposer = Decomposer(table, grouped=True)
    parts, results = context.evaluator.split(table, expressions)
    if all(table.schema.keys().isdisjoint(each.columns) for each in results):
        aggregations = decomposer.aggregations(parts)
        if all(each.halves is not None for each in aggregations.values()):
            return aggregations, results
    whole = decomposer.aggregations({context.evaluator.new_name(): each for each in expressions})
    return whole, [Expression.column(name) for name in whole]


def _map_groups(context: StepContext, keys: Sequence[Expression]) -> Operator:
    (function,) = referenced(bytes(context.fields["apply"][0])).values()
    table, key_names = context.evaluator.columns(context.source, keys)
    key_names = list(dict.fromkeys(key_names))
    visible, maintain_order = list(context.source.schema), context.fields["maintain_order"]

    def step(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
        def on_group(group: pl.DataFrame) -> pl.DataFrame:
            result = polars_compat.wrap_df(function(polars_compat.unwrap_df(group[visible])))
            if with_position:
                return result.hstack([group[POSITION].new_from_index(0, result.height)])
            return result

        schema = context.schema | ({POSITION: pl.UInt64()} if with_position else {})
        groups = rows.group_by(map(column, key_names), maintain_order=maintain_order)
        return groups.map_groups(on_group, schema)

    label = "map_groups"
    return WholeGroups(table, key_names, context.schema, label, step, maintain_order=maintain_order)


def _time_windows(
    context: StepContext, label: str, table: Operator, keys: list[str], values: list[Expression]
) -> Operator:
    is_dynamic = label == "group_by_dynamic"
    windows = context.fields["options"]["dynamic" if is_dynamic else "rolling"]
    index = windows["index_column"]
    table = Project.keeping(table, {*keys, index, *columns_of(values)})

    def step(rows: pl.LazyFrame, first_of: str | None) -> pl.LazyFrame:
        pairs = zip(keys, context.schema, strict=False)
        by = [Expression.column(old).alias(new).raw for old, new in pairs]
        aggs = [each.raw for each in values]
        if first_of and keys and not is_dynamic:
            # As a key, since a window may be empty and then has no first row to take it from.
            by.append(Expression.column(first_of).raw)
        elif first_of:
            aggs.append(Expression.of(pl.col(first_of).first()).raw)
        return context.step.on(rows, keys=by, aggs=aggs, predicates=[])

    def on_groups(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
        return step(rows, POSITION if with_position else None)

    if keys:
        distinct = list(dict.fromkeys(keys))
        return WholeGroups(table, distinct, context.schema, label, on_groups, maintain_order=True)
    if is_dynamic and windows["start_by"] == "DataPoint" and windows["every"]["months"]:
        raise Unsupported("monthly windows that start at a data point depend on every earlier one")
    for value in values:
        checks.refuse_draws_for_each_row(value)
    reach = durations.reach([windows["period"], windows["offset"]], table.schema[index])
    return TimeWindows(table, context.schema, label, step, index, reach, one_per_row=not is_dynamic)


def translate_pivot(context: StepContext) -> Operator:
    on, index, values = (
        selected_names(context.fields[name], context.source.empty)
        for name in ("on", "index", "values")
    )
    if not index:
        raise Unsupported("it has no index to spread the rows by")
    for name in values:
        aggregation = Expression(context.fields["agg"]).bound_to(Expression.column(name))
        checks.check(context.source, aggregation, in_group=True)

    def step(rows: pl.LazyFrame, with_position: bool) -> pl.LazyFrame:
        keys = [*index, POSITION] if with_position else index
        return context.step.on(rows, on=by_name(on), index=by_name(keys), values=by_name(values))

    table = Project.keeping(context.source, [*on, *index, *values])
    maintain_order = context.fields["maintain_order"]
    return WholeGroups(table, index, context.schema, "pivot", step, maintain_order=maintain_order)


def translate_unique(context: StepContext) -> Operator:
    options = known(context.fields["options"], "subset maintain_order keep_strategy")
    table, keys = context.source, list(context.source.schema)
    if options["subset"] is not None:
        table, keys = context.evaluator.columns(table, context.expressions(options["subset"]))
    if not keys:
        raise Unsupported("its subset is empty")
    keep = choice(options["keep_strategy"], _KEEP)
    distinct = Distinct(table, list(dict.fromkeys(keys)), keep, options["maintain_order"])
    return Project.keeping(distinct, context.schema)
