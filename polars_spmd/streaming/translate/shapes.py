"""Finds the length of an expression's result, and its outermost parts that are not row-wise."""

import enum
from collections.abc import Callable

import polars as pl

from polars_spmd.common.polars_compat import variant
from polars_spmd.common.text import expression_text
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes


class Shape(enum.IntEnum):
    """The length of an expression's result. A row-wise function has its operands' largest."""

    SCALAR = 0
    ROWS = 1
    OWN_LENGTH = 2


_REDUCTIONS = frozenset(
    """
    ApproxNUnique ApproxQuantile ArgMax ArgMin Bitwise.And Bitwise.Or Bitwise.Xor Boolean.All
    Boolean.Any Boolean.HasNulls Boolean.IsEmpty Boolean.IsSorted Correlation Entropy IndexOf
    Kurtosis Len MaxBy MinBy NullCount Product Quantile Skew StringExpr.ConcatVertical
    """.split()  # noqa: SIM905
)
_SAME_LENGTH = frozenset(
    """
    Bin Boolean.IsDuplicated Boolean.IsFirstDistinct Boolean.IsLastDistinct Boolean.IsUnique
    CumCount CumMax CumMin CumProd CumSum Diff.Ignore EwmMean EwmMeanBy EwmStd EwmSum EwmSumBy
    EwmVar FillNullWithStrategy.Backward FillNullWithStrategy.Forward FillNullWithStrategy.Max
    FillNullWithStrategy.Mean FillNullWithStrategy.Min InterpolateBy PctChange PeakMax PeakMin QCut
    RLEID Rank RollingExpr RollingExprBy Shift ShiftAndFill StringExpr.Strptime
    """.split()  # noqa: SIM905
)


def is_reduction(part: Expression) -> bool:
    if part.kind == "Gather":
        return bool(part.fields["returns_scalar"])
    return part.kind == "Agg" or part.operation in _REDUCTIONS


def keeps_length(part: Expression) -> bool:
    """Whether the result is as long as the first operand."""
    if part.kind == "Eval":
        return variant(part.fields["variant"])[0] == "Cumulative"
    return part.operation in _SAME_LENGTH or part.operation.startswith("Interpolate.")


def pairs_rows(part: Expression) -> bool:
    """Whether it takes the values of two operands row by row, and the earlier rows' too."""
    is_rolling_pair = part.operation == "RollingExpr" and len(part.operands) == 2
    return is_rolling_pair or part.operation in ("EwmMeanBy", "EwmSumBy", "InterpolateBy")


def first_row_number(part: Expression) -> int | None:
    """The `n` of `pl.int_range(n, pl.len() + n)`."""
    if part.operation != "Range.IntRange" or part.options["step"] != 1:
        return None
    start, stop = part.children
    terms = stop.children if stop.operation == "Plus" else (stop,)
    added = [each for each in terms if each.kind != "Len"]
    if len(terms) - len(added) != 1 or any(each.kind != "Literal" for each in (start, *added)):
        return None
    first = probes.constant(start)
    if type(first) is not int:
        return None
    return first if first == (probes.constant(added[0]) if added else 0) else None


def is_repeated_for_each_row(part: Expression) -> bool:
    """Whether it is `pl.repeat(constant, pl.len())`."""
    if part.operation != "Repeat":
        return False
    value, count = part.children
    is_literal = all(each.kind == "Cast" or probes.is_single_literal(each) for each in value.walk())
    return count.kind == "Len" and is_literal


