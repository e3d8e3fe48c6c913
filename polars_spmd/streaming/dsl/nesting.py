"""Rewrites a group's reductions of reductions, which cuDF refuses, as reductions of windows."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name


def unnested(
    frame: pl.LazyFrame, keys: Sequence[str], values: Sequence[pl.Expr]
) -> tuple[pl.LazyFrame, list[pl.Expr]]:
    """`(x - x.mean()).sum()` becomes `(x - m).sum()`, with a new column `m = x.mean().over(keys)`.

    Each reduction must have one value for each row to reduce, and none may hold a UDF.
    """
    names: dict[Expression, str] = {}

    def lifted(part: Expression, is_inside: bool) -> Expression:
        is_reduction = part.kind == "Agg"
        part = part.with_children([lifted(e, is_inside or is_reduction) for e in part.children])
        if not (is_inside and is_reduction):
            return part
        return Expression.column(names.setdefault(part, helper_name(f"window_{len(names)}")))

    flat = [lifted(Expression.of(each), False).polars for each in values]
    for part, name in names.items():  # Inner ones come first.
        frame = frame.with_columns(part.polars.over([*map(column, keys)]).alias(name))
    return frame, flat
