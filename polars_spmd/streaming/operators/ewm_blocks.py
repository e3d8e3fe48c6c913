"""Continues a slowly decaying `ewm_*` from its state, which Polars' kernels cannot be given.

Within a block of rows the weights are taken to grow, instead of decaying. Each moment is then a
ratio of cumulative sums.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

Floats = npt.NDArray[np.float64]
_Mask = npt.NDArray[np.bool_]
_AddUp = Callable[[Floats, Floats, float, float], tuple[Floats, Floats]]

# Rows at a time, so that the intermediate arrays stay in the cache.
BLOCK = 1 << 14
_CONVERTED = 8 * BLOCK
# Sums are taken around the earlier mean, which keeps their digits unless a block outweighs the
# earlier rows by more than this.
_MOST_GROWTH = 16
# Far from overflow, which is left to Polars' kernels.
_LARGEST = 1e100


class EwmMoments(NamedTuple):
    """After each of some rows. A sum stands in the place of the mean."""

    mean: Floats
    weight: Floats
    # Without a correction for bias.
    variance: Floats
    # The sum of the products of two different values' weights, over the squared weight.
    pairs: Floats


def decays_slowly(decay: float) -> bool:
    return decay ** (2 * BLOCK) * _MOST_GROWTH >= 1


class EwmBlocks:
    """For Float64 with `adjust=True`, and a decay that `decays_slowly`."""

    def __init__(self, kind: str, decay: float, *, ignores_nulls: bool) -> None:
        self._kind, self._decay, self._ignores_nulls = kind, decay, ignores_nulls
        self._growth = decay ** -np.arange(BLOCK + 1.0)

    def decayed(self, moments: EwmMoments, nulls: int) -> EwmMoments:
        factor = 1 if self._ignores_nulls else self._decay**nulls
        if self._kind == "Sum":
            return moments._replace(mean=moments.mean * factor)
        return moments._replace(weight=moments.weight * factor)

    def advance(
        self,
        moments: EwmMoments,
        values: pl.Series,
        on_block: Callable[[slice, EwmMoments], None] | None = None,
    ) -> tuple[int, EwmMoments]:
        """How many rows it can take without losing digits, and the moments after those.

        `on_block` gets the moments after each row, but for their weights.
        """
        done, add_up = 0, _running_sums if on_block else _sums
        for numbers, is_value in _blocks_of(values):
            each, growth = self._after(moments, numbers, is_value, add_up)
            last = EwmMoments(*(column[-1:] for column in each))
            least = max(_MOST_GROWTH, last.weight[0] / _MOST_GROWTH)
            is_outweighed = self._kind != "Sum" and moments.weight[0] < least
            if is_outweighed or not np.abs(last).max() < _LARGEST:
                break
            if on_block:
                on_block(slice(done, done + len(numbers)), each)
            done, moments = done + len(numbers), last._replace(weight=last.weight / growth)
        return done, moments

    @np.errstate(all="ignore")
    def _after(
        self, before: EwmMoments, numbers: Floats, is_value: _Mask | None, add_up: _AddUp
    ) -> tuple[EwmMoments, float]:
        """With the factor by which the last weight is too large."""
        weights = growth = self._growth[1 : len(numbers) + 1]
        if is_value is not None:
            growth = self._growth.take(is_value.cumsum()) if self._ignores_nulls else growth
            weights = growth * is_value
        if self._kind == "Sum":
            sums, _ = add_up(weights * numbers, weights, before.mean[0], 0)
            return before._replace(mean=sums / growth[-len(sums) :]), growth[-1]
        deviations = numbers - before.mean
        weighted, (_, weight, variance, pairs) = weights * deviations, np.ravel(before)
        total, sums = add_up(weights, weighted, weight, 0)
        inverse = 1 / total
        shift = sums * inverse
        after = before._replace(mean=before.mean + shift, weight=total)
        if self._kind != "Mean":
            starts = variance * weight, (1 - 2 * pairs) * weight**2
            squares, same = add_up(weighted * deviations, weights * weights, *starts)
            after = after._replace(
                variance=np.maximum(squares * inverse - shift * shift, 0),
                pairs=0.5 - 0.5 * same * inverse * inverse,
            )
        return after, growth[-1]


def _blocks_of(values: pl.Series) -> Iterator[tuple[Floats, _Mask | None]]:
    """With zeros for nulls. Polars converts several at a time, since its calls take longer."""
    for start in range(0, len(values), _CONVERTED):
        part = values.slice(start, _CONVERTED)
        is_value = part.is_not_null().to_numpy() if part.has_nulls() else None
        numbers = (part if is_value is None else part.fill_null(0.0)).to_numpy()
        for at in range(0, len(part), BLOCK):
            yield numbers[at : at + BLOCK], None if is_value is None else is_value[at : at + BLOCK]


def _running_sums(one: Floats, other: Floats, *starts: float) -> tuple[Floats, Floats]:
    """As one complex sum, which takes no longer than a real one."""
    both = np.empty(len(one), np.complex128)
    both.real, both.imag = one, other
    both[0] += complex(*starts)
    both.cumsum(out=both)
    return both.real, both.imag


def _sums(one: Floats, other: Floats, *starts: float) -> tuple[Floats, Floats]:
    return starts[0] + one.sum(keepdims=True), starts[1] + other.sum(keepdims=True)
