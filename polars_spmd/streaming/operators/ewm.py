"""`ewm_mean`, `ewm_sum`, `ewm_var` and `ewm_std` as prefix functions.

A result is a moment of the values so far, each with a weight. Polars gives that of a stretch's own
values, and the earlier rows are mixed in for as long as they show in it. Where that is long,
`ewm_blocks` takes as many rows as it can.
"""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.buffers import allocate
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.ewm_blocks import (
    BLOCK,
    EwmBlocks,
    EwmMoments,
    Floats,
    decays_slowly,
)
from polars_spmd.streaming.operators.prefix_scan import PrefixFunction

# Below this power of the largest float, no weighted sum of squares overflows.
_MODERATE = 0.4
_NEGLIGIBLE = 1e-24
# With the columns that it is computed from.
_BYTES_OF_STATE = 100
_LAST = slice(-1, None)


class _EwmState(NamedTuple):
    """The `EwmMoments` after each of some values, and what it takes to mix earlier rows in."""

    mean: Floats
    weight: Floats
    # The part of the weight that the stretch's first value has.
    first_weight: Floats
    # The mean less the first value, to more digits than a subtraction would leave.
    drift: Floats
    variance: Floats
    pairs: Floats

    @property
    def moments(self) -> EwmMoments:
        return EwmMoments(self.mean, self.weight, self.variance, self.pairs)

    def at(self, rows: slice) -> "_EwmState":
        return _EwmState(*(each[rows] for each in self))


@dataclass(frozen=True)
class _EwmSummary:
    count: int
    # The nulls before the first value, and after the last.
    leading: int
    trailing: int
    first: float = math.nan
    # After the last value.
    state: _EwmState | None = None


