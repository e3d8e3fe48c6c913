"""`select`, `with_columns`, `filter`, `sort` and `slice`."""

from collections.abc import Sequence

from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.conditions import conjuncts
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator, columns_of
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.context import Reading, known
from polars_spmd.streaming.translate.relations import sort_keys

_PROJECTION_OPTIONS = "run_parallel duplicate_check maintain_dataframe_height"


def read_select(reading: Reading) -> Operator:
    options = known(reading.fields["options"], _PROJECTION_OPTIONS, should_broadcast=True)
    expressions = reading.expressions(reading.fields["expr"])
    keep_rows = options.get("maintain_dataframe_height", False)
    try:
        return select(reading, expressions, keep_rows=keep_rows)
    except Unsupported as reason:
        read = Project.keeping(reading.source, reading.source.at_least_one(columns_of(expressions)))
        raws = [each.raw for each in expressions]
        return reading.unchanged(str(reason), [read], lambda rows: reading.step.on(rows, expr=raws))


def select(reading: Reading, expressions: Sequence[Expression], *, keep_rows: bool) -> Operator:
    """`expressions` are the columns of the step's output, in order."""
    table, values = reading.evaluator.evaluate(reading.source, expressions, keep_rows=keep_rows)
    return Project(table, reading.schema, dict(zip(reading.schema, values, strict=True)))


def read_with_columns(reading: Reading) -> Operator:
    known(reading.fields["options"], _PROJECTION_OPTIONS, should_broadcast=True)
    return with_columns(reading, reading.expressions(reading.fields["exprs"]))


def with_columns(reading: Reading, expressions: Sequence[Expression]) -> Operator:
    names = [probes.output_name(reading.source, each) for each in expressions]
    table, values = reading.evaluator.evaluate(reading.source, expressions, keep_rows=True)
    return Project(table, reading.schema, dict(zip(names, values, strict=True)))


def read_filter(reading: Reading) -> Operator:
    (predicate,) = reading.expressions([reading.fields["predicate"]])
    return filtered(reading, reading.source, [predicate])


def filtered(reading: Reading, source: Operator, predicates: Sequence[Expression]) -> Operator:
    conditions = [term for predicate in predicates for term in conjuncts(predicate)]
    table, conditions = reading.evaluator.evaluate(source, conditions, keep_rows=True)
    return Project.keeping(Filter(table, conditions), source.schema)


def read_sort(reading: Reading) -> Operator:
    known(reading.fields, "by_column sort_options", slice=None)
    names = "descending nulls_last multithreaded maintain_order"
    options = dict(known(reading.fields["sort_options"], names, limit=None))
    expanded = [reading.expressions([raw]) for raw in reading.fields["by_column"]]
    table, columns = reading.evaluator.columns(reading.source, [e for by in expanded for e in by])
    for flag in ("descending", "nulls_last"):
        if len(options[flag]) == len(expanded):  # A selector's columns share its flag.
            options[flag] = [on for on, by in zip(options[flag], expanded, strict=True) for _ in by]
    if not columns:
        return reading.source
    sort = Sort(table, sort_keys(columns, options), stable=options["maintain_order"])
    return Project.keeping(sort, reading.schema)


def read_gather(reading: Reading) -> Operator:
    source, positions = reading.inputs
    if [dtype.is_integer() for dtype in positions.schema.values()] != [True]:
        raise Unsupported("its positions are not one column of integers")
    return Take(source, positions, null_beyond_end=reading.fields["null_on_oob"])


def read_slice(reading: Reading) -> Operator:
    if "slice" not in reading.fields:
        return Slice(reading.source, reading.fields["offset"], reading.fields["len"])
    direction, window = variant(reading.fields["slice"])
    if direction == "Positive":
        return Slice(reading.source, known(window, "offset len")["offset"], window["len"])
    if direction == "PositiveUnbounded":
        return Slice(reading.source, known(window, "offset")["offset"], None)
    if direction != "Negative":
        raise Unsupported(f"its kind {direction} is not known")
    offset = known(window, "offset_from_end len")["offset_from_end"]
    return Slice(reading.source, -offset, window["len"] if offset else 0)
