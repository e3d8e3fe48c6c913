"""Translates the steps of a Polars plan into operators. An unknown one falls back to one rank."""

from collections.abc import Callable, Sequence
from functools import partial

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.graph import dicts_in, inputs_first
from polars_spmd.common.schemas import Schema, empty_frame, refuse_objects, schema_of
from polars_spmd.streaming.dsl.helper_columns import refuse_helper_names
from polars_spmd.streaming.dsl.repartition import KEY_PREFIX
from polars_spmd.streaming.dsl.steps import Step, StepReader, TableScanStep
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.lakehouse.request import DELETE
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import (
    grouping,
    joins,
    probes,
    projections,
    reshaping,
    resolution,
    scans,
    sources,
    tables,
)
from polars_spmd.streaming.translate.context import StepContext
from polars_spmd.streaming.translate.evaluator import Evaluator
from polars_spmd.streaming.translate.sink_steps import TableWriteStep
from polars_spmd.streaming.translate.sinks import translate_sink
from polars_spmd.streaming.translate.table_writes import translate_write
from polars_spmd.streaming.udfs.partition_function import partition_function_in, refuse_on_one_rank
from polars_spmd.streaming.udfs.summary import reason_for_one_rank

_SOURCES: dict[str, Callable[[Step], Operator]] = {
    "DataFrameScan": sources.translate_frame,
    "PythonScan": sources.translate_python_source,
    "Resolver": sources.translate_database,
    "Scan": scans.translate_scan,
}
_TRANSLATORS: dict[str, Callable[[StepContext], Operator]] = {
    "Distinct": grouping.translate_unique,
    "Filter": projections.translate_filter,
    "Gather": projections.translate_gather,
    "GroupBy": grouping.translate_group_by,
    "HConcat": reshaping.translate_horizontal_concat,
    "HStack": projections.translate_with_columns,
    "Join": joins.translate_join,
    "MapFunction": reshaping.translate_function,
    "MatchToSchema": reshaping.translate_match_to_schema,
    "MergeSorted": joins.translate_merge_sorted,
    "Pivot": grouping.translate_pivot,
    "Select": projections.translate_select,
    "Slice": projections.translate_slice,
    "Sort": projections.translate_sort,
    "Union": reshaping.translate_concat,
}


def translate(roots: Sequence[Step]) -> list[Operator]:
    resolution.resolve(roots)
    evaluator = Evaluator()
    operators: dict[Step, Operator] = {}
    for step in inputs_first(roots):
        inputs = [operators[each] for each in step.inputs]
        if isinstance(step, TableWriteStep):
            extend = partial(_extended, evaluator, step.added)
            operators[step] = translate_write(step, inputs[0], extend)
            continue
        schema = (operator := _translate(step, inputs, evaluator)).schema
        operators[step] = operator
        _note_origin(operator, step)
        if pl.Object in map(type, schema.values()):
            refuse_objects(schema)
        added = schema.keys() - inputs[0].schema.keys() if inputs else schema.keys()
        if step.kind == "HStack":  # That is how `repartition` and `upsert` add theirs.
            added = {name for name in added if not name.startswith(KEY_PREFIX)} - {DELETE}
        refuse_helper_names(added)
    return [operators[root] for root in roots]


def _note_origin(operator: Operator, step: Step) -> None:
    pending = [operator]
    while pending:
        if (each := pending.pop()).origin_step is None:
            each.origin_step = step
            pending += each.inputs


def _extended(
    evaluator: Evaluator, added: list[Step], build: Callable[..., pl.LazyFrame], *inputs: Operator
) -> Operator:
    """Translates `build(*frames)`, where the frames stand for `inputs`. Its root joins `added`."""
    # Of different heights, so that the reader tells them apart.
    frames = [
        empty_frame(each.schema).select(pl.all().extend_constant(None, at)).lazy()
        for at, each in enumerate(inputs)
    ]
    reader = StepReader()
    operators = dict(zip(map(reader.read, frames), inputs, strict=True))
    added.append(root := reader.read(build(*frames)))
    for step in inputs_first([root]):
        if step not in operators:
            operators[step] = _translate(step, [operators[e] for e in step.inputs], evaluator)
    return operators[root]


def _translate(step: Step, inputs: list[Operator], evaluator: Evaluator) -> Operator:
    if step.outline is not None:
        refuse_on_one_rank([step.outline], step.reason)
    if not step.known:
        return sources.translate_unknown(step)
    if step.kind in ("Sink", "SinkMultiple"):
        if state := reason_for_one_rank(step):
            raise SPMDError(f"a sink's keys are computed on all ranks, but {state}")
        return translate_sink(step, inputs)
    if isinstance(step, TableScanStep):
        return tables.translate_table_scan(step)
    if step.kind in _SOURCES:
        return _SOURCES[step.kind](step)
    # Polars checks the step first, so a faulty query raises the error that it always does.
    schema = _on_columns_read(step, inputs) or schema_of(step.on(*(each.empty for each in inputs)))
    context = StepContext(step, inputs, schema, evaluator)
    try:
        if step.kind == "SQL":  # One that could be translated is gone by now.
            raise Unsupported(step.reason)
        if state := reason_for_one_rank(step):
            raise Unsupported(state)
        if step.kind not in _TRANSLATORS:
            raise Unsupported("it has no distributed form")
        has_columns = schema and all(each.schema for each in inputs)
        if not has_columns and not partition_function_in(step.objects.values()):
            raise Unsupported("it reads or makes a table without columns")
        return _TRANSLATORS[step.kind](context)
    except Unsupported as reason:
        return context.unchanged(str(reason))
    except RecursionError:
        return context.unchanged("an expression is nested too deeply")


def _on_columns_read(step: Step, inputs: Sequence[Operator]) -> Schema | None:
    """The schema after a step that names a few columns of a wide table, without a look at all."""
    if step.kind not in ("Filter", "HStack") or len(inputs[0].schema) <= probes.NARROW_TABLE:
        return None
    if step.objects or b"Selector" in step.encoded_fields:
        return None
    schema, found = inputs[0].schema, dicts_in(step.fields)
    names = {each["Column"] for each in found if isinstance(each.get("Column"), str)}
    if not names or not all(name in schema for name in names):  # Polars' error lists them all.
        return None
    return schema | schema_of(step.on(empty_frame({name: schema[name] for name in names}).lazy()))
