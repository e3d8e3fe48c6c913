"""Splits an aggregation into a partial one on each rank, and a final one that combines them."""

from collections.abc import Callable

import polars as pl

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.aggregate import Aggregation
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.shapes import is_reduction, is_single_constant, parts_of

# The function that, applied to the ranks' results, gives the whole result.
_COMBINED_BY_ITSELF = frozenset(
    """
    Agg.FirstNonNull Agg.LastNonNull Agg.Max Agg.Min Agg.Sum Bitwise.And Bitwise.Or Bitwise.Xor
    Boolean.All Boolean.Any Product
    """.split()  # noqa: SIM905
)
_COUNTS = frozenset({"Agg.Count", "Len", "NullCount"})
_SEES_ORDER = frozenset({"Agg.FirstNonNull", "Agg.LastNonNull", "Product"})
_ORDER_FREE = (_COMBINED_BY_ITSELF - _SEES_ORDER) | _COUNTS | {
    "Agg.Mean", "Agg.Median", "Agg.NUnique", "Agg.Std", "Agg.Var", "Boolean.HasNulls",
    "Boolean.IsEmpty", "Quantile",
}  # fmt: skip
_MICROSECONDS_A_DAY = 86_400_000_000
_WITHIN_FLOAT32 = 1e38


def is_separable(source: Operator, operand: Expression) -> bool:
    """Whether its values are those of each rank's rows, one rank after another."""
    operand = operand.without_alias()
    if operand.operation in ("DropNans", "DropNulls"):
        return is_separable(source, operand.children[0])
    pieces = operand.children if operand.kind == "Filter" else [operand]
    return all(each.columns and probes.is_row_wise(source, each) for each in pieces)


def reduced(part: Expression) -> tuple[Expression, ...]:
    """The operands of a reduction, without the constant that `index_of` looks for."""
    is_search = part.operation == "IndexOf" and part.operands[1].is_constant
    return part.operands[:1] if is_search else part.operands


def observes_order(source: Operator, expression: Expression) -> bool:
    """Whether the order of a group's rows can show in this expression's value."""
    parts, reads_rows = parts_of(source, expression)
    return reads_rows or not all(
        (part.operation in _ORDER_FREE or _is_exact_product(source, part))
        and all(is_single_constant(source, e) or is_separable(source, e) for e in part.operands)
        for part in parts
    )


def _is_exact_product(source: Operator, part: Expression) -> bool:
    """Integers wrap around alike in any order. Floats overflow, and decimals round, by it."""
    return part.operation == "Product" and probes.dtype(source, part).is_integer()


