"""Splits an aggregation into a partial one on each rank, and a final one that combines them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1, variant
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.template import Template, slot
from polars_spmd.streaming.operators.aggregations import Aggregation, Decomposition, Halves
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import moments, probes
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
    "Boolean.IsEmpty", "Correlation", "Entropy", "Kurtosis", "Quantile", "Skew",
}  # fmt: skip
_MICROSECONDS_A_DAY = 86_400_000_000
# Of numbers, these combine alike in a whole table and in a group.
_STACKED = _COUNTS | {
    "Agg.Max", "Agg.Mean", "Agg.Min", "Agg.Std", "Agg.Sum", "Agg.Var", "Correlation", "Kurtosis",
    "Skew",
}  # fmt: skip
_SLOTS = [Expression.column(slot(at)) for at in range(2)]


def is_separable(source: Operator, operand: Expression) -> bool:
    """Whether its values are those of each rank's rows, one rank after another."""
    operand = operand.without_alias()
    if operand.kind == "Column":
        return True
    if operand.operation in ("DropNans", "DropNulls"):
        return is_separable(source, operand.children[0])
    pieces = operand.children if operand.kind == "Filter" else [operand]
    return all(each.columns and probes.is_row_wise(source, each) for each in pieces)


def reduced(part: Expression) -> tuple[Expression, ...]:
    """The operands of a reduction, without the constant that `index_of` looks for."""
    is_search = part.operation == "IndexOf" and part.operands[1].is_constant
    return part.operands[:1] if is_search else part.operands


def _may_split(source: Operator, part: Expression) -> bool:
    if not is_reduction(part):
        return False
    if len(operands := reduced(part)) > 1:  # They are paired by position, so no row may be dropped.
        return all(each.columns and probes.is_row_wise(source, each) for each in operands)
    return all(is_separable(source, each) for each in operands)