def split(
    source: Operator,
    expression: Expression,
    replace: Callable[[Expression], Expression],
    *,
    once: bool = False,
) -> Expression:
    """Pass the outermost parts that are not row-wise through `replace`.

    With `once`, so is a UDF or random function of values that may then be repeated in many rows.
    """
    if probes.is_row_wise(source, expression):
        return expression
    if once and expression.may_vary and shape_of(source, expression) is not Shape.ROWS:
        return replace(expression)
    if expression.operation == "Boolean.IsIn":  # Of a flat column, it hides a reduction.
        values, members = expression.children
        if not isinstance(probes.dtype(source, members), pl.List | pl.Array):
            members = Expression.build(pl.Expr.implode, members)
            expression = expression.with_children([values, members])
    if expression.kind == "StructEval" and (fields := _on_the_table(source, expression)):
        outer = split(source, expression.operands[0], replace, once=once)
        return expression.with_children(
            [outer, *(split(source, e, replace, once=once) for e in fields)]
        )
    by_row = probes.row_wise_operands(source, expression)
    if by_row is None:
        return replace(expression)
    operands = zip(expression.operands, by_row, strict=True)
    return expression.with_children(
        [split(source, each, replace, once=once) if varies else each for each, varies in operands]
    )


def _on_the_table(source: Operator, node: Expression) -> list[Expression] | None:
    """The new fields of `struct.with_fields` as expressions on the table, if some need that."""
    (struct,) = node.operands
    if probes.row_wise_operands(source, node) or not struct.is_repeatable:
        return None
    parts = (part for each in node.evaluations for part in each.walk())
    names = [part.fields for part in parts if part.kind == "Field"]
    known = [[each.name] for each in getattr(probes.dtype(source, struct), "fields", ())]
    if shape_of(source, struct) is not Shape.ROWS or not all(each in known for each in names):
        return None
    return [each.with_fields_of(struct) for each in node.evaluations]


def parts_of(source: Operator, expression: Expression) -> tuple[list[Expression], bool]:
    """The outermost parts that are not row-wise, and whether the rest reads a column."""
    parts = []

    def note(part: Expression) -> Expression:
        parts.append(part)
        return Expression("Len")  # Anything without columns.

    return parts, bool(split(source, expression, note).columns)


def shape_of(source: Operator, expression: Expression) -> Shape:
    key = "shape", *[source.schema.get(name) for name in expression.columns]
    shape: Shape | None = expression.analyses.get(key)
    if shape is None:
        parts, reads_rows = parts_of(source, expression)
        shapes = [_shape_of_part(source, part) for part in parts]
        shape = expression.analyses[key] = max(
            [*shapes, Shape.ROWS if reads_rows else Shape.SCALAR]
        )
    return shape


def is_single_constant(source: Operator, expression: Expression) -> bool:
    """Unlike a Series or a range, which reads no column either."""
    return expression.is_constant and shape_of(source, expression) is Shape.SCALAR


def has_constant_arguments(source: Operator, part: Expression) -> bool:
    return all(is_single_constant(source, argument) for argument in part.operands[1:])


def require_constant_arguments(source: Operator, part: Expression) -> None:
    if not has_constant_arguments(source, part):
        raise Unsupported(f"{function_name(part)} has an argument that is not a single constant")


def _shape_of_part(source: Operator, part: Expression) -> Shape:
    if is_reduction(part):
        return Shape.SCALAR
    if part.kind in ("Over", "Rolling"):
        return Shape.OWN_LENGTH if part.fields.get("mapping") == "Explode" else Shape.ROWS
    if first_row_number(part) is not None or is_repeated_for_each_row(part):
        return Shape.ROWS
    if part.operation == "RollingExprBy" and shape_of(source, part.operands[1]) is Shape.ROWS:
        return Shape.ROWS
    columns = part.operands[: 2 if pairs_rows(part) else 1]
    if keeps_length(part) and all(shape_of(source, each) is Shape.ROWS for each in columns):
        return Shape.ROWS
    return Shape.OWN_LENGTH


def function_name(part: Expression) -> str:
    """For the reason of a fallback."""
    if part.kind == "AnonymousFunction":
        return "a Python function that is not marked is_elementwise"
    text = expression_text(str(part))
    return text if len(text) <= 120 else f"{text[:50]} ... {text[-65:]}"
