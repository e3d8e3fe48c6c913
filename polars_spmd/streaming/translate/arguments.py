"""Translates a function whose arguments are values of the whole table, such as `head(len // 2)`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.arguments import WithArguments
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.translate.shapes import (
    Shape,
    function_name,
    is_single_constant,
    shape_of,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


def computed(
    evaluator: "Evaluator",
    source: Operator,
    name: str,
    part: Expression,
    build: Callable[[Operator, Expression], Operator],
    operand: str,
) -> Operator:
    """`build` gets a table of the column `operand`, and `part` on it with constant arguments."""
    values, *arguments = part.operands
    if any(shape_of(source, each) is not Shape.SCALAR for each in arguments):
        raise Unsupported(f"{function_name(part)} has an argument that is not a single value")
    unknown = {evaluator.new_name(): e for e in arguments if not is_single_constant(source, e)}
    table, row = (_selected(evaluator, source, each) for each in ({operand: values}, unknown))
    columns = {each: Expression.column(new) for new, each in unknown.items()}
    operands = [Expression.column(operand), *(columns.get(each, each) for each in arguments)]
    return WithArguments(table, row, name, part.with_children(operands), lambda e: build(table, e))


def _selected(evaluator: "Evaluator", source: Operator, outputs: dict[str, Expression]) -> Operator:
    table, names = evaluator.columns(source, [*outputs.values()], keep_rows=False)
    return Project.renaming(table, dict(zip(outputs, names, strict=True)))
