"""Divides a row-wise step into runs of Polars, whose lengths follow from their times."""

import time
from collections.abc import Sequence

import polars as pl

from polars_spmd.streaming.memory.tables import MaterializedTable, RowBatches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Transform

# A rank's share takes at least so many runs of Polars, which cannot be divided once begun. A
# function of batches gets fewer, since each call may have a cost of its own.
_RUNS_BY_ROW, _RUNS_BY_BATCH = 32, 8
# A run by row is kept between these times, so that it is worth starting and can soon be stopped.
_SHORTEST_RUN, _LONGEST_RUN = 0.005, 0.25
GROWTH = 8


class Runs:
    """One rank's runs of a step. A position counts the rows of the whole input before it."""

    def __init__(self, context: ExecutionContext, step: Transform, *, by_row: bool) -> None:
        self.context, self.step, self.by_row = context, step, by_row
        self.most_rows = self.next_rows = self._shortest_rows = 1

    def begin(self, table: RowBatches, spans: Sequence[range]) -> None:
        """Collective. `spans` has the positions of each rank's `table`."""
        runs = len(spans) * (_RUNS_BY_ROW if self.by_row else _RUNS_BY_BATCH)
        self.most_rows = -(-spans[-1].stop // runs)
        self.next_rows = 1 if self.by_row else self.most_rows

    def length(self, start: int, left: int) -> int:
        """Of the run from this position on, where `left` rows remain."""
        # Ever fewer towards the end, so that all ranks finish together.
        last = max(self._shortest_rows, left // 2) if self.by_row else left
        return min(self.next_rows, last, left)

    def compute(self, start: int, table: MaterializedTable) -> pl.DataFrame:
        began = time.monotonic()
        result = self.context.collect(self.step(table.lazy()))
        self.adapt(table.height, time.monotonic() - began)
        return result

    def adapt(self, done: int, seconds: float) -> None:
        if self.by_row:
            rate = done / max(seconds, 1e-6)
            self._shortest_rows = max(1, int(rate * _SHORTEST_RUN))
            self.next_rows = max(1, int(min(done * GROWTH, rate * _LONGEST_RUN, self.most_rows)))
