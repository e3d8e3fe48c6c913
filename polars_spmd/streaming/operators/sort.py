"""Sort, top-k and rank: the operators that compare rows across ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange.distribution import OnRootRank, Strategies
from polars_spmd.streaming.exchange.range_shuffle import RangePartitioned, Sorted
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.operators.base import AddsColumns, Operator
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.out_of_core.key_ranges import SortKey, sort_by
from polars_spmd.streaming.out_of_core.sorting import in_ranges
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.row_counts import check_count

_TIED_ROWS = "a set of rows that tie in rank()"


class Sort(Operator):
    """Requires its input sorted, which is all that it does. It is skipped if nothing can tell."""

    reads_all_before_output = True

    def __init__(self, source: Operator, keys: Sequence[SortKey], *, stable: bool) -> None:
        super().__init__([source], source.schema)
        self.keys = list(keys)
        self.stable = stable

    def describe(self) -> str:
        return f"sort by {listed(self.keys)}" + ("" if self.ordered else ": not observed, skipped")

    def sorted(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return sort_by(frame, self.keys, stable=self.stable)

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.sorted(frames[0]) if self.ordered else frames[0]

    def strategies(self) -> Strategies:
        return (
            {"sorted": [Sorted(self.keys, self.schema, stable=self.stable)]} if self.ordered else {}
        )

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        return inputs[0]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return [self.keep_columns(needed | {key.name for key in self.keys})]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)]

    def observes_order(self) -> list[bool]:
        return [self.stable and self.ordered]


class TopK(Sort):
    """A sort and a short slice from its start: only each rank's best rows need to move."""

    def __init__(self, sort: Sort, window: Slice) -> None:
        super().__init__(sort.inputs[0], sort.keys, stable=sort.stable)
        self.bounded = True
        self._offset, self._length = window.offset, window.length

    def describe(self) -> str:
        return f"top {self._offset + self._length} by {listed(self.keys)}"

    def sorted(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        if len(self.keys) > 1 or not IS_POLARS_1:
            return super().sorted(frame)
        # For a single key Polars 1.44 adds a filter that fails on a constant column with no rows,
        # as an empty rank can have. A second key that breaks no ties prevents that.
        (key,) = self.keys
        return frame.sort(
            [column(key.name), column(key.name).is_null()],
            descending=key.descending,
            nulls_last=key.nulls_last,
            maintain_order=self.stable,
        )

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.sorted(frames[0]).slice(self._offset, self._length)

    def strategies(self) -> Strategies:
        return {"gathered": [OnRootRank(f"each rank's best {self._offset + self._length} rows")]}

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        (partition,), best = inputs, self._offset + self._length

        def best_of(rows: pl.LazyFrame) -> pl.LazyFrame:
            return self.sorted(context.stoppable(partition.then(rows))).head(best)

        inputs[0] = context.in_parts(partition, best_of).as_table(best)
        return "gathered"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        return inputs[0].then(self.apply(inputs[0].frame))

    def estimate_rows(self, *input_rows: float) -> float:
        return min(input_rows[0], self._length)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return []

    def observes_order(self) -> list[bool]:
        return [self.stable]


@dataclass(eq=False, repr=False)
class RankRows(AddsColumns):
    """`rank` of one column: the rank within a range of values, plus what the ranges before hold."""

    key: SortKey
    method: str

    def describe(self) -> str:
        return f"rank by {self.key}"

    def strategies(self) -> Strategies:
        ranges = RangePartitioned([self.key], self.inputs[0].schema, keeps_order=self.ordered)
        return {"by ranges": [ranges]}

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "how many values each range holds")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        room = None if table.rows is None else context.workspace.reserve(table.bytes)
        pieces = [table] if room else in_ranges(context, table, [self.key], splits_ties=False)
        own = [self._count(context, piece) for piece in pieces]
        by_rank = context.allgather(self._counts, sum(own))
        if self.method != "average":
            check_count(sum(by_rank), "rank()")
        before = sum(by_rank[: context.rank])
        ranked = BatchStore(context.workspace)
        for piece, count in zip(pieces, own, strict=True):
            shifted = [pl.col(n) + pl.lit(before, self.schema[n]) for n in self.outputs]
            rows = context.load(piece, _TIED_ROWS).rows.lazy()
            ranked.add(0, context.collect(self.apply(rows).with_columns(shifted)))
            before += count
        return inputs[0].then(ranked.take(like=self.empty))

    def _count(self, context: ExecutionContext, piece: MaterializedTable) -> int:
        """How many ranks the piece's values use up."""
        keys = context.load(piece.select([self.key.name]), _TIED_ROWS)
        values = keys.rows.to_series().drop_nulls()
        return values.n_unique() if self.method == "dense" else len(values)

    def keys_read(self) -> set[str]:
        return {self.key.name}

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0] or self.method == "ordinal"

    def observes_order(self) -> list[bool]:
        return [self.ordered or self.method == "ordinal"]
