"""Translates functions with a length of their own, whose operands are columns of one table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import Schema, index_type
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator, named
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.histogram import Histogram
from polars_spmd.streaming.operators.positional import Reverse, RowIndex, Slice
from polars_spmd.streaming.operators.reshape import Reshape
from polars_spmd.streaming.operators.rowwise import EachRow, Filter, Project
from polars_spmd.streaming.operators.run_lengths import RunLengths
from polars_spmd.streaming.operators.sample import RandomRows
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.partials import Decomposer
from polars_spmd.streaming.translate.shapes import function_name

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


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
class Operands:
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
        (outputs, schema), label = self._outputs(), function_name(self.part)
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
        flags = self.part.options["descending"]
        descending = [not each for each in (flags if self.keys else [flags])]
        keys = sort_keys(
            self.keys or [self.values], {"descending": descending, "nulls_last": [True]}
        )
        count = probes.integer(self.part.children[1])
        if count < 0:
            raise Unsupported("its k is negative")
        return Slice(Sort(self.table, keys, stable=False), 0, count)

    def diff_without_nulls(self) -> Operator:
        distance = probes.integer(self.part.children[1])
        table, (name,) = self.evaluator.columns(
            self.table, [Expression.of(column(self.values).diff(distance))]
        )
        if distance < 0:  # The nulls are at the end.
            table = RowIndex(table, index := self.evaluator.new_name())
            has_partner = pl.col(index).cast(pl.Int64) - distance < pl.len()
            table = Filter(*self.evaluator.evaluate(table, [Expression.of(has_partner)]))
        return self._replaced(Slice(table, max(distance, 0), None), pl.col(name))

    def _outputs(self) -> tuple[dict[str, Expression], Schema]:
        outputs = {self.values: self.part.on_columns(self.values)}
        return outputs, probes.schema(self.table, outputs)

    def hist(self) -> Operator:
        if not all(each.is_constant for each in self.part.operands[1:]):
            raise Unsupported(f"the bins of {function_name(self.part)} are not constants")
        return Histogram(self.table, *self._outputs())

    def rle(self) -> Operator:
        return RunLengths(self.table, *self._outputs())

    def sample(self) -> Operator:
        return RandomRows(self.table, self.part, *map(probes.constant, self.part.operands[1:]))

    def reshape(self) -> Operator:
        # Polars stores each size plus one.
        shape = [-1 if each == "Infer" else each["Specified"] - 1 for each in self.part.options]
        if min(shape[1:], default=1) < 1:
            raise Unsupported(f"{function_name(self.part)} makes arrays without a fixed width")
        table = self.table
        if isinstance(table.schema[self.values], pl.List | pl.Array):
            flat = Expression.of(column(self.values).reshape((-1,)))
            table = replace(self, part=flat).each_row()
        return Reshape(table, self._outputs()[1], shape)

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


TRANSLATORS: dict[str, Callable[[Operands], Operator]] = {
    "ArgSort": Operands.arg_sort,
    "ArgUnique": Operands.arg_unique,
    "ArgWhere": Operands.arg_where,
    "ArrayExpr.Explode": Operands.each_row,
    "Diff.Drop": Operands.diff_without_nulls,
    "DropNans": Operands.each_row,
    "DropNulls": Operands.each_row,
    "Explode": Operands.each_row,
    "Filter": lambda on: Filter(on.table, [Expression.column(on.keys[0])]),
    "GatherEvery": Operands.gather_every,
    "Hist": Operands.hist,
    "Mode": Operands.mode,
    "RLE": Operands.rle,
    "Random": Operands.sample,
    "Rechunk": lambda on: on.table,
    "Reshape": Operands.reshape,
    "Reverse": lambda on: Reverse(on.table),
    "Slice": Operands.slice,
    "Sort": lambda on: sorted_by(on.table, on.values, on.part.fields["options"]),
    "SortBy": Operands.sort_by,
    "TopK": Operands.top_k,
    "TopKBy": Operands.top_k,
    "Unique": lambda on: Distinct(on.table, [on.values], "first", maintain_order=on.part.options),
    "UniqueCounts": Operands.unique_counts,
    "ValueCounts": Operands.value_counts,
}
