"""`rle` and `rle_id`. A run of equal values may span any number of ranks."""

from typing import NamedTuple

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.batch_steps import visiting
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import Operator, assigned, named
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
    first_length: int


def _is_one_run(last: pl.Series, first: pl.Series) -> bool:
    return bool(pl.concat([last.tail(1), first.head(1)], rechunk=True).rle_id()[1] == 0)


class RunNumbers(PrefixFunction[_RunSummary]):
    """`rle_id`."""

    def summary(self, *operands: pl.Series) -> _RunSummary:
        (values,) = operands
        runs, first_length = 1, len(values)
        if len(values) > 1 and (changes := values.slice(1).ne_missing(values.head(-1))).any():
            runs, first_length = 1 + int(changes.sum()), 1 + (changes.arg_max() or 0)
        return _RunSummary(values.gather([0]), values.gather([-1]), runs, first_length)

    def merge(self, earlier: _RunSummary, later: _RunSummary) -> _RunSummary:
        goes_on, first_length = _is_one_run(earlier.last, later.first), earlier.first_length
        if goes_on and earlier.runs == 1:
            first_length += later.first_length
        return _RunSummary(
            earlier.first, later.last, earlier.runs + later.runs - goes_on, first_length
        )

    def values(
        self, before: _RunSummary | None, after: _RunSummary | None, *operands: pl.Series
    ) -> pl.Series:
        numbers = self.plain(*operands)
        if before is None:
            return numbers
        offset = before.runs - _is_one_run(before.last, *operands)
        check_count(offset + numbers[-1], "rle_id()")
        return numbers + pl.Series([offset], dtype=self.dtype)


class _WholeRuns(RunNumbers):
    """`rle`. A run belongs to the stretch in which it begins."""

    looks_ahead = True

    def values(
        self, before: _RunSummary | None, after: _RunSummary | None, *operands: pl.Series
    ) -> pl.Series:
        (values,) = operands
        runs = self.plain(values.rechunk())  # Polars panics on a batch of several chunks.
        if before and _is_one_run(before.last, values):
            runs = runs.slice(1)
        if runs.is_empty() or not after or not _is_one_run(values, after.first):
            return runs
        lengths, last = runs.tail(1).struct.unnest()
        check_count(length := lengths.item() + after.first_length, "the length of a run")
        longer = pl.Series(lengths.name, [length], lengths.dtype).to_frame().hstack([last])
        return runs.head(-1).append(longer.to_struct())


class RunLengths(Operator):
    """The table of one `rle` of a column."""

    def __init__(self, source: Operator, outputs: dict[str, Expression], schema: Schema) -> None:
        super().__init__([source], schema)
        self._outputs = outputs

    def describe(self) -> str:
        return f"prefix scan {assigned(self._outputs)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return visiting(frames[0], pl.DataFrame.rechunk).select(named(self._outputs))

    def declare(self, exchanges: Exchanges) -> None:
        self._ends = exchanges.add(Kind.ALL_GATHER, "each rank's first and last run")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        functions = {name: _WholeRuns(e, self.schema[name]) for name, e in self._outputs.items()}
        runs = scanned(context, self._ends, context.table(inputs[0]), functions, keeps_rows=False)
        return inputs[0].then(runs).without_keys()
