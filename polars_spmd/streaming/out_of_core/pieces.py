"""Runs a join, a group-by or the like on some keys at a time, when all at once would not fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.collectives.serialization.partitioning import hash_keys, split
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

_FEWEST_BUCKETS = 8
_MOST_BUCKETS = 64
# Each batch is cut into buckets, and smaller parts than this are slow to write.
_PART_BYTES = 128 << 10
_FORCED_BUCKETS = 3
# A step holds its input, its own copy and its output, and an entry in a hash table for each row.
_COPIES = 3
_ENTRY_BYTES = 48
# Before it streams a join's larger side, Polars holds several times as many rows as the other has.
_SAMPLING = 4
_HASH = helper_name("hash")


def by_key(
    context: ExecutionContext,
    step: Callable[..., pl.LazyFrame],
    partitions: Sequence[Partition],
    keys: Sequence[TypedKeys],
    state_bytes: float,
    *,
    streams_hot_keys: bool,
) -> pl.LazyFrame | MaterializedTable:
    """`step(*frames)`, for a step in which rows with different keys have nothing to do together.

    It involves no other rank. If `state_bytes`, the most that Polars will hold for the step, can
    be reserved, the result is lazy and holds the reservation. Otherwise it is computed now, piece
    by piece. Each key's rows then reach the step in their order, but the result is in no order.

    `streams_hot_keys` says that the step need not hold all rows of one key. Without it, a key
    whose rows do not fit is an error.
    """
    if reservation := context.workspace.reserve(state_bytes):
        return reservation.attach(step(*(partition.frame for partition in partitions)))
    values = [typed_keys(each)[0] for each in keys]
    output = BatchStore(context.workspace)
    for tables in in_groups(context, partitions, values, streams_hot_keys=streams_hot_keys):
        rows = math.prod(max(1, table.height) for table in tables)
        result = Partition(step(*(table.lazy() for table in tables)), rows)
        context.stream(result, lambda batch: output.add(0, batch))
        del tables, result  # Before the next piece is read.
    return output.take(like=step(*(partition.frame for partition in partitions)))


def in_groups(
    context: ExecutionContext,
    partitions: Sequence[Partition],
    keys: Sequence[Sequence[pl.Expr]],
    *,
    streams_hot_keys: bool,
) -> Iterator[list[MaterializedTable]]:
    """All rows of some keys at a time, as a table for each partition; not all of them are empty.

    A piece is in memory, unless it has a hot key and the caller `streams_hot_keys`.
    """
    context.recorder.note("in pieces")
    room = context.workspace.reserve_piece()
    yield from _Divider(context, keys, streams_hot_keys, room.bytes).pieces(partitions, level=1)


def _cost(height: int, size: int) -> int:
    return _COPIES * size + _ENTRY_BYTES * height


@dataclass(frozen=True)
class _Divider:
    context: ExecutionContext
    keys: Sequence[Sequence[pl.Expr]]
    streams_hot_keys: bool
    room: int

    def pieces(
        self, partitions: Sequence[Partition], level: int
    ) -> Iterator[list[MaterializedTable]]:
        hashes: defaultdict[int, set[object]] = defaultdict(set)
        stores = [
            self._divided(partition, keys, level, hashes)
            for partition, keys in zip(partitions, self.keys, strict=True)
        ]
        costs = {
            bucket: sum(_cost(store.heights[bucket], store.sizes[bucket]) for store in stores)
            for bucket in sorted(hashes)
        }
        for buckets in self._packed(costs):
            tables = [
                store.table(partition.frame, buckets)
                for store, partition in zip(stores, partitions, strict=True)
            ]
            cost = sum(costs[bucket] for bucket in buckets)
            is_one_key = len(hashes[buckets[0]]) == 1
            # Polars builds a join's table from the side that ends first, and streams the other.
            smallest = min(_cost(table.height, table.bytes) for table in tables)
            if cost <= self.room:
                yield [MemoryTable(table.read()) for table in tables]
            elif self.streams_hot_keys and (is_one_key or smallest * _SAMPLING <= self.room):
                yield tables
            elif is_one_key:
                names = ", ".join(key.meta.output_name() for key in self.keys[0])
                height = max(table.height for table in tables)
                what = f"a group of {height} rows with one value of {names}"
                remedy = "filter out that value"
                more = self.context.workspace.require(cost - self.room, what, remedy)
                yield [MemoryTable(table.read()) for table in tables]
                more.release()
            else:
                parts = [Partition.of(table, table.height) for table in tables]
                yield from self.pieces(parts, level + 1)

    def _divided(
        self,
        partition: Partition,
        keys: Sequence[pl.Expr],
        level: int,
        hashes: dict[int, set[object]],
    ) -> BatchStore:
        """The partition in buckets. Notes enough `hashes` to tell which have a single key."""
        workspace = self.context.workspace
        count = min(max(workspace.batch_bytes // _PART_BYTES, _FEWEST_BUCKETS), _MOST_BUCKETS)
        count = _FORCED_BUCKETS if workspace.always_spill else count
        named = (key.alias(str(at)) for at, key in enumerate(keys))
        dtypes = partition.frame.select(named).collect_schema().dtypes()
        hash_of_row = hash_keys(keys, dtypes, salt=level)
        store = BatchStore(workspace)

        def add(batch: pl.DataFrame) -> None:
            hashed = batch.with_columns(hash_of_row.alias(_HASH))
            for bucket, part in split(hashed, hashed[_HASH] % count, count):
                values = part.drop_in_place(_HASH)
                if len(hashes[bucket]) < 2:
                    hashes[bucket] |= {values.min(), values.max()}
                store.add(bucket, part)

        self.context.stream(partition, add)
        return store

    def _packed(self, costs: dict[int, int]) -> Iterator[list[int]]:
        """Runs of buckets that fit together, and alone those that do not fit."""
        room = 0 if self.context.workspace.always_spill else self.room
        buckets: list[int] = []
        for bucket, cost in costs.items():
            if buckets and sum(costs[each] for each in buckets) + cost > room:
                yield buckets
                buckets = []
            buckets.append(bucket)
        if buckets:
            yield buckets
