"""Moves slices towards the data, and turns a slice of a sort into a top-k."""

from collections.abc import Sequence

from polars_spmd.common.graph import count_readers, inputs_first
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.sort import Sort, TopK
from polars_spmd.streaming.operators.sources import Source


def push_down_slices(results: Sequence[Operator], top_k_rows: int) -> None:
    """As in Polars, an expression under a slice is not computed for the rows it cuts off."""
    operators = inputs_first(results)
    readers = count_readers(operators)
    moved: dict[Operator, Operator] = {}
    for operator in operators:
        operator.inputs = [moved.get(each, each) for each in operator.inputs]
        if not isinstance(operator, Slice):
            continue
        projections = []
        below = operator.inputs[0]
        while isinstance(below, Project) and readers[below] == 1:
            projections.append(below)
            below = below.inputs[0]
        window: Operator = Slice(below, operator.offset, operator.length)
        is_short = operator.offset >= 0 and operator.offset + operator.length <= top_k_rows
        if type(below) is Sort and readers[below] == 1 and is_short:
            window = TopK(below, operator)
        if isinstance(below, Source) and readers[below] == 1 and operator.is_head:
            below.row_limit = operator.offset + operator.length
        if projections:
            projections[-1].inputs = [window]
        moved[operator] = projections[0] if projections else window
        readers[moved[operator]] = readers[operator]