class Ewm(PrefixFunction[_EwmSummary]):
    """Of a column of Float32 or Float64."""

    def __init__(self, expression: Expression, dtype: pl.DataType) -> None:
        super().__init__(expression, dtype)
        options = expression.options["options"]
        self._kind = expression.operation.removeprefix("Ewm")
        self._alpha, self._ignores_nulls = options["alpha"], options["ignore_nulls"]
        self._adjusts = options["adjust"] or self._kind == "Sum"
        self._has_variance = self._kind in ("Std", "Var")
        self._corrects_bias = self._has_variance and not options["bias"]
        self._least = options["min_periods" if IS_POLARS_1 else "min_samples"]
        self._float = np.float32 if dtype == pl.Float32 else np.float64
        floats = np.finfo(self._float)
        self._moderate = float(floats.max) ** _MODERATE
        self._decay = float(1 - self._float(self._alpha))
        tiny = float(floats.smallest_subnormal)

        def values_until(weight: float) -> int:
            rate = math.log(max(self._decay, tiny))
            return 2 + int(math.log(weight) / rate) if rate else sys.maxsize

        # After so many values, the weight of all before them has underflowed. Unless those were far
        # larger, they stop showing in the result much sooner.
        self._reach, self._usual_reach = values_until(tiny), values_until(_NEGLIGIBLE)
        self._blocks = None
        if self._adjusts and dtype == pl.Float64 and decays_slowly(self._decay):
            self._blocks = EwmBlocks(self._kind, self._decay, ignores_nulls=self._ignores_nulls)

    def working_bytes(self, height: int) -> int:
        mixed = min(height, self._usual_reach)
        return mixed * _BYTES_OF_STATE if mixed > BLOCK else 0

    def summary(self, *operands: pl.Series) -> _EwmSummary:
        (values,) = operands
        if not (count := values.count()):
            return _EwmSummary(0, len(values), len(values))
        leading = _rows_with(values, 1) - 1
        trailing = _rows_with(values, 1, from_end=True) - 1
        values = values.slice(leading, len(values) - leading - trailing)
        state = self._last_state(values) if count > self._reach else None
        state = state or self._last_in_blocks(values) or self._states(values).at(_LAST)
        return _EwmSummary(count, leading, trailing, values[0], _EwmState(*map(np.copy, state)))

    def _last_state(self, values: pl.Series) -> _EwmState | None:
        """From the last values alone, unless one may have made all results infinite or NaN."""
        largest = _largest(values)
        if not largest < self._moderate or math.isnan(values.sum()):
            return None
        weight = np.array([1 / self._alpha if self._adjusts else 1])
        mean = largest * weight if self._kind == "Sum" else largest
        worst = _EwmSummary(
            1, 0, 0, state=_EwmState(mean, weight, weight, mean, largest**2, weight / weight)
        )
        for reach in (self._usual_reach, self._reach):
            last = values.tail(_rows_with(values, reach, from_end=True))
            state = self._states(last).at(_LAST)
            if self._is_forgotten(worst, 0, last[0], state):
                break
        return state._replace(first_weight=np.zeros(1))

    def _last_in_blocks(self, values: pl.Series) -> _EwmState | None:
        """They begin and end with a value."""
        if self._blocks is None or len(values) <= BLOCK:
            return None
        head = values.head(_rows_with(values, BLOCK))
        start, rest = self._states(head).at(_LAST), values.slice(len(head))
        done, moments = self._blocks.advance(start.moments, rest)
        if done < len(rest):
            return None
        decay = self._decay ** (rest.count() if self._ignores_nulls else done)
        return start._replace(first_weight=start.first_weight * decay, **moments._asdict())

    def _is_forgotten(
        self, before: _EwmSummary, leading: int, first: float, own: _EwmState
    ) -> bool:
        """Whether `before` changes no digit of this state. Then it changes none of a later one."""
        mixed = self._mixed(before, leading, first, own)
        return np.allclose(mixed, own, rtol=1e-15, atol=0)

    def merge(self, earlier: _EwmSummary, later: _EwmSummary) -> _EwmSummary:
        if later.state is None:
            return replace(earlier, trailing=earlier.trailing + later.trailing)
        if earlier.state is None:
            return later
        state = self._mixed(earlier, later.leading, later.first, later.state)
        return replace(later, count=earlier.count + later.count, state=state)

    def values(self, before: _EwmSummary | None, _: object, *operands: pl.Series) -> pl.Series:
        (values,) = operands
        if before is None or before.state is None or not values.count():
            return self.plain(values)
        if self._blocks is None or before.count < self._least:
            return self._mixed_values(before, values)
        results = np.frombuffer(allocate(8 * len(values)), np.float64)

        def put(rows: slice, moments: EwmMoments) -> None:
            results[rows] = self._result(moments)[0]

        start = self._blocks.decayed(before.state.moments, before.trailing)
        done, moments = self._blocks.advance(start, values, put)
        if not done:
            return self._mixed_values(before, values)
        head = pl.Series(values.name, results[:done]).set(values.head(done).is_null(), None)
        before = replace(before, trailing=0, state=before.state._replace(**moments._asdict()))
        rest = values.slice(done)
        return head.append(self._mixed_values(before, rest) if rest.count() else rest)

    def _mixed_values(self, before: _EwmSummary, values: pl.Series) -> pl.Series:
        assert before.state is not None
        leading = _rows_with(values, 1) - 1
        first, reaches = values[leading], [self._usual_reach, self._reach]
        for reach in reaches if np.isfinite(before.state).all() else [len(values)]:
            head = values.head(_rows_with(values, max(reach, self._least)))
            own = self._states(head)
            if len(head) == len(values) or self._is_forgotten(
                before, leading, first, own.at(_LAST)
            ):
                break
        results = np.empty(len(head))
        missing = max(0, self._least - before.count)
        is_defined = (head.is_not_null() & (head.cum_count() >= missing)).to_numpy()
        for start in range(0, len(head), BLOCK):
            rows = slice(start, start + BLOCK)
            mixed = self._mixed(before, leading, first, own.at(rows))
            results[rows], has_result = self._result(mixed.moments)
            is_defined[rows] &= has_result
        corrected = pl.Series(values.name, results).set(pl.Series(~is_defined), None)
        corrected = corrected.cast(values.dtype)
        if len(head) == len(values):
            return corrected
        return corrected.append(self.plain(values).slice(len(head)))

    def _states(self, values: pl.Series) -> _EwmState:
        """As if no row came before. Polars' own kernels give the weights too."""
        if not self._adjusts and values.dtype == pl.Float32 and _largest(values) < self._moderate:
            # Taking the first value's weight out again magnifies the rounding.
            values = values.cast(pl.Float64)
        x, dtype = pl.col("x"), values.dtype
        options: dict[str, Any] = {"alpha": self._alpha, "ignore_nulls": self._ignores_nulls}
        moments = {**options, "adjust": self._adjusts}

        def in_place_of_values(stand_in: pl.Expr) -> pl.Expr:
            return pl.when(x.is_not_null()).then(stand_in.cast(dtype))

        is_first = in_place_of_values(x.cum_count() == 1)
        parts = {"mean": x.ewm_sum(**options) if self._kind == "Sum" else x.ewm_mean(**moments)}
        if self._adjusts:
            parts["weight"] = in_place_of_values(x.is_not_null()).ewm_sum(**options)
            parts["first_weight"] = is_first.ewm_sum(**options)
        else:  # The weights add up to one.
            parts["first_weight"] = is_first.ewm_mean(**moments)
            parts["drift"] = (x - x.first(ignore_nulls=True)).ewm_mean(**moments)
        if self._has_variance:
            parts["variance"] = x.ewm_var(**moments, bias=True)
        if self._corrects_bias:  # The correction shows in any values that vary.
            varied = in_place_of_values(x.cum_count() & 1)
            ratio = varied.ewm_var(**moments, bias=True) / varied.ewm_var(**moments, bias=False)
            parts["pairs"] = ratio.fill_null(0) / 2
        columns = values.rechunk().to_frame("x").select(**parts).cast(pl.Float64)
        ones = np.broadcast_to(1.0, len(values))
        return _EwmState(
            *(columns[n].to_numpy() if n in parts else ones for n in _EwmState._fields)
        )

    @np.errstate(all="ignore")
    def _mixed(self, before: _EwmSummary, leading: int, first: float, own: _EwmState) -> _EwmState:
        """The states of a stretch that begins with `leading` nulls and `first`, after `before`."""
        earlier = before.state
        assert earlier is not None
        decay = self._decay ** (1 if self._ignores_nulls else before.trailing + leading + 1)
        # Infinity and NaN never fade.
        lasting = 1 if self._decay else math.nan
        if self._kind == "Sum":
            factor = own.first_weight * decay if np.isfinite(earlier.mean) else lasting
            return own._replace(mean=own.mean + earlier.mean * factor)
        decayed = earlier.weight * decay
        if self._adjusts:
            added, taken = own.first_weight * decayed, np.zeros(1)
            to_earlier, to_first = earlier.mean - own.mean, np.zeros(1)
        else:  # The first value has had the earlier ones' weight.
            added = taken = own.first_weight * (decayed / (decayed + self._alpha))
            to_earlier, to_first = earlier.mean - first - own.drift, -own.drift
        weight = own.weight + (added - taken)
        shift = added / weight * to_earlier - taken / weight * to_first
        mean = np.where(np.isfinite(own.mean), own.mean + shift, own.mean)
        if not np.isfinite(earlier.mean):
            mean = shift = mean * math.nan
        mixed = own._replace(mean=mean, weight=weight)
        if self._has_variance:
            squares = own.weight * (own.variance + shift**2) + added * (to_earlier - shift) ** 2
            squares -= taken * (to_first - shift) ** 2
            squares += earlier.variance * (added if np.isfinite(earlier.variance) else lasting)
            if not np.isnan(earlier.variance * lasting):  # A square that overflows stays infinite.
                squares[np.isnan(squares) & np.isfinite(mean) & ~np.isnan(own.variance)] = math.inf
            mixed = mixed._replace(variance=np.maximum(squares, 0) / weight)
        if self._corrects_bias:
            pairs = own.pairs * own.weight**2 + earlier.pairs * added**2
            pairs += (added - taken) * (own.weight - own.first_weight)
            mixed = mixed._replace(pairs=(pairs + added * (own.first_weight - taken)) / weight**2)
        return mixed

    @np.errstate(all="ignore")
    def _result(self, state: EwmMoments) -> tuple[Floats, npt.NDArray[np.bool_] | bool]:
        """The values, and which of them are not null."""
        if not self._has_variance:
            return state.mean, True
        correction = 2 * state.pairs if self._corrects_bias else np.ones(1)
        if IS_POLARS_1:  # It subtracts the squared weights, which loses a small correction.
            correction = 1 - (1 - correction)
        correction = correction.astype(self._float)  # After a long gap it underflows, as in Polars.
        variance = state.variance * (1 / correction)
        return np.sqrt(variance) if self._kind == "Std" else variance, correction > 0


def _largest(values: pl.Series) -> Floats:
    """In magnitude, as an array of one."""
    ends: list[Any] = [values.min(), values.max()]
    largest: Floats = np.abs(ends).max(keepdims=True)
    return largest


def _rows_with(values: pl.Series, count: int, *, from_end: bool = False) -> int:
    """How many rows hold the first or last `count` values that are not null; or else all."""
    if values.count() < count:
        return len(values)
    end, height = values.tail if from_end else values.head, count
    while end(height).count() < count:
        height *= 2
    near = end(height)
    present = near.is_not_null().arg_true()
    return int(len(near) - present[-count] if from_end else present[count - 1] + 1)
