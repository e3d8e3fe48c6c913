"""Compares two results exactly as far as Polars determines them."""

import contextlib
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from tests.integration.differential.frames import ROUNDED, Order
from tests.integration.differential.query import POLARS_ERRORS

_SHOWN = 20


def difference(actual: pl.DataFrame, expected: pl.DataFrame, order: Order) -> str | None:
    """How the two differ, if they do. Only the rounded columns get a tolerance."""
    if actual.schema != expected.schema:
        return f"the schema is {actual.schema}, not {expected.schema}"
    if len(actual) != len(expected):
        return f"there are {len(actual)} rows, not {len(expected)}"
    if flagged := [each.name for each in actual if _has_false_flag(each)]:
        return f"{flagged} are flagged as sorted, and are not"
    if actual.equals(expected):
        return None
    if found := _first_difference(actual, expected, expected.columns if order.total else order.by):
        return found
    if order.total:
        return None
    # A short cut: however Polars sorts, equal results prove that the rows are the same.
    with contextlib.suppress(*POLARS_ERRORS):
        if not _first_difference(_sorted(actual), _sorted(expected), expected.columns):
            return None
    unmatched = defaultdict(list)
    for exact, rounded in _rows(expected):
        unmatched[exact].append(rounded)
    for number, (exact, rounded) in enumerate(_rows(actual)):
        others = unmatched[exact]
        match = next(
            (at for at, each in enumerate(others) if all(map(_close, rounded, each))), None
        )
        if match is None:
            return f"the row {actual.row(number, named=True)} is not expected"
        del others[match]
    return None


def _has_false_flag(values: pl.Series) -> bool:
    """Polars would answer a later `max`, sort or join from the flag."""
    flags = values.flags
    if len(values) < 3 or values.dtype.is_nested() or values.dtype == pl.Null:
        return False
    if flags["SORTED_ASC"]:
        return (values[1:] < values[:-1]).any()
    return flags["SORTED_DESC"] and (values[1:] > values[:-1]).any()


def _sorted(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.sort(sorted(frame.columns, key=lambda name: name.startswith(ROUNDED)))


def _first_difference(
    actual: pl.DataFrame, expected: pl.DataFrame, names: Sequence[str]
) -> str | None:
    for name in names:
        if actual[name].equals(expected[name]):
            continue
        ours, theirs = _values(actual[name]), _values(expected[name])
        is_same = _close if name.startswith(ROUNDED) else operator.eq
        for at in itertools.compress(itertools.count(), map(operator.ne, ours, theirs)):
            if not is_same(ours[at], theirs[at]):
                shown = slice(at, at + _SHOWN)
                return f"from row {at}, {name!r} is\n{ours[shown]}, not\n{theirs[shown]}"
    return None


def _rows(frame: pl.DataFrame) -> list[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Each row's exact values and its rounded ones."""
    exact, rounded = [], []
    for series in frame:
        (rounded if series.name.startswith(ROUNDED) else exact).append(_values(series))
    return [
        (tuple(c[at] for c in exact), tuple(c[at] for c in rounded)) for at in range(len(frame))
    ]


def _values(series: pl.Series) -> tuple[Any, ...]:
    # Python's times have no nanoseconds.
    return _comparable((series.to_physical() if series.dtype.is_temporal() else series).to_list())


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return _comparable(list(value.values()))
    return "NaN" if value != value else value


def _close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        # Wide enough for Float32, and narrow enough to notice one day in a mean of dates.
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-4)
    return bool(ours == theirs)
