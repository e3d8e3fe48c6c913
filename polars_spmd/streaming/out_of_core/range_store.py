"""The store of a sort's exchange, which spares the sort one trip over the disk."""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby

import polars as pl

from polars_spmd.collectives.serialization.partitioning import split
from polars_spmd.common.caching import cached_property
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, joined
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.out_of_core.key_ranges import Ranges


class RangeStore(BatchStore):
    """Divides what it spills into ranges of the keys. Equal keys stay together, in their order."""

    def __init__(self, workspace: Workspace, senders: int, ranges: Callable[[], Ranges]) -> None:
        super().__init__(workspace)
        self._senders = senders
        self._make_ranges = ranges
        # Several batches are divided at once, or the parts would be too small to write quickly.
        self._waiting: defaultdict[int, list[pl.DataFrame]] = defaultdict(list)
        self._waiting_bytes = 0
        # After `take`, the ranges in order, if the rows were spilled.
        self.pieces: list[MaterializedTable] = []

    @cached_property
    def _ranges(self) -> Ranges:
        return self._make_ranges()

    def _write(self, slot: int, batch: pl.DataFrame) -> int:
        size = bytes_of(batch)
        self._waiting[slot].append(batch)
        self._waiting_bytes += size
        if self._waiting_bytes >= min(3 * self._workspace.batch_bytes, 128 << 20):
            self._flush()
        return size

    def _flush(self) -> None:
        self._waiting_bytes = 0
        while self._waiting:
            sender, batches = self._waiting.popitem()
            rows = joined(batches)
            for number, part in split(rows, self._ranges(rows), self._ranges.count):
                super()._write(number * self._senders + sender, part)

    def take(self, like: pl.LazyFrame) -> MaterializedTable:
        self._flush()
        if not self._extents:
            return super().take(like)
        slots = sorted(self._extents)
        by_range = groupby(slots, lambda slot: slot // self._senders)
        self.pieces = [self.table(like, each) for _, each in by_range]
        return self.table(like, slots)
