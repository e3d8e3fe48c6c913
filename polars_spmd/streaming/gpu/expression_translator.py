"""Restricts cudf-polars' translator to the expressions that give Polars' answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any

import polars as pl
from cudf_polars import Translator
from cudf_polars.containers import DataFrame, DataType
from cudf_polars.dsl import expr
from cudf_polars.dsl.expressions.base import ExecutionContext
from pylibcudf.binaryop import BinaryOperator

from polars_spmd.streaming.gpu.calls import ExpressionCall, read_call
from polars_spmd.streaming.gpu.conditions import Condition, Differs, InRange
from polars_spmd.streaming.gpu.equivalence import conditions_of, is_summable, members

# The column that a guard checks.
VALUE = "value"
BOOLEAN = DataType(pl.Boolean())


class ExpressionTranslator(Translator):  # type: ignore[misc]
    """Translates expressions for cuDF, with guards on operands and corrections to some calls.

    For an expression that may give another answer than Polars, it adds a `Differs` to `errors`.
    """

    def __init__(self, visitor: Any, engine: pl.GPUEngine) -> None:
        super().__init__(visitor, engine)
        # The calls whose operands are being translated, innermost last.
        self._callers: list[tuple[ExpressionCall, list[Condition]]] = []

    def translate_expr(self, *, n: int, **options: Any) -> expr.Expr:
        if not self._callers:
            in_groups = self._expr_context is not ExecutionContext.FRAME
            root = read_call(self.visitor, n, "groups" if in_groups else "table")
            return self._translated(root, options)
        caller, conditions = self._callers[-1]
        call = next((each for each in caller.operands if each.number == n), None)
        if call is None:  # The caller is of a kind that has no rule.
            return super().translate_expr(n=n, **options)
        is_haystack = caller.name == "BooleanFunction.IsIn" and call is caller.operands[1]
        if is_haystack and (values := members(call)) is not None:
            # cuDF would infer a type from the Python values.
            return expr.LiteralColumn(DataType(values.dtype), values)
        operand = self._translated(call, options)
        for condition in conditions:
            if condition.operand.number == n:
                operand = guarded(operand, condition)
        return _as_operand(operand, caller)

    @contextmanager
    def operands_of(self, call: ExpressionCall) -> Iterator[None]:
        refusal = None
        try:
            conditions = conditions_of(call)
        except Differs as error:
            refusal, conditions = error, []
        self._callers.append((call, conditions))
        try:
            yield
        finally:
            self._callers.pop()
        # Only now, so that cuDF's own reason comes first.
        if refusal is not None:
            self.errors.append(refusal)

    def _translated(self, call: ExpressionCall, options: dict[str, Any]) -> expr.Expr:
        with self.operands_of(call):
            if call.name == "Agg.last_non_null" and call.context == "table":
                translated = self._last_non_null(call, options["schema"])
            else:
                translated = super().translate_expr(n=call.number, **options)
        return translated if self.errors else _corrected(translated, call)

    def _last_non_null(self, call: ExpressionCall, schema: Any) -> expr.Expr:
        """cuDF lacks it, and it is what a rank hands on for `cum_sum` or a forward fill."""
        operand = self.translate_expr(n=call.operands[0].number, schema=schema)
        present = expr.UnaryFunction(operand.dtype, "drop_nulls", (), operand)
        return expr.Agg(operand.dtype, "last", None, ExecutionContext.FRAME, present)


def _as_operand(operand: expr.Expr, caller: ExpressionCall) -> expr.Expr:
    if caller.context == "table":
        return operand
    kind = operand.dtype.polars_type
    if caller.name == "Agg.sum" and is_summable(kind):
        # Inside a larger expression, cuDF's sum of a group of nulls is null.
        return _or_zero(operand)
    is_moment = caller.name in ("Agg.mean", "Agg.std", "Agg.var")
    # cuDF adds up a group in its own type, in which integers overflow and Float32 stalls.
    return _widened(operand) if is_moment and (kind.is_integer() or kind == pl.Float32) else operand


def _widened(values: expr.Expr) -> expr.Expr:
    return expr.Cast(DataType(pl.Float64()), True, values)


def _corrected(translated: expr.Expr, call: ExpressionCall) -> expr.Expr:
    dtype, on_table = translated.dtype, call.context == "table"
    match call.name:
        case "Literal" if isinstance(call.value, datetime) and call.value.microsecond:
            # cuDF makes a scalar from the seconds as a float.
            return expr.LiteralColumn(dtype, pl.Series([call.value], dtype=call.dtype))
        case "set_sorted":
            return translated.children[0]
        case "Agg.n_unique" if on_table:  # Null for no rows.
            return _or_zero(translated)
        case "Agg.last" | "Agg.last_non_null" if on_table:
            # This copies it. Some functions misread the nulls of a slice that starts after row 0.
            return expr.UnaryFunction(dtype, "reverse", (), translated)
        case "Agg.sum" if not on_table and call.dtype == pl.Float32:
            wide = _widened(translated.children[0])
            total = expr.Agg(wide.dtype, "sum", translated.options, translated.context, wide)
            return expr.Cast(dtype, True, total)
        case "Agg.std" | "Agg.var" if not on_table:
            # cuDF's hash aggregation subtracts sums of squares, which loses digits. Asked for a
            # group's first value too, it sorts instead, and then measures from the mean.
            (operand,) = translated.children
            first = expr.Agg(operand.dtype, "first_non_null", None, translated.context, operand)
            is_null = expr.BooleanFunction.Name.IsNull
            is_empty = expr.BooleanFunction(BOOLEAN, is_null, (), first)
            return expr.Ternary(dtype, is_empty, expr.Literal(dtype, None), translated)
    return translated


def _or_zero(values: expr.Expr) -> expr.Expr:
    return expr.UnaryFunction(values.dtype, "fill_null", (), values, _literal(values.dtype, 0))


class Guard(expr.Expr):  # type: ignore[misc]
    """A cuDF expression that gives its operand, or raises `Differs` if a value is unsafe."""

    _non_child = ("dtype", "is_met", "reason")

    def __init__(self, dtype: DataType, is_met: expr.Expr, reason: str, operand: expr.Expr) -> None:
        """`is_met` reduces the column `VALUE` to one Boolean."""
        self.dtype = dtype
        self.is_met = is_met
        self.reason = reason
        self.children = (operand,)
        self.is_pointwise = True

    def do_evaluate(self, df: DataFrame, *, context: Any = ExecutionContext.FRAME) -> Any:
        column = self.children[0].evaluate(df, context=context)
        answer = self.is_met.evaluate(DataFrame([column.rename(VALUE)], stream=df.stream))
        if not answer.obj_scalar(stream=df.stream).to_py(stream=df.stream):
            raise Differs(self.reason)
        return column


def guarded(operand: expr.Expr, condition: Condition) -> Guard:
    value = expr.Col(operand.dtype, VALUE)
    holds = _is_in_range(value, condition) if isinstance(condition, InRange) else _is_ascii(value)
    ignores_nulls = (True,)
    is_met = expr.BooleanFunction(BOOLEAN, expr.BooleanFunction.Name.All, ignores_nulls, holds)
    return Guard(operand.dtype, is_met, condition.reason, operand)


def _literal(dtype: DataType, physical: float) -> expr.Literal:
    kind = dtype.polars_type
    if kind.is_decimal():  # From text, which no decimal context rounds.
        return expr.Literal(dtype, Decimal(f"{int(physical)}E-{kind.scale}"))
    number = float if kind.is_float() else bool if kind == pl.Boolean else int
    return expr.Literal(dtype, number(physical))


def _is_in_range(value: expr.Expr, bounds: InRange) -> expr.Expr:
    kind = value.dtype.polars_type
    if kind.is_temporal() or kind == pl.Float32:
        value = expr.Cast(DataType(pl.Float64() if kind.is_float() else pl.Int64()), True, value)
    low, high = _literal(value.dtype, bounds.low), _literal(value.dtype, bounds.high)
    above = expr.BinOp(BOOLEAN, BinaryOperator.GREATER_EQUAL, value, low)
    below = expr.BinOp(BOOLEAN, BinaryOperator.LESS_EQUAL, value, high)
    return expr.BinOp(BOOLEAN, BinaryOperator.LOGICAL_AND, above, below)


def _is_ascii(value: expr.Expr) -> expr.Expr:
    names = expr.StringFunction.Name
    lengths = (
        expr.StringFunction(DataType(pl.UInt32()), name, (), value)
        for name in (names.LenBytes, names.LenChars)
    )
    return expr.BinOp(BOOLEAN, BinaryOperator.EQUAL, *lengths)
