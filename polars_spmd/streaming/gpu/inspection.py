"""Inspects Polars' optimised plan of a frame, to decide whether it should go to cuDF."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat

_MOVING = frozenset({"Cache", "DataFrameScan", "PythonScan", "SimpleProjection", "Slice", "Union"})
_PROJECTING = frozenset({"HStack", "Select"})


def only_moves_rows(plan: Any) -> bool:
    """Whether it picks, renames and stacks rows that are on the host, and computes nothing."""

    def picks_columns() -> bool:
        nodes = (plan.view_expression(each.node) for each in plan.get_exprs())
        return all(type(each).__name__ == "Column" for each in nodes)

    root = plan.get_node()
    try:
        kinds = _kinds(plan)
        return all(kind in _MOVING or (kind in _PROJECTING and picks_columns()) for kind in kinds)
    except NotImplementedError:  # The visitor cannot show it.
        return False
    finally:
        plan.set_node(root)


def can_be_sliced(scan: pl.LazyFrame) -> bool:
    """Whether a slice of it reads only the slice's rows."""
    kinds = _kinds(polars_compat.visit(scan.slice(1, 1), pl.QueryOptFlags()))
    return {"Slice", "Union"}.isdisjoint(kinds)


def hidden_from_cudf(frame: pl.LazyFrame) -> str | None:
    """Why a user's frame, which has not been translated into operators, is not left to cuDF."""
    try:
        kinds = set(_kinds(polars_compat.visit(frame, pl.QueryOptFlags())))
    except NotImplementedError:  # The translator will say so.
        return None
    if "Join" in kinds:
        return "cuDF is not shown a join's validate, nor the condition of an outer join"
    if "PythonScan" in kinds:
        return "a Python source could not be read again if cuDF had to stop"
    return None


def _kinds(plan: Any) -> Iterator[str]:
    """The kind of each node, while it is the visitor's current one."""
    pending = [plan.get_node()]
    while pending:
        plan.set_node(pending.pop())
        pending += plan.get_inputs()
        yield type(plan.view_current_node()).__name__
