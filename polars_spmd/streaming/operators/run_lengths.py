"""`rle` and `rle_id`. A run of equal values may span any number of ranks."""

import functools
from typing import NamedTuple

import polars as pl

from polars_spmd.common.schemas import Schema, only
from polars_spmd.streaming.dsl.batch_steps import visiting
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import with_only
from polars_spmd.streaming.operators.base import AddsColumns, Operator, assigned, named
from polars_spmd.streaming.operators.prefix_scan import PrefixFunction, scanned
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.row_counts import check_count


class _RunSummary(NamedTuple):
    # Single values.
    first: pl.Series
    last: pl.Series
    runs: int
    # Only `rle` needs it.
    first_length: int = 0


def _is_one_run(last: pl.Series, first: pl.Series) -> bool:
    return bool(pl.concat([last.tail(1), first.head(1)], rechunk=True).rle_id()[1] == 0)


def _merged(earlier: _RunSummary, later: _RunSummary) -> _RunSummary:
    goes_on, first_length = _is_one_run(earlier.last, later.first), earlier.first_length
    if goes_on and earlier.runs == 1:
        first_length += later.first_length
    runs = earlier.runs + later.runs - goes_on
    return _RunSummary(earlier.first, later.last, runs, first_length)


class _WholeRuns(PrefixFunction[_RunSummary]):
    """Its operand is this rank's runs. One that goes on belongs to the stretch where it begins."""

    looks_ahead = True

    def merge(self, earlier: _RunSummary, later: _RunSummary) -> _RunSummary:
        return _merged(earlier, later)

    def summary(self, *operands: pl.Series) -> _RunSummary:
        lengths, values = operands[0].struct.unnest()
        return _RunSummary(values.gather([0]), values.gather([-1]), len(values), lengths[0])

    def values(
        self, before: _RunSummary | None, after: _RunSummary | None, *operands: pl.Series
    ) -> pl.Series:
        (runs,) = operands
        lengths, values = runs.struct.unnest()
        if before and _is_one_run(before.last, values):
            runs = runs.slice(1)
        if runs.is_empty() or not after or not _is_one_run(values, after.first):
            return runs
        check_count(length := lengths[-1] + after.first_length, "the length of a run")
        longer = (
            pl.Series(lengths.name, [length], lengths.dtype).to_frame().hstack([values.tail(1)])
        )
        return runs.head(-1).append(longer.to_struct())


class RunNumbers(AddsColumns):
    """`rle_id` of columns."""

    def describe(self) -> str:
        return f"prefix scan {assigned(self.outputs)}"

    def declare(self, exchanges: Exchanges) -> None:
        self._ends = exchanges.add(Kind.ALL_GATHER, "each rank's first and last run")

    def narrow(self, needed: set[str]) -> list[set[str]]:
        """Operands that nothing else reads are not held."""
        reads = super().narrow(needed)
        if self.outputs:
            self.schema = only(self.schema, needed)
        return reads

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return super().apply(*frames).select(map(column, self.schema))

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        store, own = BatchStore(context.workspace), dict[str, _RunSummary]()

        def keep(batch: pl.DataFrame) -> None:
            for name, each in self.outputs.items() if batch.height else ():
                values = batch.get_column(each.operands[0].fields)
                first = own[name].first if name in own else values.gather([0])
                own[name] = _RunSummary(first, values.gather([-1]), batch[name][-1] + 1)
            store.add(0, with_only(batch, [*self.schema]))

        context.stream(partition.then(super().apply(partition.frame)), keep)
        table = store.take(like=self.apply(partition.frame))
        earlier = [*filter(None, context.allgather(self._ends, own)[: context.rank])]
        result = partition.then(table).with_keys_renamed({name: name for name in self.schema})
        if not (own and earlier):
            return result
        numbers = []
        for name, summary in own.items():
            runs = functools.reduce(_merged, [*(each[name] for each in earlier), summary]).runs
            check_count(runs - 1, "rle_id()")
            numbers.append(column(name) + pl.lit(runs - summary.runs, self.schema[name]))
        return result.then(result.frame.with_columns(numbers))


class RunLengths(Operator):
    """The table of one `rle` of a column."""

    def __init__(self, source: Operator, outputs: dict[str, Expression], schema: Schema) -> None:
        super().__init__([source], schema)
        self._outputs = outputs

    def describe(self) -> str:
        return f"prefix scan {assigned(self._outputs)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        # Polars panics on a batch of several chunks.
        return visiting(frames[0], pl.DataFrame.rechunk).select(named(self._outputs))

    def declare(self, exchanges: Exchanges) -> None:
        self._ends = exchanges.add(Kind.ALL_GATHER, "each rank's first and last run")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        own = context.table(inputs[0].then(self.apply(inputs[0].frame)))
        functions = {
            name: _WholeRuns(each.on_columns(name), self.schema[name])
            for name, each in self._outputs.items()
        }
        runs = scanned(context, self._ends, own, functions, keeps_rows=False)
        return inputs[0].then(runs).without_keys()
