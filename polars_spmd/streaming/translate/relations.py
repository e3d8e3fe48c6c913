"""Translates expressions with a length of their own, such as `x.filter(...)`, into tables."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import index_type
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Union
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.fallback import OnRoot
from polars_spmd.streaming.operators.positional import Reverse, RowIndex, Slice
from polars_spmd.streaming.operators.rowwise import EachRow, Filter, Project
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.partials import Decomposer
from polars_spmd.streaming.translate.shapes import (
    Shape,
    function_name,
    keeps_length,
    require_constant_arguments,
    shape_of,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator

_ANY_OPERAND = Expression.column("")

# They pick or arrange rows without looking at the first operand, so many columns go together.
_POSITIONAL = frozenset({"Filter", "GatherEvery", "Reverse", "Slice", "SortBy"})


def tables(
    evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]
) -> list[Operator]:
    """Tables that between them hold each part under its name."""
    batches: defaultdict[Expression, dict[str, Expression]] = defaultdict(dict)
    for name, part in parts.items():
        goes_together = part.operation in _POSITIONAL and (
            shape_of(source, part.operands[0]) is Shape.ROWS
        )
        batches[part.with_children([_ANY_OPERAND]) if goes_together else part][name] = part
    return [_table(evaluator, source, batch) for batch in batches.values()]


def _table(evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]) -> Operator:
    part = next(iter(parts.values()))
    schema = probes.schema(source, parts)
    if part.may_vary and probes.row_wise_operands(source, part):
        return applied(evaluator, source, next(iter(parts)), part)
    if part.kind == "StructEval":
        raise Unsupported(f"{function_name(part)} needs all rows at once")
    if not part.reads_rows or all(shape_of(source, e) is Shape.SCALAR for e in part.operands):
        return _from_scalars(evaluator, source, next(iter(parts)), part)
    if part.operation == "Append":
        pieces = [_selected(evaluator, source, each, schema) for each in part.operands]
        return Union(pieces)
    if part.kind == "Gather":
        return gathered(evaluator, source, next(iter(parts)), part)
    if part.operation not in _TRANSLATORS and not keeps_length(part):
        raise Unsupported(f"{function_name(part)} needs all rows at once")

    by = part.operands[1:] if part.kind in ("Filter", "SortBy") else ()
    operands = [*(each.operands[0] for each in parts.values()), *by]
    table, names = evaluator.columns(source, operands, keep_rows=False)
    if keeps_length(part):
        require_constant_arguments(source, part)
        return _selected(
            evaluator, table, part.with_children([Expression.column(names[0])]), schema
        )
    # Under names of their own, as the operator may change one and still need another.
    values = dict(zip(parts, names, strict=False))
    keys = {evaluator.new_name(): name for name in names[len(parts) :]}
    renamed = values | keys
    table = Project(table, {new: table.schema[old] for new, old in renamed.items()}, {}, renamed)
    result = _TRANSLATORS[part.operation](
        _Operands(evaluator, table, part, next(iter(values)), [*keys])
    )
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


def _selected(
    evaluator: "Evaluator", source: Operator, expression: Expression, schema: dict[str, pl.DataType]
) -> Operator:
    ((name, dtype),) = schema.items()
    table, (value,) = evaluator.evaluate(source, [expression], keep_rows=False)
    return Project(table, schema, {name: value.cast(dtype)})


def _from_scalars(
    evaluator: "Evaluator", source: Operator, name: str, part: Expression
) -> Operator:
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


@dataclass(frozen=True)
class _Operands:
    """A part whose first operand is the column `values` of `table`, and its others `keys`."""

    evaluator: "Evaluator"
    table: Operator
    part: Expression
    values: str
    keys: Sequence[str]

    def indexed(self) -> tuple[Operator, str]:
        index = self.evaluator.new_name()
        return RowIndex(self.table, index), index

    def replaced(self, table: Operator, value: pl.Expr) -> Operator:
        computed = {self.values: Expression.of(value)}
        return Project(table, probes.schema(table, computed), computed)


def _each_row(on: _Operands) -> Operator:
    outputs = {on.values: on.part.with_children([Expression.column(on.values)])}
    expression = outputs[on.values].polars
    schema = probes.schema(on.table, outputs)
    return EachRow(on.table, schema, function_name(on.part), lambda rows: rows.select(expression))


def _slice(on: _Operands) -> Operator:
    offset, length = on.part.children[1:]
    count = None if probes.constant(length) is None else probes.integer(length)
    if count is not None and count < 0:
        raise Unsupported("its slice has a negative length")
    return Slice(on.table, probes.integer(offset), count)


def _gather_every(on: _Operands) -> Operator:
    step, offset = on.part.options["n"], on.part.options["offset"]
    if step == 0:
        raise Unsupported("gather_every has a step of zero")
    table, index = on.indexed()
    position = pl.col(index).cast(pl.Int64) - offset
    return Filter(table, [Expression.of((position >= 0) & (position % step == 0))])


def _sort(on: _Operands) -> Operator:
    options = on.part.fields["options"]
    key = SortKey(on.values, options["descending"], options["nulls_last"])
    return Sort(on.table, [key], stable=True)


def _sort_by(on: _Operands) -> Operator:
    options = on.part.fields["sort_options"]
    return Sort(on.table, sort_keys(on.keys, options), stable=True)


def sort_keys(names: Sequence[str], options: dict[str, list[bool]]) -> list[SortKey]:
    flags = [options["descending"], options["nulls_last"]]
    flags = [each * len(names) if len(each) == 1 else each for each in flags]
    if any(len(each) != len(names) for each in flags):
        raise Unsupported("its sort options do not match its keys")
    return [SortKey(*key) for key in zip(names, *flags, strict=True)]


def _arg_sort(on: _Operands) -> Operator:
    table, index = on.indexed()
    key = SortKey(on.values, on.part.options["descending"], on.part.options["nulls_last"])
    return on.replaced(Sort(table, [key], stable=True), pl.col(index))


def _arg_where(on: _Operands) -> Operator:
    table, index = on.indexed()
    return on.replaced(Filter(table, [Expression.column(on.values)]), pl.col(index))


def _arg_unique(on: _Operands) -> Operator:
    table, index = on.indexed()
    return on.replaced(Distinct(table, [on.values], "first", maintain_order=True), pl.col(index))


def _top_k(on: _Operands) -> Operator:
    key = SortKey(on.values, descending=not on.part.options["descending"], nulls_last=True)
    count = probes.integer(on.part.children[1])
    if count < 0:
        raise Unsupported("its k is negative")
    return Slice(Sort(on.table, [key], stable=False), 0, count)


def _counted(on: _Operands, *, maintain_order: bool) -> tuple[Operator, str]:
    count = on.evaluator.new_name()
    length = Decomposer(on.table, grouped=True).aggregation(Expression("Len"))
    schema = on.table.schema | {count: index_type()}
    counts = Aggregate(
        on.table, [on.values], {count: length}, schema, maintain_order=maintain_order
    )
    return counts, count


def _unique_counts(on: _Operands) -> Operator:
    table, count = _counted(on, maintain_order=True)
    return on.replaced(table, pl.col(count))


def _value_counts(on: _Operands) -> Operator:
    options = on.part.options
    table, count = _counted(on, maintain_order=options["sort"])
    if options["sort"]:
        table = Sort(table, [SortKey(count, descending=True)], stable=True)
    if options["normalize"]:
        fraction = Expression.of(pl.col(count) / pl.col(count).cast(pl.UInt64).sum())
        table, (count,) = on.evaluator.columns(table, [fraction])
    field = on.part.operands[0].polars.meta.output_name()
    pair = pl.struct(pl.col(on.values).alias(field), pl.col(count).alias(options["name"]))
    return on.replaced(table, pair)


def _mode(on: _Operands) -> Operator:
    table, count = _counted(on, maintain_order=on.part.options["maintain_order"])
    is_most = Expression.of(pl.col(count) == pl.col(count).max())
    return Filter(*on.evaluator.evaluate(table, [is_most], keep_rows=True))


_TRANSLATORS: dict[str, Callable[[_Operands], Operator]] = {
    "ArgSort": _arg_sort,
    "ArgUnique": _arg_unique,
    "ArgWhere": _arg_where,
    "ArrayExpr.Explode": _each_row,
    "DropNans": _each_row,
    "DropNulls": _each_row,
    "Explode": _each_row,
    "Filter": lambda on: Filter(on.table, [Expression.column(on.keys[0])]),
    "GatherEvery": _gather_every,
    "Mode": _mode,
    "Rechunk": lambda on: on.table,
    "Reverse": lambda on: Reverse(on.table),
    "Slice": _slice,
    "Sort": _sort,
    "SortBy": _sort_by,
    "TopK": _top_k,
    "Unique": lambda on: Distinct(on.table, [on.values], "first", maintain_order=on.part.options),
    "UniqueCounts": _unique_counts,
    "ValueCounts": _value_counts,
}
