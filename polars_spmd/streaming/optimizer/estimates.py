"""What the statistics of a query's sources mean for its operators."""

from collections.abc import Sequence

from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.grouped import Grouping
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.rowwise import Filter
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.statistics import ColumnStatistics
from polars_spmd.streaming.optimizer.lineage import origins

# An operator with more keys than this goes without statistics.
_MOST_KEYS = 12


def annotate(operator: Operator) -> None:
    """Give the operator the numbers that its `estimate_rows` uses."""
    if isinstance(operator, Filter) and isinstance(source := operator.inputs[0], Source):
        if source.statistics and operator.conditions == list(source.conditions):
            operator.selectivity = source.statistics.passing
    elif isinstance(operator, Grouping) and keys_of(operator):
        keys = [key_statistics(operator.inputs[0], name) for name in operator.keys]
        operator.key_statistics = (
            ColumnStatistics.together(list(filter(None, keys))) if all(keys) else None
        )
    elif isinstance(operator, Join) and keys_of(operator):
        operator.key_values = matched_values(*keys_of(operator))


def key_statistics(table: Operator, name: str) -> ColumnStatistics | None:
    """Of the column as its source has it, before any filter."""
    found = [
        source.statistics.keys.get(old) if source.statistics else None
        for source, old in origins(table, name, computed=True)
    ]
    if not found or not all(found):
        return None
    widest = max(filter(None, found), key=lambda key: key.values)
    return widest if origins(table, name) else widest.computed()


def matched_values(*sides: tuple[Operator, Sequence[str]]) -> float | None:
    """One in how many pairs of rows match, if the side with fewer values has none of its own."""
    keys = []
    for names in zip(*(names for _, names in sides), strict=True):
        known = [key_statistics(table, name) for (table, _), name in zip(sides, names, strict=True)]
        if not any(known):
            return None
        keys.append(max(filter(None, known), key=lambda key: key.values))
    if len(keys) == 1:
        return keys[0].values
    # Several columns are seldom independent: more likely they are the key of the smaller table.
    rows = (max(_source_rows(table, name) for name in names) for table, names in sides)
    return min(ColumnStatistics.together(keys).values, *rows)


def _source_rows(table: Operator, name: str) -> float:
    sources = (origin.source for origin in origins(table, name, computed=True))
    return max(
        (max(each.statistics.rows, 1) for each in sources if each.statistics), default=float("inf")
    )


def keys_of(operator: Operator) -> list[tuple[Operator, Sequence[str]]]:
    """Each input of an operator that works by key, with its keys."""
    if not isinstance(operator, Join | Grouping) or not 0 < len(operator.keys) <= _MOST_KEYS:
        return []
    if isinstance(operator, Join):
        return [(table, operator.key_names(side)) for side, table in enumerate(operator.inputs)]
    return [(operator.inputs[0], operator.keys)]
