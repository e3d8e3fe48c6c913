"""Translates the steps of a Polars plan into operators. An unknown one falls back to one rank."""

from collections.abc import Callable, Sequence

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.schemas import refuse_objects, schema_of
from polars_spmd.streaming.dsl.helper_columns import refuse_helper_names
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import grouping, joins, projections, reshaping, scans, sources
from polars_spmd.streaming.translate.context import StepContext
from polars_spmd.streaming.translate.evaluator import Evaluator
from polars_spmd.streaming.translate.sinks import translate_sink
from polars_spmd.streaming.udfs.summary import reason_for_one_rank

_SOURCES: dict[str, Callable[[Step], Operator]] = {
    "DataFrameScan": sources.translate_frame,
    "PythonScan": sources.translate_python_source,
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
    evaluator = Evaluator()
    operators: dict[Step, Operator] = {}
    for step in inputs_first(roots):
        operators[step] = _translate(step, [operators[each] for each in step.inputs], evaluator)
        refuse_objects(operators[step].schema)
        refuse_helper_names(operators[step].schema)
    return [operators[root] for root in roots]


def _translate(step: Step, inputs: list[Operator], evaluator: Evaluator) -> Operator:
    if not step.known:
        return sources.translate_unknown(step)
    if step.kind in ("Sink", "SinkMultiple"):
        if state := reason_for_one_rank(step):
            raise SPMDError(f"a sink's keys are computed on all ranks, but {state}")
        return translate_sink(step, inputs)
    if step.kind in _SOURCES:
        return _SOURCES[step.kind](step)
    # Polars checks the step first, so a faulty query raises the error that it always does.
    schema = schema_of(step.on(*(each.empty for each in inputs)))
    context = StepContext(step, inputs, schema, evaluator)
    try:
        if step.kind == "SQL":  # One that could be translated is gone by now.
            raise Unsupported(step.reason)
        if state := reason_for_one_rank(step):
            raise Unsupported(state)
        if step.kind not in _TRANSLATORS:
            raise Unsupported("it has no distributed form")
        if not schema or not all(each.schema for each in inputs):
            raise Unsupported("it reads or makes a table without columns")
        return _TRANSLATORS[step.kind](context)
    except Unsupported as reason:
        return context.unchanged(str(reason))
    except RecursionError:
        return context.unchanged("an expression is nested too deeply")
