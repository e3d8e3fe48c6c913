"""Functions for which a small summary stands for all rows before a stretch, or after it.

It is a parallel prefix scan: ranks summarise their rows, all-gather the summaries and merge them.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import polars as pl

from polars_spmd.common.schemas import frame_of
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.exchange.range_shuffle import Sorted
from polars_spmd.streaming.memory.tables import MaterializedTable, joined
from polars_spmd.streaming.operators.base import AddsColumns, assigned, columns_of
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_S = TypeVar("_S")


class PrefixFunction(Generic[_S]):
    """How an expression on columns is computed stretch by stretch. `None` summarises no rows."""

    # Whether `values` needs the summary of the later rows.
    looks_ahead = False

    def __init__(self, expression: Expression, dtype: pl.DataType) -> None:
        """`dtype` is that of the result."""
        self.expression, self.dtype = expression, dtype

    @property
    def no_values(self) -> pl.Series:
        return pl.Series(dtype=self.dtype)

    def working_bytes(self, height: int) -> int:
        """What it needs for so many rows, if that is far more than its operands and result."""
        return 0

    def operands(self, rows: pl.DataFrame) -> list[pl.Series]:
        return [rows.get_column(each.fields) for each in self.expression.operands]

    def plain(self, *operands: pl.Series) -> pl.Series:
        """What Polars makes of these operands alone."""
        columns = frame_of(each.alias(str(at)) for at, each in enumerate(operands))
        return columns.select(self.expression.on_columns(*columns.columns).polars).to_series()

    def summary(self, *operands: pl.Series) -> _S | None:
        """Of at least one row."""
        return None

    def merge(self, earlier: _S, later: _S) -> _S:
        raise NotImplementedError

    def values(self, before: _S | None, after: _S | None, *operands: pl.Series) -> pl.Series:
        """The result for a stretch of at least one row."""
        raise NotImplementedError

    def merged(self, earlier: _S | None, later: _S | None) -> _S | None:
        if earlier is None or later is None:
            return later if earlier is None else earlier
        return self.merge(earlier, later)


def scanned(
    context: ExecutionContext,
    exchange: Exchange,
    table: MaterializedTable,
    functions: Mapping[str, PrefixFunction[Any]],
    *,
    keeps_rows: bool,
) -> MaterializedTable:
    """Collective. The functions' results, with `keeps_rows` beside the table's other columns."""
    extra_bytes = max(each.working_bytes(table.height) for each in functions.values())
    stretches = Stretches(context, [table], extra_bytes=extra_bytes)
    read = table.select(sorted(columns_of(each.expression for each in functions.values())))

    def summaries(span: range) -> list[Any]:
        context.pause()
        rows = read.slice(span).read()
        is_last = context.rank == context.size - 1 and span == stretches.spans[-1]
        return [
            each.summary(*each.operands(rows))
            if span and (each.looks_ahead or not is_last)
            else None
            for each in functions.values()
        ]

    with context.recorder.computing(None):
        own = [*map(summaries, stretches.spans)]
    by_rank = context.allgather(exchange, own)
    first = sum(map(len, by_rank[: context.rank]))
    by_function = zip(*itertools.chain(*by_rank), strict=True)
    around = [
        dict(zip(stretches.spans, _around(function, each, first, len(own)), strict=True))
        for function, each in zip(functions.values(), by_function, strict=True)
    ]

    def results(span: range) -> pl.DataFrame:
        rows, columns = table.slice(span).read(), []
        for (name, function), others in zip(functions.items(), around, strict=True):
            context.pause()
            operands = function.operands(rows)
            values = function.values(*others[span], *operands) if span else function.no_values
            columns.append(values.alias(name))
        kept = [each for each in rows if keeps_rows and each.name not in functions]
        return frame_of([*kept, *columns])

    with context.recorder.computing(None):
        return stretches.map(results)


def _around(
    function: PrefixFunction[_S], summaries: Sequence[_S | None], first: int, count: int
) -> Iterable[tuple[_S | None, _S | None]]:
    """For `count` stretches from the `first` on: the summaries of what lies before and after."""
    before = [*itertools.accumulate([None, *summaries[: first + count - 1]], function.merged)]
    after: list[_S | None] = [None] * count
    if function.looks_ahead:
        backward = [None, *summaries[:first:-1]]
        after = [*itertools.accumulate(backward, lambda b, a: function.merged(a, b))][::-1]
    return zip(before[first:], after, strict=False)


def ends_of(values: pl.Series) -> pl.Series:
    """The first and the last, which stand for sorted values in a check of the whole order."""
    return pl.concat([values.head(1), values.tail(1)], rechunk=True)


@dataclass(eq=False, repr=False)
class PrefixScan(AddsColumns):
    """Adds the results of prefix functions, which take the rows in the order of `by` if given."""

    function: Callable[[Expression, pl.DataType], PrefixFunction[Any]]
    by: str | None = None

    def describe(self) -> str:
        return f"prefix scan {assigned(self.outputs)}"

    def strategies(self) -> Strategies:
        if self.by is None:
            return {}
        schema = self.inputs[0].schema
        by_time = Sorted([SortKey(self.by)], schema, stable=True, keeps_order=self.ordered)
        return {"in place": [None], "sorted": [by_time]}

    def declare(self, exchanges: Exchanges) -> None:
        if self.by is not None:
            self._ends = exchanges.add(Kind.ALL_GATHER, f"whether {self.by} is sorted")
        self._summaries = exchanges.add(Kind.ALL_GATHER, "a summary of each rank's rows")

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        inputs[0] = context.hold(inputs[0])
        keys = context.table(inputs[0]).select([str(self.by)])
        is_sorted, own = True, []
        for span in Stretches(context, [keys]).spans:
            values = keys.slice(span).read().to_series().drop_nulls()
            is_sorted = is_sorted and values.is_sorted()
            own.append(ends_of(values).to_frame())
        verdicts, ends = zip(*context.allgather(self._ends, (is_sorted, joined(own))), strict=True)
        return "in place" if all(verdicts) and joined(ends).to_series().is_sorted() else "sorted"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        functions = {name: self.function(e, self.schema[name]) for name, e in self.outputs.items()}
        return inputs[0].then(scanned(context, self._summaries, table, functions, keeps_rows=True))
