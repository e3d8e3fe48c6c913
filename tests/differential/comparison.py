"""Compares two results exactly as far as Polars determines them."""

import math
from typing import Any

import polars as pl

from tests.differential.frames import ROUNDED, Order


def difference(actual: pl.DataFrame, expected: pl.DataFrame, order: Order) -> str | None:
    """How the two differ, if they do. Only the rounded columns get a tolerance."""
    if actual.schema != expected.schema:
        return f"the schema is {actual.schema}, not {expected.schema}"
    if len(actual) != len(expected):
        return f"there are {len(actual)} rows, not {len(expected)}"
    if actual.equals(expected):
        return None
    for name in expected.columns if order.total else order.by:
        ours, theirs = (_rows(frame[[name]]) for frame in (actual, expected))
        if not all(map(_same, ours, theirs)):
            return f"{name} is\n{actual[name].to_list()}, not\n{expected[name].to_list()}"
    if order.total:
        return None
    unmatched = _rows(expected)
    for number, row in enumerate(_rows(actual)):
        match = next((at for at, other in enumerate(unmatched) if _same(row, other)), None)
        if match is None:
            return f"the row {actual.row(number, named=True)} is not expected"
        del unmatched[match]
    return None


_Row = tuple[list[Any], list[Any]]


def _rows(frame: pl.DataFrame) -> list[_Row]:
    """Each row's exact values and its rounded ones."""
    exact, rounded = [], []
    for series in frame:
        # Python's times have no nanoseconds.
        values = (series.to_physical() if series.dtype.is_temporal() else series).to_list()
        (rounded if series.name.startswith(ROUNDED) else exact).append(_comparable(values))
    return [([c[at] for c in exact], [c[at] for c in rounded]) for at in range(len(frame))]


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        return [_comparable(each) for each in value]
    if isinstance(value, dict):
        return _comparable(list(value.values()))
    return "NaN" if value != value else value


def _same(ours: _Row, theirs: _Row) -> bool:
    return ours[0] == theirs[0] and all(map(_close, ours[1], theirs[1]))


def _close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        # Wide enough for Float32, and narrow enough to notice one day in a mean of dates.
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-4)
    return bool(ours == theirs)
