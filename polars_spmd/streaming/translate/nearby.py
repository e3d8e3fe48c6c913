"""Translates the functions that read a fixed number of rows before or after each row."""

from typing import TYPE_CHECKING, Any

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.neighbours import NearbyRows
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.translate import arguments, probes

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator

# Their second operand is the number of rows.
SHIFTS = ("Shift", "ShiftAndFill", "Diff.Ignore", "PctChange")


def by_arguments(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """The one column of a shift whose arguments are values of the whole table."""

    def build(table: Operator, given: Expression) -> Operator:
        return with_nearby_rows(table, {name: given})

    values = arguments.computed(evaluator, source, name, part, build, evaluator.new_name())
    return Project.keeping(values, [name])


def with_nearby_rows(table: Operator, outputs: dict[str, Expression]) -> Operator:
    before, after = zip(*map(_reach, outputs.values()), strict=True)
    return NearbyRows(table, outputs, probes.schema(table, outputs), max(before), max(after))


def _reach(part: Expression) -> tuple[int, int]:
    """How many rows before and after its own a value can depend on."""
    if part.operation in SHIFTS:
        is_null = probes.constant(part.children[1]) is None  # Then so is the result.
        distance = 0 if is_null else probes.integer(part.children[1])
        return max(distance, 0), max(-distance, 0)
    if part.operation == "FillNullWithStrategy.Backward":
        return 0, part.options
    if part.operation == "FillNullWithStrategy.Forward":
        return part.options, 0
    if part.operation == "RollingExpr":
        options: dict[str, Any] = part.options["options"]
        return options["window_size"], options["window_size"] if options["center"] else 0
    assert part.operation in ("PeakMax", "PeakMin")
    return 1, 1
