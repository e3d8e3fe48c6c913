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
from polars_spmd.streaming.operators.base import Operator, named
from polars_spmd.streaming.operators.concat import Union
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.fallback import OnRoot
from polars_spmd.streaming.operators.positional import Reverse, RowIndex, Slice
from polars_spmd.streaming.operators.rowwise import EachRow, Filter, Project
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.translate import probes, shapes
from polars_spmd.streaming.translate.partials import Decomposer
from polars_spmd.streaming.translate.shapes import Shape, function_name, shape_of

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator

# They pick or arrange rows without looking at the first operand, so many columns go together.
_POSITIONAL = frozenset({"Filter", "GatherEvery", "Reverse", "Slice", "SortBy"})


def tables(
    evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]
) -> list[Operator]:
    """Tables that between them hold each part under its name."""
    batches: defaultdict[Expression, dict[str, Expression]] = defaultdict(dict)
    for name, part in parts.items():
        is_positional = part.operation in _POSITIONAL
        goes_together = is_positional and shape_of(source, part.operands[0]) is Shape.ROWS
        batches[part.on_columns("") if goes_together else part][name] = part
    return [_table(evaluator, source, batch) for batch in batches.values()]


def _table(evaluator: "Evaluator", source: Operator, parts: dict[str, Expression]) -> Operator:
    name, part = next(iter(parts.items()))
    schema = probes.schema(source, parts)
    if part.may_vary and probes.row_wise_operands(source, part):
        return applied(evaluator, source, name, part)
    if part.kind == "StructEval":
        raise Unsupported(f"{function_name(part)} needs all rows at once")
    if not part.reads_rows or all(shape_of(source, e) is Shape.SCALAR for e in part.operands):
        return _of_scalars(evaluator, source, name, part)
    if part.operation == "Append":
        return Union([_selected(evaluator, source, each, schema) for each in part.operands])
    if part.kind == "Gather":
        return gathered(evaluator, source, name, part)
    if part.operation not in _TRANSLATORS and not shapes.keeps_length(part):
        raise Unsupported(f"{function_name(part)} needs all rows at once")

    by = part.operands[1:] if part.kind in ("Filter", "SortBy") else ()
    operands = [*(each.operands[0] for each in parts.values()), *by]
    table, names = evaluator.columns(source, operands, keep_rows=False)
    if shapes.keeps_length(part):
        shapes.require_constant_arguments(source, part)
        return _selected(evaluator, table, part.on_columns(names[0]), schema)
    # Under names of their own, as the operator may change one and still need another.
    keys = [evaluator.new_name() for _ in by]
    renamed = dict(zip([*parts, *keys], names, strict=True))
    table = Project(table, {new: table.schema[old] for new, old in renamed.items()}, {}, renamed)
    result = _TRANSLATORS[part.operation](_Operands(evaluator, table, part, name, keys))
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


def sorted_by(table: Operator, name: str, options: dict[str, bool]) -> Operator:
    """A stable sort by one column, with Polars' `SortOptions`."""
    return Sort(table, [SortKey(name, options["descending"], options["nulls_last"])], stable=True)


def sort_keys(names: Sequence[str], options: dict[str, list[bool]]) -> list[SortKey]:
    flags = [options["descending"], options["nulls_last"]]
    flags = [each * len(names) if len(each) == 1 else each for each in flags]
    if any(len(each) != len(names) for each in flags):
        raise Unsupported("its sort options do not match its keys")
    return [SortKey(*key) for key in zip(names, *flags, strict=True)]


