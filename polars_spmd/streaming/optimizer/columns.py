"""Drops columns that nothing reads, so that they are neither scanned nor exchanged."""

from collections import defaultdict
from collections.abc import Sequence

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.operators.base import AddsColumns, Operator
from polars_spmd.streaming.operators.rowwise import Project


def drop_unused_columns(results: Sequence[Operator]) -> None:
    """Afterwards every operator's input has exactly the columns that the operator reads."""
    operators = inputs_first(results)
    needed: defaultdict[Operator, set[str]] = defaultdict(set)
    reads: dict[Operator, list[set[str]]] = {}
    for operator in reversed(operators):
        reads[operator] = operator.narrow(needed[operator])
        for source, names in zip(operator.inputs, reads[operator], strict=True):
            needed[source] |= names

    idle: dict[Operator, Operator] = {}
    for operator in operators:
        sources = [idle.get(each, each) for each in operator.inputs]
        if isinstance(operator, Project):
            operator.inputs = sources
            if operator.changes_nothing:
                idle[operator] = sources[0]
            continue
        operator.inputs = list(map(Project.keeping, sources, reads[operator]))
        if isinstance(operator, AddsColumns) and not operator.outputs:
            idle[operator] = operator.inputs[0]
