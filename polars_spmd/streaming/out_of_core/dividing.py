"""Divides rows into numbered parts, such as hash buckets or ranges, on their way to disk."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, joined
from polars_spmd.streaming.memory.workspace import Workspace

# For each row, the number of its part.
PartNumbers = npt.NDArray[np.unsignedinteger[Any]]
Numbering = Callable[[pl.DataFrame], PartNumbers]
# Hands a table's batches to its argument, in order.
Stream = Callable[[Callable[[pl.DataFrame], None]], None]

# Of the memory limit, which has to take them twice while they are divided.
_WAITING = 1 / 8
_MOST_WAITING_BYTES = 32 << 20
# With many parts, more rows wait, so that each gets this much.
PART_BYTES = 512 << 10
# Up to this many parts, a pass over the rows for each is faster than a sort.
_MOST_PASSES = 4


class Run(NamedTuple):
    """Consecutive rows of one sender that were divided together."""

    sender: int
    numbers: PartNumbers
    # The rows, stably sorted by their numbers.
    rows: pl.DataFrame

    def parts(self) -> Iterator[tuple[int, pl.DataFrame]]:
        start = 0
        for number, height in enumerate(np.bincount(self.numbers).tolist()):
            if height:
                yield number, self.rows.slice(start, height)
                start += height


def unsorted(rows: pl.DataFrame, numbers: PartNumbers, count: int) -> pl.DataFrame:
    """Rows that are stably sorted by `numbers`, all below `count`, back in the order of those."""
    places, start = np.zeros(len(numbers), np.uint32), 0
    if count > _MOST_PASSES:
        places[np.argsort(numbers, kind="stable")] = np.arange(len(numbers), dtype=np.uint32)
    else:
        for number in range(count):
            own = np.flatnonzero(numbers == number)
            places[own] = np.arange(start, start + len(own), dtype=np.uint32)
            start += len(own)
    return rows.rechunk()[pl.Series(places)]


def most_waiting_bytes(workspace: Workspace) -> int:
    return int(workspace.limit * _WAITING)


class Divider:
    """Divides many batches at once, since small parts are slow to write and to read."""

    def __init__(
        self, workspace: Workspace, numbering: Numbering, count: int, most_waiting: int = 0
    ) -> None:
        self._numbering = numbering
        self._dtype = np.min_scalar_type(count - 1)
        most_waiting = most_waiting or most_waiting_bytes(workspace)
        wanted = min(most_waiting, max(_MOST_WAITING_BYTES, count * PART_BYTES))
        self._room = workspace.reserve(2 * wanted)
        self._enough = wanted if self._room else min(wanted, 3 * workspace.batch_bytes)
        self._waiting: defaultdict[int, list[pl.DataFrame]] = defaultdict(list)
        self._sizes: Counter[int] = Counter()

    def add(self, sender: int, batch: pl.DataFrame, size: int) -> Iterator[Run]:
        """The runs that the batch, of `size` bytes, completes."""
        self._waiting[sender].append(batch)
        self._sizes[sender] += size
        if self._sizes.total() >= self._enough:
            yield self._run(self._sizes.most_common(1)[0][0])

    def finish(self) -> Iterator[Run]:
        for sender in list(self._waiting):
            yield self._run(sender)
        self._room = None

    def _run(self, sender: int) -> Run:
        del self._sizes[sender]
        rows = joined(self._waiting.pop(sender)).rechunk()
        numbers = self._numbering(rows).astype(self._dtype, copy=False)
        if numbers.min() < numbers.max():
            rows = rows[pl.Series(np.argsort(numbers, kind="stable").astype(np.uint32))]
        return Run(sender, numbers, rows)


def divide(
    workspace: Workspace,
    stream: Stream,
    numbering: Numbering,
    count: int,
    like: pl.LazyFrame,
) -> dict[int, MaterializedTable]:
    """The parts that have rows, in order, in memory if they fit and else on disk."""
    store, divider = BatchStore(workspace), Divider(workspace, numbering, count)

    def put(runs: Iterator[Run]) -> None:
        for run in runs:
            for number, part in run.parts():
                store.add(number, part)

    stream(lambda batch: put(divider.add(0, batch, bytes_of(batch))) if batch.height else None)
    put(divider.finish())
    return {number: store.table(like, [number]) for number in sorted(store.heights)}


class DividingStore(BatchStore):
    """The store of an exchange whose rows the next step would have to divide if they spill.

    It divides them first, so that they go over the disk once. The table is then in the order of
    the parts, and with `in_order`, each part is in the order of the senders.
    """

    def __init__(self, workspace: Workspace, senders: int, *, in_order: bool) -> None:
        super().__init__(workspace)
        self._senders = senders if in_order else 1
        self._divider: Divider | None = None
        # After `take`, if the rows were spilled: the parts that have any, in order.
        self.parts: dict[int, MaterializedTable] = {}

    def _new_divider(self, first: pl.DataFrame) -> Divider:
        """Called when the `first` rows go to disk."""
        raise NotImplementedError

    def _write(self, slot: int, batch: pl.DataFrame) -> int:
        self._divider = self._divider or self._new_divider(batch)
        size = bytes_of(batch)
        for run in self._divider.add(slot % self._senders, batch, size):
            self._write_run(run)
        return size

    def _write_run(self, run: Run) -> None:
        for number, part in run.parts():
            super()._write(number * self._senders + run.sender, part)

    def take(self, like: pl.LazyFrame) -> MaterializedTable:
        if self._divider is None:
            return super().take(like)
        for run in self._divider.finish():
            self._write_run(run)
        slots = sorted(self._extents)
        by_part = groupby(slots, lambda slot: slot // self._senders)
        self.parts = {number: self.table(like, each) for number, each in by_part}
        return self.table(like, slots)