@dataclass(frozen=True)
class _Operands:
    """Translates a part whose operands are columns of `table`: `values`, and then `keys`."""

    evaluator: "Evaluator"
    table: Operator
    part: Expression
    values: str
    keys: Sequence[str]

    def _indexed(self) -> tuple[Operator, str]:
        index = self.evaluator.new_name()
        return RowIndex(self.table, index), index

    def _replaced(self, table: Operator, value: pl.Expr) -> Operator:
        computed = {self.values: Expression.of(value)}
        return Project(table, probes.schema(table, computed), computed)

    def each_row(self) -> Operator:
        outputs = {self.values: self.part.on_columns(self.values)}
        schema, label = probes.schema(self.table, outputs), function_name(self.part)
        return EachRow(self.table, schema, label, lambda rows: rows.select(named(outputs)))

    def slice(self) -> Operator:
        offset, length = self.part.children[1:]
        count = None if probes.constant(length) is None else probes.integer(length)
        if count is not None and count < 0:
            raise Unsupported("its slice has a negative length")
        return Slice(self.table, probes.integer(offset), count)

    def gather_every(self) -> Operator:
        step, offset = self.part.options["n"], self.part.options["offset"]
        if step == 0:
            raise Unsupported("gather_every has a step of zero")
        table, index = self._indexed()
        position = pl.col(index).cast(pl.Int64) - offset
        return Filter(table, [Expression.of((position >= 0) & (position % step == 0))])

    def sort_by(self) -> Operator:
        return Sort(self.table, sort_keys(self.keys, self.part.fields["sort_options"]), stable=True)

    def arg_sort(self) -> Operator:
        table, index = self._indexed()
        return self._replaced(sorted_by(table, self.values, self.part.options), pl.col(index))

    def arg_where(self) -> Operator:
        table, index = self._indexed()
        return self._replaced(Filter(table, [Expression.column(self.values)]), pl.col(index))

    def arg_unique(self) -> Operator:
        table, index = self._indexed()
        firsts = Distinct(table, [self.values], "first", maintain_order=True)
        return self._replaced(firsts, pl.col(index))

    def top_k(self) -> Operator:
        key = SortKey(self.values, descending=not self.part.options["descending"], nulls_last=True)
        count = probes.integer(self.part.children[1])
        if count < 0:
            raise Unsupported("its k is negative")
        return Slice(Sort(self.table, [key], stable=False), 0, count)

    def _counted(self, *, ordered: bool) -> tuple[Operator, str]:
        count = self.evaluator.new_name()
        length = Decomposer(self.table, grouped=True).aggregation(Expression("Len"))
        schema = self.table.schema | {count: index_type()}
        keys = [self.values]
        return Aggregate(self.table, keys, {count: length}, schema, maintain_order=ordered), count

    def unique_counts(self) -> Operator:
        table, count = self._counted(ordered=True)
        return self._replaced(table, pl.col(count))

    def value_counts(self) -> Operator:
        options = self.part.options
        table, count = self._counted(ordered=options["sort"])
        if options["sort"]:
            table = Sort(table, [SortKey(count, descending=True)], stable=True)
        if options["normalize"]:
            fraction = Expression.of(pl.col(count) / pl.col(count).cast(pl.UInt64).sum())
            table, (count,) = self.evaluator.columns(table, [fraction])
        field = self.part.operands[0].polars.meta.output_name()
        pair = pl.struct(pl.col(self.values).alias(field), pl.col(count).alias(options["name"]))
        return self._replaced(table, pair)

    def mode(self) -> Operator:
        table, count = self._counted(ordered=self.part.options["maintain_order"])
        is_most = Expression.of(pl.col(count) == pl.col(count).max())
        return Filter(*self.evaluator.evaluate(table, [is_most]))


_TRANSLATORS: dict[str, Callable[[_Operands], Operator]] = {
    "ArgSort": _Operands.arg_sort,
    "ArgUnique": _Operands.arg_unique,
    "ArgWhere": _Operands.arg_where,
    "ArrayExpr.Explode": _Operands.each_row,
    "DropNans": _Operands.each_row,
    "DropNulls": _Operands.each_row,
    "Explode": _Operands.each_row,
    "Filter": lambda on: Filter(on.table, [Expression.column(on.keys[0])]),
    "GatherEvery": _Operands.gather_every,
    "Mode": _Operands.mode,
    "Rechunk": lambda on: on.table,
    "Reverse": lambda on: Reverse(on.table),
    "Slice": _Operands.slice,
    "Sort": lambda on: sorted_by(on.table, on.values, on.part.fields["options"]),
    "SortBy": _Operands.sort_by,
    "TopK": _Operands.top_k,
    "Unique": lambda on: Distinct(on.table, [on.values], "first", maintain_order=on.part.options),
    "UniqueCounts": _Operands.unique_counts,
    "ValueCounts": _Operands.value_counts,
}