def observes_order(source: Operator, expression: Expression) -> bool:
    """Whether the order of a group's rows can show in this expression's value."""
    parts, reads_rows = parts_of(source, expression)
    return reads_rows or not all(
        (part.operation in _ORDER_FREE or _is_exact_product(source, part))
        and all(is_single_constant(source, e) or is_separable(source, e) for e in part.operands)
        and (part.operation != "Correlation" or _may_split(source, part))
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
        self._names: dict[bytes, str] = {}

    def aggregation(self, expression: Expression) -> Aggregation:
        return self.aggregations({"": expression})[""]

    def aggregations(self, expressions: Mapping[str, Expression]) -> dict[str, Aggregation]:
        source = self._source
        parts = [each.without_alias() for each in expressions.values()]
        operands = {part: reduced(part) for part in parts if _may_split(source, part)}
        distinct = list({each: None for its in operands.values() for each in its})
        types = dict(zip(distinct, probes.dtypes(source, distinct), strict=True))
        # Reductions that differ only in which column they read are resolved and split once.
        shapes = {
            part: (
                part.with_children(_SLOTS[: len(its)]),
                tuple(_kind_of(e, types[e]) for e in its),
            )
            for part, its in operands.items()
        }
        examples = {shape: part for part, shape in shapes.items()}
        dtypes = probes.dtypes(source, list(examples.values()))
        split = {
            shape: (self._decomposition(shape[0], part, types, dtype), dtype)
            for (shape, part), dtype in zip(examples.items(), dtypes, strict=True)
        }
        result = {}
        for name, part in zip(expressions, parts, strict=True):
            decomposition, dtype = split[shapes[part]] if part in shapes else (None, pl.Null())
            if decomposition is None:
                by_values = None
                if part.operation == "Agg.NUnique" and (values := part.operands[0].column_name):
                    by_values = values, self._halves(_distinct_counts(), part.operands, dtype)
                result[name] = Aggregation(part, observes_order(source, part), None, by_values)
            else:
                ordered = part.operation not in _ORDER_FREE and part.operation != "Product"
                halves = self._halves(decomposition, operands[part], dtype)
                result[name] = Aggregation(part, ordered, halves)
        return result

    def _decomposition(
        self,
        outline: Expression,
        part: Expression,
        types: Mapping[Expression, pl.DataType],
        dtype: pl.DataType,
    ) -> Decomposition | None:
        if part.operation == "Product" and not dtype.is_integer():
            return None
        operands = (
            _Operand(
                types[each] if _has_mean(types[each]) else pl.Null(),
                each.without_alias().operation == "DropNulls",
                probes.is_row_wise(self._source, each),
            )
            for each in reduced(part)
        )
        return _decomposition(outline, tuple(operands), self._grouped)

    def _halves(
        self, decomposition: Decomposition, operands: Sequence[Expression], dtype: pl.DataType
    ) -> Halves:
        names, encoded = self._names, [each.without_alias().encoded for each in operands]
        partials = [each.filled(encoded) for each in decomposition.partials]
        for each in partials:
            if each not in names:
                names[each] = helper_name(f"partial_{len(names)}")
        return Halves(decomposition, [(names[each], each) for each in partials], dtype)


def _kind_of(operand: Expression, dtype: pl.DataType) -> object:
    """What the type of a reduction depends on: of a column, no more than its type."""
    return operand if operand.column_name is None else dtype


def _has_mean(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean


class _Operand(NamedTuple):
    """All that a decomposition depends on."""

    # Null for the types that are all treated alike.
    dtype: pl.DataType
    drops_nulls: bool
    is_row_wise: bool


@functools.lru_cache(256)
def _decomposition(
    outline: Expression, operands: tuple[_Operand, ...], grouped: bool
) -> Decomposition | None:
    """Of a reduction that has slots for its operands."""
    splitter = _Splitter(outline, operands, grouped)
    if (combine := splitter.combine()) is None:
        return None
    are_numbers = all(each.dtype.is_integer() or each.dtype.is_float() for each in operands)
    partials = [Template(each.polars) for each in splitter.partials]
    return Decomposition(partials, Template(combine), are_numbers and outline.operation in _STACKED)


@functools.cache
def _distinct_counts() -> Decomposition:
    x = pl.col(slot(0))
    return Decomposition([Template(x.n_unique())], Template(x.cast(pl.UInt64).sum()), stacks=False)


class _Splitter:
    def __init__(self, outline: Expression, operands: Sequence[_Operand], grouped: bool) -> None:
        self._part, self._operands, self._grouped = outline, operands, grouped
        self.partials: dict[Expression, int] = {}

    def _partial(self, value: pl.Expr) -> pl.Expr:
        return pl.col(slot(self.partials.setdefault(Expression.of(value), len(self.partials))))

    def combine(self) -> pl.Expr | None:
        part, operation, partial = self._part, self._part.operation, self._partial
        if operation in _COUNTS:
            return partial(part.polars).cast(pl.UInt64).sum()
        x, (dtype, drops_nulls, is_row_wise) = pl.col(slot(0)), self._operands[0]
        if operation == "Agg.Sum" and dtype == pl.Boolean:  # A count too, which must not wrap.
            return partial(part.polars).cast(pl.UInt64).sum()
        if operation == "Agg.Sum" and dtype == pl.Float16:  # A part may exceed 65,504.
            return partial(x.cast(pl.Float32).sum()).sum()
        if operation == "Agg.First" and drops_nulls:
            return partial(part.polars).first(ignore_nulls=True)
        if operation in _COMBINED_BY_ITSELF:
            return part.with_children([Expression.of(partial(part.polars))]).polars
        if operation in ("Agg.First", "Agg.Last"):
            value = partial(part.polars)
            if not self._grouped or not is_row_wise:
                value = value.filter(partial(x.len()) > 0)
            return value.first() if operation == "Agg.First" else value.last()
        if operation == "Agg.Item" and not self._grouped:
            present = partial(x.item(allow_empty=True)).filter(partial(x.len()) > 0)
            return part.with_children([Expression.of(present)]).polars
        if operation == "IndexOf" and part.operands[1].is_constant:
            length = partial(x.len()).cast(pl.UInt64)
            return (length.cum_sum() - length + partial(part.polars)).drop_nulls().first()
        if operation == "Boolean.HasNulls":
            return partial(part.polars).any()
        if operation == "Boolean.IsEmpty":
            return partial(part.polars).all()
        if operation == "Agg.Mean":
            return self._mean(x, dtype)
        if operation == "Agg.Implode" and not self._grouped:
            return partial(part.polars).explode(empty_as_null=False).implode()
        if operation == "StringExpr.ConcatVertical" and not self._grouped:
            count = x.count() if part.options["ignore_nulls"] else x.len()
            texts = partial(part.polars).filter(partial(count) > 0)
            return part.with_children([Expression.of(texts)]).polars
        if operation == "Boolean.IsSorted" and not self._grouped:
            return self._is_sorted(x)
        if all(each.dtype.is_numeric() or each.dtype == pl.Boolean for each in self._operands):
            return self._moment(x, dtype)
        return None

    def _is_sorted(self, x: pl.Expr) -> pl.Expr:
        """Each rank's rows are, and so are all ranks' first and last rows."""
        ends = self._partial(x.head(1).append(x.tail(1)).implode()).explode(empty_as_null=False)
        options = self._part.options
        choices = ([False, True] if flag is None else [flag] for flag in options.values())
        orders = (dict(zip(options, each, strict=True)) for each in itertools.product(*choices))
        return pl.any_horizontal(
            self._partial(x.is_sorted(**order)).all() & ends.is_sorted(**order) for order in orders
        )

    def _mean(self, x: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
        if not _has_mean(dtype):
            return None
        counts = self._partial(x.count()).cast(pl.UInt64)
        if dtype.is_decimal():  # Its sum could overflow, and its cast is slow.
            total = (self._partial(x.mean()) * counts).sum()
        else:
            numbers = x.to_physical() if dtype.is_temporal() else x
            total = self._partial(numbers.cast(pl.Float64).sum()).sum()
        count = counts.sum()
        mean = pl.when(count > 0).then(total / count)
        if not dtype.is_temporal():
            return mean
        return (mean * _MICROSECONDS_A_DAY if dtype == pl.Date else mean).cast(pl.Int64)

    def _moment(self, x: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
        operation, options = self._part.operation, self._part.options
        if operation in ("Agg.Std", "Agg.Var"):
            variance = moments.Moments(self._partial, x, dtype).variance(ddof=options[1])
            return variance.sqrt() if operation == "Agg.Std" else variance
        if operation in ("Skew", "Kurtosis"):
            of_x = moments.Moments(self._partial, x, dtype)
            if operation == "Skew":
                return of_x.skew(bias=options)
            return of_x.kurtosis(fisher=options[0], bias=options[1])
        if operation == "Entropy" and not self._grouped:
            return moments.entropy(self._partial, x, **options)
        if operation != "Correlation":
            return None
        method, ddof = variant(options["method"])
        if method not in ("Pearson", "Covariance"):
            return None
        y, y_type = pl.col(slot(1)), self._operands[1].dtype
        if IS_POLARS_1 and dtype != y_type and {dtype, y_type} & {pl.Float16, pl.Float32}:
            return None  # Its result does not have the type that it declares.
        of_x, of_y = moments.paired(self._partial, x, y, dtype, y_type)
        return of_x.correlation(of_y) if method == "Pearson" else of_x.covariance(of_y, ddof)
