"""Hash buckets of a rank's rows, which a step by key can work through a few at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import evaluate, hash_keys
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, SpilledTable
from polars_spmd.streaming.memory.workspace import LARGEST_PIECE, Workspace
from polars_spmd.streaming.out_of_core.dividing import (
    PART_BYTES,
    Divider,
    DividingStore,
    PartNumbers,
    Run,
    Stream,
    most_waiting_bytes,
    unsorted,
)
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

# A step holds its input, its own copy and its output, and an entry in a hash table for each row.
_COPIES = 3
ENTRY_BYTES = 48
# Buckets are aimed at this part of a piece, since sizes are guessed and memory may be short.
_AIM = 0.6
_FEWEST = 8
_MOST_UNNEEDED = 64
_MOST = 1024
_SMALLEST_PART_BYTES = 32 << 10
_FORCED = 3
_UNBOUNDED = 1 << 62


def piece_cost(height: float, size: float) -> int:
    """The memory for a step by key on so many rows and bytes."""
    return int(min(_UNBOUNDED, _COPIES * size + ENTRY_BYTES * height))


def count_buckets(workspace: Workspace, cost: int) -> int:
    """For rows whose `piece_cost` is about `cost`."""
    room = min(workspace.limit * LARGEST_PIECE, workspace.device_room or workspace.limit)
    return count_parts(workspace, cost / (_AIM * room))


def count_parts(workspace: Workspace, needed: float) -> int:
    """More than are `needed` where they come cheap, and fewer if they would be tiny on disk."""
    if workspace.always_spill:
        return _FORCED
    waiting = most_waiting_bytes(workspace)
    cheap = max(_FEWEST, min(waiting // PART_BYTES, _MOST_UNNEEDED))
    affordable = max(_FEWEST, min(waiting // _SMALLEST_PART_BYTES, _MOST))
    return max(cheap, min(int(needed) + 1, affordable))


class Bucketing:
    """Call it on batches: it gives each row's bucket. Each `level` has a hash of its own."""

    def __init__(
        self, keys: Sequence[pl.Expr], dtypes: Sequence[pl.DataType], count: int, level: int = 1
    ) -> None:
        self.count = count
        self._hash = hash_keys(keys, dtypes, salt=level)
        # For each bucket, one hash that it holds or else -1, and whether it holds others.
        self.hashes = np.full(count, -1, np.int64)
        self.is_mixed = np.zeros(count, bool)

    def __call__(self, rows: pl.DataFrame) -> PartNumbers:
        hashes = evaluate(rows, self._hash).to_numpy()
        numbers: PartNumbers = hashes % np.uint32(self.count)
        if not self.is_mixed.all():
            is_first = self.hashes[numbers] < 0
            self.hashes[numbers[is_first]] = hashes[is_first]
            self.is_mixed[numbers[hashes != self.hashes[numbers]]] = True
        return numbers


@dataclass(frozen=True)
class Buckets:
    """A table's buckets that have rows, by number."""

    tables: dict[int, MaterializedTable]
    bucketing: Bucketing


class BucketedTable(SpilledTable):
    """A spilled table that consists of the `buckets` of its `keys`, one after another."""

    def __init__(self, whole: SpilledTable, keys: TypedKeys, buckets: Buckets) -> None:
        vars(self).update(vars(whole))
        self.keys = list(keys)
        self.buckets = buckets


def buckets_of(table: MaterializedTable | None, keys: TypedKeys) -> Buckets | None:
    is_bucketed = isinstance(table, BucketedTable) and table.keys == list(keys)
    return table.buckets if is_bucketed else None  # type: ignore[union-attr]


class BucketStore(DividingStore):
    """The store of a hash shuffle. With `in_order`, each key's rows stay in the table's order."""

    def __init__(
        self, workspace: Workspace, senders: int, keys: TypedKeys, cost: int, *, in_order: bool
    ) -> None:
        """`cost` is a guess at the `piece_cost` of all that the next step will read here."""
        super().__init__(workspace, senders, in_order=in_order)
        self._keys = keys
        self._cost = cost

    def _new_divider(self, first: pl.DataFrame) -> Divider:
        count = count_buckets(self._workspace, self._cost)
        self._bucketing = Bucketing(*typed_keys(self._keys), count)
        return Divider(self._workspace, self._bucketing, count)

    def take(self, like: pl.LazyFrame) -> MaterializedTable:
        table = super().take(like)
        if not isinstance(table, SpilledTable):
            return table
        return BucketedTable(table, self._keys, Buckets(self.parts, self._bucketing))


class ReversibleBucketStore(BucketStore):
    """Remembers each row's bucket, so that answers can be put into the order of arrival."""

    def __init__(self, workspace: Workspace, senders: int, keys: TypedKeys, cost: int) -> None:
        super().__init__(workspace, senders, keys, cost, in_order=True)
        self._runs: list[tuple[int, PartNumbers]] = []

    def _write_run(self, run: Run) -> None:
        self._runs.append((run.sender, run.numbers))
        super()._write_run(run)

    def take(self, like: pl.LazyFrame) -> MaterializedTable:
        table = super().take(like)
        self.parts, self._file = {}, None  # The file goes with the table.
        return table

    def as_arrived(self, answers: Stream) -> Iterator[tuple[int, pl.DataFrame]]:
        """Batches with their senders, from a row of `answers` for each row of the spilled table."""
        runs = sorted(self._runs, key=lambda run: run[0])
        heights = np.array([np.bincount(each, minlength=self._bucketing.count) for _, each in runs])
        # The table has a part of each run in each bucket.
        ends = heights.T.ravel().cumsum()
        by_run, position = BatchStore(self._workspace), 0

        def add(batch: pl.DataFrame) -> None:
            nonlocal position
            start, stop = position, position + batch.height
            while position < stop:
                at = int(ends.searchsorted(position, side="right"))
                end = min(int(ends[at]), stop)
                by_run.add(at % len(runs), batch.slice(position - start, end - position))
                position = end

        answers(add)
        assert position == ends[-1]
        for at, (sender, numbers) in enumerate(runs):
            rows = by_run.table(pl.LazyFrame(), [at]).read()
            yield sender, unsorted(rows, numbers, self._bucketing.count)
