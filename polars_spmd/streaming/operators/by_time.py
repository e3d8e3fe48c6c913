"""`ewm_mean_by`, `ewm_sum_by` and `interpolate_by` as prefix functions, on rows in time order.

One earlier row, put before a stretch, stands for all of them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.streaming.operators.prefix_scan import PrefixFunction


class _TimedValues(NamedTuple):
    values: pl.Series
    times: pl.Series

    def row(self, at: int) -> "_TimedValues":
        """A copy, which does not keep the stretch alive."""
        return _TimedValues(*(each.gather([at]) for each in self))

    def starting_with(self, value: float) -> "_TimedValues":
        first = pl.Series([value], dtype=self.values.dtype)
        return self._replace(values=first.append(self.values.slice(1)))


def _in_order(*parts: _TimedValues | None) -> _TimedValues:
    """One after another, with the flag that spares Polars its sort."""
    values, times = (pl.concat(each) for each in zip(*filter(None, parts), strict=True))
    return _TimedValues(values, times if times.has_nulls() else times.set_sorted())


@dataclass(frozen=True)
class _Decay:
    """How the last result of some rows follows from the first."""

    first: _TimedValues
    # The last time, with the result there.
    last: _TimedValues
    # The last result is `rest + factor * first`, and a mean also lies within `bounds`.
    rest: float
    factor: float
    bounds: tuple[float, float]
    after_infinity: dict[float, float]

    def starting_with(self, first: float) -> "_Decay":
        last = self.after_infinity.get(first, self.rest + self.factor * first)
        if math.isfinite(last):  # So that the mean of equal values is exactly that value.
            last = min(max(last, min(first, self.bounds[0])), max(first, self.bounds[1]))
        return replace(self, last=self.last.starting_with(last))


class EwmByTime(PrefixFunction[_Decay]):
    """Of a column of floats."""

    def _last(self, *parts: _TimedValues) -> float:
        return float(self.plain(*_in_order(*parts))[-1])

    def _factor(self, rows: _TimedValues, start: int, end: int) -> float:
        """What is left of a result after the time between two rows."""
        return self._last(rows.row(start).starting_with(1), rows.row(end).starting_with(0))

    def summary(self, *operands: pl.Series) -> _Decay | None:
        rows = _TimedValues(*operands)
        if rows.values.has_nulls() or rows.times.has_nulls():
            is_complete = rows.values.is_not_null() & rows.times.is_not_null()
            rows = _TimedValues(*(each.filter(is_complete) for each in rows))
        if rows.values.is_empty():
            return None
        rest = self._last(rows.starting_with(0))
        factor = self._factor(rows, 0, -1) if len(rows.values) > 1 else 1
        after_infinity = {math.inf: math.inf, -math.inf: -math.inf}
        if not math.isfinite(rest) or (not factor and self._has_long_gap(rows)):
            after_infinity = {each: self._last(rows.starting_with(each)) for each in after_infinity}
        bounds: Any = -math.inf, math.inf
        if self.expression.operation == "EwmMeanBy":
            bounds = rows.values.min(), rows.values.max()
        decay = _Decay(rows.row(0), rows.row(-1), rest, factor, bounds, after_infinity)
        return decay.starting_with(rows.values[0])

    def _has_long_gap(self, rows: _TimedValues) -> bool:
        """Whether one step's factor underflows, which makes NaN of infinity."""
        longest = rows.times.to_physical().diff().arg_max() or 0
        return not self._factor(rows, longest - 1, longest)

    def merge(self, earlier: _Decay, later: _Decay) -> _Decay:
        return later.starting_with(self._last(earlier.last, later.first))

    def values(self, before: _Decay | None, _: object, *operands: pl.Series) -> pl.Series:
        rows = _in_order(before.last if before else None, _TimedValues(*operands))
        return self.plain(*rows).tail(len(operands[0]))


class _Known(NamedTuple):
    """The first and last row with a value."""

    first: _TimedValues | None
    last: _TimedValues | None
    has_gaps: bool


class InterpolationByTime(PrefixFunction[_Known]):
    """The nearest value on each side is all that a gap needs."""

    looks_ahead = True

    def summary(self, *operands: pl.Series) -> _Known:
        rows = _TimedValues(*operands)
        if not rows.values.count():
            return _Known(None, None, has_gaps=True)
        is_known = rows.values.is_not_null()
        first, from_end = is_known.arg_max() or 0, is_known.reverse().arg_max() or 0
        return _Known(rows.row(first), rows.row(-1 - from_end), rows.values.has_nulls())

    def merge(self, earlier: _Known, later: _Known) -> _Known:
        has_gaps = earlier.has_gaps or later.has_gaps
        return _Known(earlier.first or later.first, later.last or earlier.last, has_gaps)

    def values(
        self, before: _Known | None, after: _Known | None, *operands: pl.Series
    ) -> pl.Series:
        rows = _TimedValues(*operands)
        earlier, later = before.last if before else None, after.first if after else None
        gap = None
        if rows.times.has_nulls() and any(each and each.has_gaps for each in (before, after)):
            # Polars refuses null times only if there is something to interpolate.
            gap = _TimedValues(*(each.clear(1) for each in rows))
        values = self.plain(*_in_order(earlier, rows, later, gap))
        return values.slice(1 if earlier else 0, len(rows.values))
