"""Checks on the GPU, while a plan runs, that an operand's values meet a `Condition`."""

from decimal import Decimal
from typing import Any

import polars as pl
from cudf_polars.containers import DataFrame, DataType
from cudf_polars.dsl import expr
from cudf_polars.dsl.expressions.base import ExecutionContext
from pylibcudf.binaryop import BinaryOperator

from polars_spmd.streaming.gpu.conditions import Condition, Differs, InRange

VALUE = "value"
_BOOLEAN = DataType(pl.Boolean())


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
    is_met = expr.BooleanFunction(_BOOLEAN, expr.BooleanFunction.Name.All, ignores_nulls, holds)
    return Guard(operand.dtype, is_met, condition.reason, operand)


def literal(dtype: DataType, physical: float) -> expr.Literal:
    kind = dtype.polars_type
    if kind.is_decimal():  # From text, which no decimal context rounds.
        return expr.Literal(dtype, Decimal(f"{int(physical)}E-{kind.scale}"))
    number = float if kind.is_float() else bool if kind == pl.Boolean else int
    return expr.Literal(dtype, number(physical))


def _is_in_range(value: expr.Expr, bounds: InRange) -> expr.Expr:
    kind = value.dtype.polars_type
    if kind.is_temporal() or kind == pl.Float32:
        value = expr.Cast(DataType(pl.Float64() if kind.is_float() else pl.Int64()), True, value)
    return expr.BinOp(
        _BOOLEAN,
        BinaryOperator.LOGICAL_AND,
        expr.BinOp(_BOOLEAN, BinaryOperator.GREATER_EQUAL, value, literal(value.dtype, bounds.low)),
        expr.BinOp(_BOOLEAN, BinaryOperator.LESS_EQUAL, value, literal(value.dtype, bounds.high)),
    )


def _is_ascii(value: expr.Expr) -> expr.Expr:
    names = expr.StringFunction.Name
    lengths = (
        expr.StringFunction(DataType(pl.UInt32()), name, (), value)
        for name in (names.LenBytes, names.LenChars)
    )
    return expr.BinOp(_BOOLEAN, BinaryOperator.EQUAL, *lengths)
