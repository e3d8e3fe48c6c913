"""The operator behind `hist`."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.schemas import Schema, index_type
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator, assigned, named
from polars_spmd.streaming.operators.binning import extremes
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.runtime.row_counts import check_count

_COUNT = "count"


class Histogram(Operator):
    """Of the source's only column. Beside the table's extremes, any rows get the table's bins."""

    def __init__(self, source: Operator, outputs: dict[str, Expression], schema: Schema) -> None:
        super().__init__([source], schema)
        self._outputs = outputs
        self.bounded = True

    def describe(self) -> str:
        return f"select {assigned(self._outputs)}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].select(named(self._outputs))

    def declare(self, exchanges: Exchanges) -> None:
        self._extremes = exchanges.add(Kind.ALL_GATHER, "each rank's extremes")
        self._counts = exchanges.add(Kind.ALL_GATHER, "the counts of each rank's bins")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table, ((name, part),) = context.table(inputs[0]), self._outputs.items()
        options = {**part.options, "include_category": False, "include_breakpoint": False}
        values, *bins = part.operands
        counting = values.function({"Hist": options}, *(each.raw for each in bins)).polars

        def batches() -> Iterator[pl.Series]:
            return map(pl.DataFrame.to_series, context.whole_or_batches(table))

        def counted(*parts: pl.Series) -> npt.NDArray[np.int64]:
            counts = pl.concat(parts).to_frame().select(counting).to_series()
            return counts.to_numpy().astype(np.int64)

        own = extremes(pl.concat([*map(extremes, batches())]))
        ends = extremes(pl.concat(context.allgather(self._extremes, own)))
        surplus = counted(ends)
        counts = sum(counted(ends, batch) - surplus for batch in batches())
        totals = np.sum(context.allgather(self._counts, counts), axis=0)
        check_count(int(totals.max(initial=0)), "hist()")
        if not context.is_root:
            return Partition(self.empty, len(totals), SINGLE)
        result = pl.Series(_COUNT, totals).cast(index_type())
        if self.schema[name] == pl.Struct:
            fields = ends.to_frame().select(part.polars).to_series().struct.unnest()
            result = fields.with_columns(result).to_struct()
        return Partition.of(MemoryTable(result.to_frame(name)), len(totals), SINGLE)

    def observes_order(self) -> list[bool]:
        return [False]
