"""Translates expressions with a length of their own, such as `x.filter(...)`, into tables."""

from collections import defaultdict
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Union, Zip
from polars_spmd.streaming.operators.fallback import OnRoot
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.search_sorted import SearchSorted
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.translate import arguments, nearby, over, probes, shapes
from polars_spmd.streaming.translate.operands import TRANSLATORS, Operands
from polars_spmd.streaming.translate.shapes import Shape, function_name, shape_of

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator

# They pick or arrange rows without looking at the first operand, so many columns go together.
_POSITIONAL = frozenset({"Filter", "GatherEvery", "Random", "Reverse", "Slice", "SortBy"})
# From this operand on, they have keys for the rows of the first.
_KEYS = {"Filter": 1, "SortBy": 1, "TopKBy": 2}


def tables(
    evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]
) -> list[Operator]:
    """Tables that between them hold each part under its name."""
    batches: defaultdict[Expression, dict[str, Expression]] = defaultdict(dict)
    for name, part in parts.items():
        is_positional = part.operation in _POSITIONAL and not _has_computed_arguments(source, part)
        goes_together = is_positional and shape_of(source, part.operands[0]) is Shape.ROWS
        batches[part.on_columns("") if goes_together else part][name] = part
    return [_table(evaluator, source, batch) for batch in batches.values()]


def _has_computed_arguments(source: Operator, part: Expression) -> bool:
    may_have = part.operation in ("Random", "Slice")
    return may_have and not shapes.has_constant_arguments(source, part)


def _table(evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]) -> Operator:
    name, part = next(iter(parts.items()))
    schema = probes.schema(source, parts)
    if part.may_vary and probes.row_wise_operands(source, part):
        return applied(evaluator, source, name, part)
    if part.kind == "StructEval":
        raise Unsupported(f"{function_name(part)} needs all rows at once")
    if part.kind == "Over":
        return over.exploded(evaluator, source, name, part)
    if not part.reads_rows or all(shape_of(source, e) is Shape.SCALAR for e in part.operands):
        return _of_scalars(evaluator, source, name, part)
    if part.operation in ("Append", "ConcatExpr"):
        return Union([_selected(evaluator, source, each, schema) for each in part.operands])
    if part.operation == "ExtendConstant":
        added = Expression.build(pl.repeat, *part.operands[1:]).cast(schema[name], strict=False)
        pieces = part.operands[0], added
        return Union([_selected(evaluator, source, each, schema) for each in pieces])
    if part.operation == "SearchSorted":
        return _search_sorted(evaluator, source, name, part)
    if _has_computed_arguments(source, part):

        def build(table: Operator, given: Expression) -> Operator:
            return TRANSLATORS[part.operation](Operands(evaluator, table, given, name, []))

        return arguments.computed(evaluator, source, name, part, build, name)
    if part.kind == "Gather":
        return gathered(evaluator, source, name, part)
    if part.operation not in TRANSLATORS and not shapes.keeps_length(part):
        raise Unsupported(f"{function_name(part)} needs all rows at once")

    if part.operation in nearby.SHIFTS and not shapes.has_constant_arguments(source, part):
        return nearby.by_arguments(evaluator, source, name, part)
    if shapes.pairs_rows(part):
        return _paired(evaluator, source, name, part)
    by = part.operands[_KEYS.get(part.operation, len(part.operands)) :]
    operands = [*(each.operands[0] for each in parts.values()), *by]
    table, names = evaluator.columns(source, operands, keep_rows=False)
    if shapes.keeps_length(part):
        shapes.require_constant_arguments(source, part)
        return _selected(evaluator, table, part.on_columns(names[0]), schema)
    # Under names of their own, as the operator may change one and still need another.
    keys = [evaluator.new_name() for _ in by]
    table = Project.renaming(table, dict(zip([*parts, *keys], names, strict=True)))
    result = TRANSLATORS[part.operation](Operands(evaluator, table, part, name, keys))
    return Project(result, schema)


def applied(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """A row-wise function on a table that is as long as its operands."""
    table, operands = evaluator.evaluate(source, part.operands, keep_rows=False)
    return Project(table, probes.schema(source, {name: part}), {name: part.with_children(operands)})


def gathered(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    values, positions = (
        _selected(evaluator, source, each, probes.schema(source, {name: each}))
        for each in part.operands
    )
    if not positions.schema[name].is_integer():
        raise Unsupported(f"{function_name(part)} has positions that are not integers")
    return Take(values, positions, null_beyond_end=part.fields["null_on_oob"])


def _paired(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    if any(shape_of(source, each) is Shape.SCALAR for each in part.operands):
        raise Unsupported(f"{function_name(part)} pairs a column with a single value")
    operands = {evaluator.new_name(): each for each in part.operands}
    sides = [
        _selected(evaluator, source, e, probes.schema(source, {n: e})) for n, e in operands.items()
    ]
    repeats = part.operation == "RollingExpr" and not IS_POLARS_1
    table = Zip(sides, "repeat single rows" if repeats else "equal")
    return _selected(
        evaluator, table, part.on_columns(*operands), probes.schema(source, {name: part})
    )


def _search_sorted(
    evaluator: "Evaluator", source: Operator, name: str, part: Expression
) -> Operator:
    values, elements = part.operands
    dtypes = probes.dtypes(source, part.operands)
    if any(each.is_nested() for each in dtypes):
        raise Unsupported(f"{function_name(part)} searches nested values")
    # A literal stays one, as its type may depend on the column's.
    is_literal = shapes.is_single_constant(source, elements)
    if not is_literal and all(each.is_numeric() for each in dtypes):
        dtypes = [probes.dtype(source, Expression.build(pl.coalesce, values, elements))] * 2
    names = evaluator.new_name(), evaluator.new_name()
    inputs = [
        _selected(evaluator, source, each, {new: dtype})
        for each, new, dtype in zip(part.operands, names, dtypes, strict=True)
    ]
    search = part.on_columns(*names[: 1 if is_literal else 2])
    return SearchSorted(inputs[0], inputs[1], search, probes.schema(source, {name: part}))


def _selected(
    evaluator: "Evaluator", source: Operator, expression: Expression, schema: dict[str, pl.DataType]
) -> Operator:
    ((name, dtype),) = schema.items()
    table, (value,) = evaluator.evaluate(source, [expression], keep_rows=False)
    return Project(table, schema, {name: value.cast(dtype)})


def _of_scalars(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """A Series, or something like `int_range(x.min(), x.max())`: no rows have to move."""
    schema = probes.schema(source, {name: part})
    label = function_name(part)
    if not part.reads_rows:
        return OnRoot([], schema, label, lambda: pl.LazyFrame().select(part.polars.alias(name)))
    varying = [each for each in part.operands if each.reads_rows]
    row, names = evaluator.columns(source, varying, keep_rows=False)
    values = {
        each: Expression.of(column(name).first().alias(probes.output_name(source, each)))
        for each, name in zip(varying, names, strict=True)
    }
    result = part.with_children([values.get(each, each) for each in part.operands]).polars
    return OnRoot([row], schema, label, lambda rows: rows.select(result.alias(name)))
