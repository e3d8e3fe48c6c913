"""The operators behind vertical and horizontal `concat`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from polars_spmd.common.schemas import frame_of, only
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.sorting import sort_locally
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_PART = helper_name("part")


class Union(Operator):
    """Tables of one schema, one after another."""

    def __init__(self, inputs: Sequence[Operator], *, maintain_order: bool = True) -> None:
        super().__init__(inputs, inputs[0].schema)
        self._maintain_order = maintain_order

    def describe(self) -> str:
        return f"concat of {len(self.inputs)} tables"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return pl.concat(frames)

    def declare(self, exchanges: Exchanges) -> None:
        if self.ordered:
            self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
            self._placement = exchanges.add(Kind.SEND, "rows to the rank of their position")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        rows = sum(each.estimated_rows for each in inputs)
        if not self.ordered:
            return Partition(pl.concat(each.frame for each in inputs), rows)
        tagged = [
            partition.frame.with_columns(pl.lit(part, pl.UInt32).alias(_PART))
            for part, partition in enumerate(inputs)
        ]
        partition = context.hold(Partition(pl.concat(tagged), rows))
        own = np.zeros(len(inputs), np.int64)
        for batch in context.batches(context.table(partition).select([_PART])):
            own += np.bincount(batch.to_series().to_numpy(), minlength=len(inputs))
        heights = np.array(context.allgather(self._counts, own.tolist()))
        # In the result, each part's rows from rank 0 come first, then those from rank 1.
        ends = heights.T.cumsum().reshape(len(inputs), context.size)[:, context.rank]
        shifts, total, done = ends - own.cumsum(), int(heights.sum()), 0

        def ranks_of(batch: pl.DataFrame) -> pl.Series:
            nonlocal done
            positions = shifts[batch[_PART].to_numpy()] + np.arange(done, done + len(batch))
            done += len(batch)
            return pl.Series(positions * context.size // total)

        partition = replace(partition, estimated_rows=total)
        partition = movement.route(context, self._placement, partition, ranks_of, in_order=True)
        partition = sort_locally(context, partition, [SortKey(_PART)], stable=True)
        return partition.then(partition.frame.drop(_PART))

    def estimate_rows(self, *input_rows: float) -> float:
        return sum(input_rows)

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.schema = only(self.schema, needed)
        return [needed] * len(self.inputs)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(position, predicate) for position in range(len(self.inputs))]

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return self._maintain_order

    def observes_order(self) -> list[bool]:
        return [self.ordered] * len(self.inputs)


Heights = Literal["equal", "pad", "repeat single rows", "first"]


class Zip(Operator):
    """Tables side by side. `heights` says what becomes of one that is shorter than another.

    With "first", single rows are repeated to the height of the first table.
    """

    runs_on_root_as_is = False

    def __init__(self, inputs: Sequence[Operator], heights: Heights) -> None:
        super().__init__(inputs, {n: t for source in inputs for n, t in source.schema.items()})
        self._heights = heights

    def describe(self) -> str:
        return f"{len(self.inputs)} tables side by side"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._alignments = [
            exchanges.add(Kind.SEND, f"rows of table {number} to where their neighbours are")
            for number in range(len(self.inputs))
        ]

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        tables = movement.measure_all(context, self._counts, inputs)
        leader = tables[self._leader([table.total for table in tables])]
        aligned, repeated = [], []
        for table, alignment in zip(tables, self._alignments, strict=True):
            if table.counts == leader.counts:
                aligned.append(table.table)
            elif table.total == 1 != leader.total and self._heights != "pad":
                row = movement.replicate(context, alignment, table.partition).read()
                repeated += [pl.lit(series).first() for series in row]
            else:
                aligned.append(movement.fetch(context, alignment, table, leader.spans))

        def zipped(span: range) -> pl.DataFrame:
            columns = [
                each.extend_constant(None, len(span) - len(each)) if len(each) < len(span) else each
                for table in aligned
                for each in table.slice(span).read()
            ]
            # As literals they are stored once. One may be the whole list behind SQL's `IN`.
            whole = frame_of(columns).lazy().with_columns(repeated)
            return whole.select(map(column, self.schema)).collect(engine="in-memory")

        rows = Stretches(context, aligned).map(zipped)
        return Partition.of(rows, leader.total, leader.partition.without_keys().partitioning)

    def _leader(self, totals: list[int]) -> int:
        """The table whose height, and whose division among the ranks, the result has."""
        if self._heights == "pad":
            return totals.index(max(totals))
        leader = 0
        if self._heights == "repeat single rows":
            leader = next((at for at, total in enumerate(totals) if total != 1), 0)
        allowed = {totals[leader]} if self._heights == "equal" else {totals[leader], 1}
        if not set(totals) <= allowed:
            raise pl.exceptions.ShapeError(
                f"cannot put columns of different lengths side by side: {totals}"
            )
        return leader

    def narrow(self, needed: set[str]) -> list[set[str]]:
        read = [source.at_least_one(needed & source.schema.keys()) for source in self.inputs]
        self.schema = only(self.schema, set().union(*read))
        return read