class Decomposer:
    """Splits the aggregations of one operator. Equal partial results are computed once."""

    def __init__(self, source: Operator, *, grouped: bool) -> None:
        self._source = source
        self._grouped = grouped
        self._names: dict[Expression, str] = {}
        self._used: dict[str, pl.Expr] = {}

    def aggregation(self, expression: Expression) -> Aggregation:
        part = expression.without_alias()
        ordered = observes_order(self._source, part)
        self._used = {}
        splits = is_reduction(part) and all(is_separable(self._source, e) for e in reduced(part))
        if not splits or (combine := self._combine(part)) is None:
            return Aggregation(part, ordered)
        dtype = probes.dtype(self._source, part)
        return Aggregation(part, ordered, self._used, combine.cast(dtype))

    def _partial(self, expression: Expression) -> pl.Expr:
        name = self._names.setdefault(expression, helper_name(f"partial_{len(self._names)}"))
        self._used[name] = expression.polars
        return pl.col(name)

    def _of(self, recipe: Callable[[pl.Expr], pl.Expr], operand: Expression) -> pl.Expr:
        return self._partial(Expression.build(recipe, operand))

    def _combine(self, part: Expression) -> pl.Expr | None:
        operation = part.operation
        if operation in _COUNTS:
            return self._partial(part).cast(pl.UInt64).sum()
        operand = part.operands[0]
        dtype = probes.dtype(self._source, operand)
        if operation == "Agg.Sum" and dtype == pl.Boolean:  # A count too, which must not wrap.
            return self._partial(part).cast(pl.UInt64).sum()
        if operation == "Product" and not _is_exact_product(self._source, part):
            return None
        if operation == "Agg.Sum" and dtype == pl.Float16:  # A part may exceed 65,504.
            return self._of(lambda x: x.cast(pl.Float32).sum(), operand).sum()
        if operation == "Agg.First" and operand.without_alias().operation == "DropNulls":
            return self._partial(part).first(ignore_nulls=True)
        if operation in _COMBINED_BY_ITSELF:
            return part.with_children([Expression.of(self._partial(part))]).polars
        if operation in ("Agg.First", "Agg.Last"):
            value = self._partial(part)
            if not self._grouped or not probes.is_row_wise(self._source, operand):
                value = value.filter(self._of(pl.Expr.len, operand) > 0)
            return value.first() if operation == "Agg.First" else value.last()
        if operation == "Agg.Item" and not self._grouped:
            value = self._of(lambda x: x.item(allow_empty=True), operand)
            present = value.filter(self._of(pl.Expr.len, operand) > 0)
            return part.with_children([Expression.of(present)]).polars
        if operation == "IndexOf" and part.operands[1].is_constant:
            length = self._of(pl.Expr.len, operand).cast(pl.UInt64)
            return (length.cum_sum() - length + self._partial(part)).drop_nulls().first()
        if operation == "Boolean.HasNulls":
            return self._partial(part).any()
        if operation == "Boolean.IsEmpty":
            return self._partial(part).all()
        if operation == "Agg.Mean":
            return self._mean(operand, dtype)
        if operation in ("Agg.Std", "Agg.Var") and (dtype.is_numeric() or dtype == pl.Boolean):
            variance = self._variance(operand, ddof=part.options[1])
            return variance.sqrt() if operation == "Agg.Std" else variance
        if operation == "Agg.Implode" and not self._grouped:
            return self._partial(part).explode(empty_as_null=False).implode()
        return None

    def _mean(self, operand: Expression, dtype: pl.DataType) -> pl.Expr | None:
        counts = self._of(pl.Expr.count, operand).cast(pl.UInt64)
        if dtype.is_decimal():  # Its sum could overflow, and its cast is slow.
            total = (self._of(pl.Expr.mean, operand) * counts).sum()
        elif dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean:
            total = self._of(lambda x: x.to_physical().cast(pl.Float64).sum(), operand).sum()
        else:
            return None
        count = counts.sum()
        mean = pl.when(count > 0).then(total / count)
        if not dtype.is_temporal():
            return mean
        return (mean * _MICROSECONDS_A_DAY if dtype == pl.Date else mean).cast(pl.Int64)

    def _variance(self, operand: Expression, ddof: int) -> pl.Expr:
        """From each rank's count, variance and sum.

        What counts is how the ranks' means differ, which rounding hides if they are large. So each
        value is split into its leading bits and the rest, and the two are summed apart.
        """

        def split_up(x: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
            x = x.cast(pl.Float64)
            return _leading_bits(x), x - _leading_bits(x)

        count = self._of(pl.Expr.count, operand).cast(pl.Float64)
        leading = self._of(lambda x: split_up(x)[0].sum(), operand)
        rest = self._of(lambda x: split_up(x)[1].mean(), operand)
        variance = self._of(lambda x: x.cast(pl.Float64).var(ddof=0), operand)
        # Measured from one rank's, so that equal means differ by exactly zero.
        origin = _leading_bits(pl.when(count > 0).then(leading / count)).first(ignore_nulls=True)
        offset = (leading - count * origin) / count + (rest - rest.first(ignore_nulls=True))
        deviation = offset - (count * offset).sum() / count.sum()
        squares = (count * (variance + deviation * deviation)).sum()
        return pl.when(count.sum() > ddof).then(squares / (count.sum() - ddof))


def _leading_bits(value: pl.Expr) -> pl.Expr:
    """The first 24 of a Float64's 53. Up to 2**29 such values of one size add up exactly."""
    bounded = pl.when(value.abs() < _WITHIN_FLOAT32).then(value).otherwise(0.0)
    return bounded.cast(pl.Float32).cast(pl.Float64)
