"""What cuDF translates without complaint, but answers otherwise than Polars."""

from collections.abc import Iterator
from typing import Any

import polars as pl

# cuDF has a hash function of its own.
_HASHING = ("hash", "approx_n_unique")


def difference(plan: Any) -> str | None:
    """Why a plan that cuDF has translated would not give Polars' answer, if it would not."""
    from cudf_polars.dsl.expr import Cast, UnaryFunction
    from cudf_polars.dsl.ir import Join

    for node in _steps_and_expressions(plan):
        if isinstance(node, UnaryFunction) and node.name in _HASHING:
            return f"cuDF's {node.name} gives other values than Polars'"
        if isinstance(node, Cast) and _only_narrows(node.children[0].dtype, node.dtype):
            return "cuDF does not check that a Decimal fits a lower precision"
        if isinstance(node, Join):
            how, *_, maintain_order = node.options
            if how == "Cross" and maintain_order.startswith("right"):
                return "cuDF always orders a cross join by its left side"
    return None


def relabelled(rows: pl.DataFrame, frame: pl.LazyFrame) -> pl.DataFrame:
    """cuDF's `rows` for `frame`, with the precisions and time zones that Polars gives them.

    They are no part of cuDF's own types, so it skips a cast that changes nothing else.
    """
    names = [name for name, dtype in rows.schema.items() if dtype in (pl.Decimal, pl.Datetime)]
    if not names:
        return rows
    schema = frame.collect_schema()
    return rows.with_columns(rows[name].cast(schema[name]) for name in names)


def _only_narrows(source: Any, target: Any) -> bool:
    return bool(
        source.plc_type == target.plc_type
        and isinstance(target.polars_type, pl.Decimal)
        and target.polars_type.precision < source.polars_type.precision
    )


def _steps_and_expressions(plan: Any) -> Iterator[Any]:
    from cudf_polars.dsl.expr import NamedExpr
    from cudf_polars.dsl.nodebase import Node

    pending, seen = [plan], set()
    while pending:
        value = pending.pop()
        if isinstance(value, tuple | list):
            pending += value
        elif isinstance(value, NamedExpr):
            pending.append(value.value)
        elif isinstance(value, Node) and id(value) not in seen:
            seen.add(id(value))
            pending += value._ctor_arguments(value.children)
            yield value
