"""Translates `select`, `with_columns`, `filter`, `sort`, `gather` and `slice`."""

from collections.abc import Sequence

from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.conditions import conjuncts
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.repartition import scheme_of
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator, columns_of
from polars_spmd.streaming.operators.cached import sort_order
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.context import StepContext, known
from polars_spmd.streaming.translate.operands import sort_keys
from polars_spmd.streaming.translate.repartition import translate_repartition

_PROJECTION_OPTIONS = "run_parallel duplicate_check maintain_dataframe_height"


def translate_select(context: StepContext) -> Operator:
    if scheme := scheme_of(context.step):
        return translate_repartition(context, scheme)
    options = known(context.fields["options"], _PROJECTION_OPTIONS, should_broadcast=True)
    expressions = context.expressions(context.fields["expr"])
    keep_rows = options.get("maintain_dataframe_height", False)
    try:
        return select(context, expressions, keep_rows=keep_rows)
    except Unsupported as reason:
        read = Project.keeping(context.source, context.source.at_least_one(columns_of(expressions)))
        raws = [each.raw for each in expressions]
        return context.unchanged(str(reason), [read], lambda rows: context.step.on(rows, expr=raws))


def select(context: StepContext, expressions: Sequence[Expression], *, keep_rows: bool) -> Operator:
    """`expressions` are the columns of the step's output, in order."""
    table, values = context.evaluator.evaluate(context.source, expressions, keep_rows=keep_rows)
    return Project(table, context.schema, dict(zip(context.schema, values, strict=True)))


def translate_with_columns(context: StepContext) -> Operator:
    known(context.fields["options"], _PROJECTION_OPTIONS, should_broadcast=True)
    return with_columns(context, context.expressions(context.fields["exprs"]))


def with_columns(context: StepContext, expressions: Sequence[Expression]) -> Operator:
    names = [probes.output_name(context.source, each) for each in expressions]
    table, values = context.evaluator.evaluate(context.source, expressions)
    return Project(table, context.schema, dict(zip(names, values, strict=True)))


def translate_filter(context: StepContext) -> Operator:
    (predicate,) = context.expressions([context.fields["predicate"]])
    return filtered(context, context.source, [predicate])


def filtered(context: StepContext, source: Operator, predicates: Sequence[Expression]) -> Operator:
    conditions = [term for predicate in predicates for term in conjuncts(predicate)]
    table, conditions = context.evaluator.evaluate(source, conditions)
    return Project.keeping(Filter(table, conditions), source.schema)


def translate_sort(context: StepContext) -> Operator:
    known(context.fields, "by_column sort_options", slice=None)
    names = "descending nulls_last multithreaded maintain_order"
    options = dict(known(context.fields["sort_options"], names, limit=None))
    expanded = [context.expressions([raw]) for raw in context.fields["by_column"]]
    table, columns = context.evaluator.columns(context.source, [e for by in expanded for e in by])
    for flag in ("descending", "nulls_last"):
        if len(options[flag]) == len(expanded):  # A selector's columns all take its flag.
            options[flag] = [on for on, by in zip(options[flag], expanded, strict=True) for _ in by]
    if not columns:
        return context.source
    keys = tuple(sort_keys(columns, options))
    if sort_order(table, only_executed=True)[: len(keys)] != keys:
        table = Sort(table, keys, stable=options["maintain_order"])
    return Project.keeping(table, context.schema)


def translate_gather(context: StepContext) -> Operator:
    source, positions = context.inputs
    if [dtype.is_integer() for dtype in positions.schema.values()] != [True]:
        raise Unsupported("its positions are not one column of integers")
    return Take(source, positions, null_beyond_end=context.fields["null_on_oob"])


def translate_slice(context: StepContext) -> Operator:
    if "slice" not in context.fields:
        return Slice(context.source, context.fields["offset"], context.fields["len"])
    direction, window = variant(context.fields["slice"])
    if direction == "Positive":
        return Slice(context.source, known(window, "offset len")["offset"], window["len"])
    if direction == "PositiveUnbounded":
        return Slice(context.source, known(window, "offset")["offset"], None)
    if direction != "Negative":
        raise Unsupported(f"its kind {direction} is not known")
    offset = known(window, "offset_from_end len")["offset_from_end"]
    return Slice(context.source, -offset, window["len"] if offset else 0)
