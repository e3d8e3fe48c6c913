"""The operator behind `approx_n_unique`, which keeps the k minimum values of a hash.

If the k-th smallest distinct hash lies at the fraction f of their range, there are about
(k - 1) / f distinct values. Fewer than k are counted exactly.
"""

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.schemas import index_type, only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.runtime.row_counts import check_count

# A standard error of 0.55%. That of the more exact of Polars' engines is 0.81%.
_KEPT = 1 << 15
_HASHES = 1 << 64
_CACHE_SLOTS = 1 << 17


class _Sketch:
    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)
        self._pending: list[npt.NDArray[np.uint64]] = []
        self._bound = np.uint64(_HASHES - 1)
        # Hashes that have been added, by their low bits. It spares repeated values the sort.
        self._seen = ~np.arange(_CACHE_SLOTS, dtype=np.uint64)

    def add(self, hashes: npt.NDArray[np.uint64]) -> None:
        if len(self._smallest) == _KEPT:
            hashes = hashes.compress(hashes < self._bound)
        slots = hashes.view(np.int64) & (_CACHE_SLOTS - 1)
        new = np.flatnonzero(self._seen.take(slots) != hashes)
        self._pending.append(hashes[new])
        self._seen[slots[new]] = self._pending[-1]
        if sum(map(len, self._pending)) > _KEPT:
            self.smallest()

    def smallest(self) -> npt.NDArray[np.uint64]:
        distinct = pl.Series(np.concatenate([self._smallest, *self._pending])).unique()
        self._smallest, self._pending = distinct.sort().head(_KEPT).to_numpy(), []
        if len(self._smallest) == _KEPT:
            self._bound = self._smallest[-1]
        return self._smallest

    def estimate(self) -> int:
        count = len(self.smallest())
        return count if count < _KEPT else round((_KEPT - 1) * _HASHES / int(self._bound))


class ApproximateDistinct(Operator):
    """One row. The estimates depend neither on the number of ranks nor on the rows' order."""

    runs_on_root_as_is = False
    reads_all_before_output = True

    def __init__(self, source: Operator, columns: dict[str, str]) -> None:
        """`columns` has the source's column for each output."""
        super().__init__([source], dict.fromkeys(columns, index_type()))
        self._columns = columns
        self.bounded = True

    def describe(self) -> str:
        return f"approximate distinct count of {listed(self._columns.values())}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        pairs = self._columns.items()
        return frames[0].select(column(old).approx_n_unique().alias(new) for new, old in pairs)

    def declare(self, exchanges: Exchanges) -> None:
        self._gather = exchanges.add(Kind.GATHER, "each rank's smallest hashes")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        sketches = {name: _Sketch() for name in self._columns}
        # A Categorical is hashed by its text, alike in all processes.
        hashes = [column(old).hash().alias(new) for new, old in self._columns.items()]

        def add(batch: pl.DataFrame) -> None:
            for each in batch:
                sketches[each.name].add(each.to_numpy())

        context.stream(inputs[0].then(inputs[0].frame.select(hashes)), add, in_order=False)
        arrived: list[pl.DataFrame] = []
        with context.sending(self._gather, lambda _, rows: arrived.append(rows)) as send:
            for name, sketch in sketches.items() if not context.is_root else ():
                send(pl.DataFrame({name: sketch.smallest()}), [ROOT])
        if not context.is_root:
            return Partition(self.empty, 1, SINGLE)
        for batch in arrived:
            add(batch)
        counts = {name: sketch.estimate() for name, sketch in sketches.items()}
        check_count(max(counts.values()), "approx_n_unique()")
        return Partition.of(MemoryTable(pl.DataFrame([counts], self.schema)), 1, SINGLE)

    def estimate_rows(self, *input_rows: float) -> float:
        return 1

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self._columns = {new: old for new, old in self._columns.items() if new in needed}
        self.schema = only(self.schema, self._columns)
        return [self.inputs[0].at_least_one(self._columns.values())]

    def observes_order(self) -> list[bool]:
        return [False]
