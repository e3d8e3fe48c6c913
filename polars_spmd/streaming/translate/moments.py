"""Merges the ranks' variances, covariances and higher moments, by the formulas of Chan and Pébay.

Each rank's moments are about its own mean, so that no large sums of powers cancel.
"""

import math
import sys
from collections.abc import Callable

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1

# Notes a reduction that each rank computes, and gives the column of their results.
Partial = Callable[[pl.Expr], pl.Expr]

_EPSILON = sys.float_info.epsilon
# Float64 has enough bits to spare that a sum of these hardly rounds.
_NARROW = (
    pl.Boolean, pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32, pl.Float16, pl.Float32,
)  # fmt: skip


class Moments:
    """Of the values `x`. All but `total` have a row for each rank."""

    def __init__(
        self, partial: Partial, x: pl.Expr, dtype: pl.DataType, count: pl.Expr | None = None
    ) -> None:
        self._partial = partial
        self._x, self._dtype = x, dtype
        self.values = x.cast(pl.Float64)
        self.count = partial(x.count() if count is None else count).cast(pl.Float64)
        self.total = self.count.sum()
        self.deviation = self._deviation()

    def _deviation(self) -> pl.Expr:
        """How far each rank's mean lies from that of all values."""
        count = self.count
        sums = self._partial(self.values.sum())
        rounded = sums / count - sums.sum() / self.total
        if self._dtype in _NARROW:
            return rounded
        # Rounding hides how large means differ. So each value is split into its leading bits and
        # the rest, and the two are summed apart.
        leading = self._partial(_leading_bits(self.values).sum())
        rest = self._partial((self.values - _leading_bits(self.values)).mean())
        # Measured from one rank's, so that equal means differ by exactly zero.
        origin = _leading_bits(pl.when(count > 0).then(leading / count)).first(ignore_nulls=True)
        offset = (leading - count * origin) / count + (rest - rest.first(ignore_nulls=True))
        exact = offset - (count * offset).sum() / self.total
        return exact.fill_nan(rounded)  # Values beyond Float32 have no such leading bits.

    def _variances(self) -> pl.Expr:
        """Null for a rank without values, which every sum then leaves out."""
        if self._dtype == pl.Float32:  # It saves a cast, and unlike a variance it cannot overflow.
            return self._partial(self._x.std(ddof=0)).cast(pl.Float64).pow(2)
        return self._partial(self.values.var(ddof=0))

    def _squares(self) -> pl.Expr:
        return (self.count * (self._variances() + self.deviation.pow(2))).sum()

    def variance(self, ddof: int) -> pl.Expr:
        return pl.when(self.total > ddof).then(self._squares() / (self.total - ddof))

    def _standardized(self, moment: pl.Expr, power: float) -> pl.Expr:
        """NaN where Polars takes the values for constant."""
        variance = self._squares() / self.total
        mean = self._partial(self.values.sum()).sum() / self.total
        is_constant = variance <= (mean * _EPSILON).pow(2)
        return pl.when(is_constant).then(math.nan).otherwise(moment / variance.pow(power))

    def _own(self, standardized: pl.Expr, power: float) -> pl.Expr:
        """Each rank's higher moment. That of equal values is NaN if standardized, and else zero."""
        scale = self._variances().pow(power)
        return self._partial(standardized).fill_nan(0) * scale

    def skew(self, *, bias: bool) -> pl.Expr:
        n, d = self.total, self.deviation
        cubes = self._own(self.values.skew(), 1.5) + d * (3 * self._variances() + d.pow(2))
        value = self._standardized((self.count * cubes).sum() / n, 1.5)
        if bias:
            return pl.when(n > 0).then(value)
        return pl.when(n > 2).then(value * (n * (n - 1)).sqrt() / (n - 2))

    def kurtosis(self, *, fisher: bool, bias: bool) -> pl.Expr:
        n, d = self.total, self.deviation
        third = self._own(self.values.skew(), 1.5)
        fourth = self._own(self.values.kurtosis(fisher=False), 2)
        powers = fourth + d * (4 * third + d * (6 * self._variances() + d.pow(2)))
        value = self._standardized((self.count * powers).sum() / n, 2)
        if not bias:
            value = (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * value - 3 * (n - 1)) + 3
        return pl.when(n > (0 if bias else 3)).then(value - 3 if fisher else value)

    def _products(self, other: "Moments") -> pl.Expr:
        own = self._partial(pl.cov(self.values, other.values, ddof=0))
        return (self.count * (own + self.deviation * other.deviation)).sum()

    def covariance(self, other: "Moments", ddof: int) -> pl.Expr:
        return pl.when(self.total > ddof).then(self._products(other) / (self.total - ddof))

    def correlation(self, other: "Moments") -> pl.Expr:
        # In Polars 1.44, `cov` and `var` of equal values are different rounding errors.
        ours, theirs = (e._products(e) if IS_POLARS_1 else e._squares() for e in (self, other))
        spread = (ours * theirs).sqrt()
        ratio = pl.when(spread > 0).then(self._products(other) / spread).otherwise(float("nan"))
        return pl.when(self.total > 0).then(ratio)


def paired(
    partial: Partial, x: pl.Expr, y: pl.Expr, x_type: pl.DataType, y_type: pl.DataType
) -> tuple[Moments, Moments]:
    """The moments of two columns, in the rows where neither is null."""
    x, y = pl.when(y.is_not_null()).then(x), pl.when(x.is_not_null()).then(y)
    return Moments(partial, x, x_type), Moments(partial, y, y_type, x.count())


def entropy(partial: Partial, x: pl.Expr, base: float, normalize: bool) -> pl.Expr:
    """From two sums, as that of the weights can be taken out of the logarithm."""
    x = x.cast(pl.Float64)
    if not IS_POLARS_1:
        total, terms = partial(x.sum()).sum(), partial(x.x_log_y(x, base=base).sum()).sum()
        return total.log(base) - terms / total if normalize else -terms
    # Polars 1.44 lets the signs of negative weights cancel, and gives zero for one row or no value.
    size = x.abs() if normalize else x
    total, terms = partial(size.sum()).sum(), partial((size * size.log(base)).sum()).sum()
    has_both_signs = (partial(x.min()).min() < 0) & (partial(x.max()).max() > 0)
    value = pl.when(has_both_signs).then(math.nan).otherwise(total.log(base) - terms / total)
    is_trivial = (partial(x.len()).cast(pl.UInt64).sum() == 1) | (partial(x.count()).max() == 0)
    return pl.when(is_trivial).then(0.0).otherwise(value if normalize else -terms)


def _leading_bits(value: pl.Expr) -> pl.Expr:
    """The first 24 of a Float64's 53. Up to 2**29 such values of one size add up exactly."""
    return value.cast(pl.Float32).cast(pl.Float64)
