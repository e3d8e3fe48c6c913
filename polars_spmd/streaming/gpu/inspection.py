"""Inspects Polars' optimised plan of a frame, to decide whether it should go to cuDF."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat

_MOVING = frozenset({"Cache", "DataFrameScan", "PythonScan", "SimpleProjection", "Slice", "Union"})
_PROJECTING = frozenset({"HStack", "Select"})


def optimized(frame: pl.LazyFrame, optimizations: pl.QueryOptFlags) -> Any:
    return polars_compat.visit(frame, optimizations)


def only_moves_rows(plan: Any) -> bool:
    """Whether it picks, renames and stacks rows that are on the host, and computes nothing."""

    def picks_columns() -> bool:
        return all(_kind(plan.view_expression(each.node)) == "Column" for each in plan.get_exprs())

    root = plan.get_node()
    try:
        kinds = map(_kind, _nodes(plan))
        return all(kind in _MOVING or (kind in _PROJECTING and picks_columns()) for kind in kinds)
    except NotImplementedError:  # The visitor cannot show it.
        return False
    finally:
        plan.set_node(root)


def can_be_sliced(scan: pl.LazyFrame) -> bool:
    """Whether a slice of it reads only the slice's rows."""
    kinds = map(_kind, _nodes(optimized(scan.slice(1, 1), pl.QueryOptFlags())))
    return {"Slice", "Union"}.isdisjoint(kinds)


def hidden_from_cudf(frame: pl.LazyFrame) -> str | None:
    """Why a user's frame, which has not been translated into operators, is not left to cuDF."""
    try:
        kinds = set(map(_kind, _nodes(optimized(frame, pl.QueryOptFlags()))))
    except NotImplementedError:  # The translator will say so.
        return None
    if "Join" in kinds:
        return "cuDF is not shown a join's validate, nor the condition of an outer join"
    if "PythonScan" in kinds:
        return "a Python source could not be read again if cuDF had to stop"
    return None


def _nodes(plan: Any) -> Iterator[Any]:
    """Each while it is the visitor's current one."""
    pending = [plan.get_node()]
    while pending:
        plan.set_node(pending.pop())
        pending += plan.get_inputs()
        yield plan.view_current_node()


def _kind(node: object) -> str:
    return type(node).__name__
