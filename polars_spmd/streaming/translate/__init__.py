"""Reads the steps of a Polars plan into operators. What it does not know takes the fallback."""

from collections.abc import Callable, Sequence

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.schemas import refuse_objects, schema_of
from polars_spmd.streaming.dsl.helper_columns import refuse_helper_names
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import grouping, joins, projections, reshaping, scans, sources
from polars_spmd.streaming.translate.context import Reading
from polars_spmd.streaming.translate.evaluator import Evaluator
from polars_spmd.streaming.translate.sinks import read_sink
from polars_spmd.streaming.udfs.summary import reason_for_one_rank

_SOURCES: dict[str, Callable[[Step], Operator]] = {
    "DataFrameScan": sources.read_frame,
    "PythonScan": sources.read_python_source,
    "Scan": scans.read_scan,
}
_READERS: dict[str, Callable[[Reading], Operator]] = {
    "Distinct": grouping.read_unique,
    "Filter": projections.read_filter,
    "Gather": projections.read_gather,
    "GroupBy": grouping.read_group_by,
    "HConcat": reshaping.read_horizontal_concat,
    "HStack": projections.read_with_columns,
    "Join": joins.read_join,
    "MapFunction": reshaping.read_function,
    "MatchToSchema": reshaping.read_match_to_schema,
    "MergeSorted": joins.read_merge_sorted,
    "Pivot": grouping.read_pivot,
    "Select": projections.read_select,
    "Slice": projections.read_slice,
    "Sort": projections.read_sort,
    "Union": reshaping.read_concat,
}


def translate(roots: Sequence[Step]) -> list[Operator]:
    evaluator = Evaluator()
    operators: dict[Step, Operator] = {}
    for step in inputs_first(roots):
        operators[step] = _read(step, [operators[each] for each in step.inputs], evaluator)
        refuse_objects(operators[step].schema)
        refuse_helper_names(operators[step].schema)
    return [operators[root] for root in roots]


def _read(step: Step, inputs: list[Operator], evaluator: Evaluator) -> Operator:
    if not step.known:
        return sources.read_unknown(step)
    if step.kind in ("Sink", "SinkMultiple"):
        if state := reason_for_one_rank(step):
            raise SPMDError(f"a sink's keys are computed on all ranks, but {state}")
        return read_sink(step, inputs)
    if step.kind in _SOURCES:
        return _SOURCES[step.kind](step)
    # Polars checks the step first, so a faulty query raises the error that it always does.
    schema = schema_of(step.on(*(each.empty for each in inputs)))
    reading = Reading(step, inputs, schema, evaluator)
    try:
        if step.kind == "SQL":  # One that could be translated is gone by now.
            raise Unsupported(step.reason)
        if state := reason_for_one_rank(step):
            raise Unsupported(state)
        if step.kind not in _READERS:
            raise Unsupported("it has no distributed form")
        if not schema or not all(each.schema for each in inputs):
            raise Unsupported("it reads or makes a table without columns")
        return _READERS[step.kind](reading)
    except Unsupported as reason:
        return reading.unchanged(str(reason))
    except RecursionError:
        return reading.unchanged("an expression is nested too deeply")
