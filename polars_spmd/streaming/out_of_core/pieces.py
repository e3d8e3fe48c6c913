"""Runs a join, a group-by or the like on some keys at a time, when all at once would not fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import polars as pl

from polars_spmd.common.schemas import empty_frame, row_bytes, schema_of
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.pool import MemoryReservation
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, joined, source_of
from polars_spmd.streaming.out_of_core.buckets import (
    Bucketing,
    Buckets,
    buckets_of,
    count_buckets,
    piece_cost,
)
from polars_spmd.streaming.out_of_core.dividing import divide
from polars_spmd.streaming.out_of_core.state import size_here
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

# Before it streams a join's larger side, Polars holds several times as many rows as the other has.
_SAMPLING = 4
# Buckets are packed up to this cost. A larger piece is only slower, since it leaves the cache.
_ENOUGH = 64 << 20
# A piece's room has this fraction for its output.
_OUTPUT = 1 / 3
# Of a piece's room, so much is kept however small the buckets, so that several go together.
_LEAST_HELD = 1 / 8

# For each input of a step, its rows with some of the keys.
_PieceTables = list[MaterializedTable]
_Compute = Callable[..., pl.LazyFrame]


def by_key(
    context: ExecutionContext,
    step: _Compute,
    partitions: Sequence[Partition],
    keys: Sequence[TypedKeys],
    state_bytes: float,
    *,
    streams_hot_keys: bool,
) -> pl.LazyFrame | MaterializedTable:
    """`step(*frames)`, for a step in which rows with different keys have nothing to do together.

    It involves no other rank. If `state_bytes`, the most that Polars will hold for the step, can
    be reserved, the result holds the reservation. Otherwise it is computed piece by piece, mostly
    while it is read. Each key's rows then reach the step in their order, but the result is in no
    order.

    `streams_hot_keys` says that the step need not hold all rows of one key. Without it, a key
    whose rows do not fit is an error.
    """
    if reservation := context.workspace.reserve(state_bytes):
        return reservation.attach(step(*(partition.frame for partition in partitions)))
    division = _divided_by(context, partitions, keys, streams_hot_keys=streams_hot_keys)
    room = context.workspace.reserve_piece()
    # A hot key needs all the memory that there is, which the readers of the result would take.
    hot = division.hot_buckets(room.bytes)
    return _result(context, step, division, hot, room)


def in_bucket_order(
    context: ExecutionContext,
    step: _Compute,
    partitions: Sequence[Partition],
    keys: Sequence[TypedKeys],
) -> pl.LazyFrame | MaterializedTable | None:
    """`by_key` in the order of the first partition, for a step that keeps its rows in order.

    That takes no sort if the partition consists of buckets that each fit. Otherwise `None`.
    """
    if not (buckets := buckets_of(partitions[0].table, keys[0])):
        return None
    most = context.workspace.reserve_piece().bytes
    if any(piece_cost(each.height, each.bytes) > most for each in buckets.tables.values()):
        return None
    division = _divided_by(context, partitions, keys, streams_hot_keys=False)
    room = context.workspace.reserve_piece()
    if max(division.costs.values()) > room.bytes:
        return None
    return _result(context, step, division, [], room)


def in_groups(
    context: ExecutionContext,
    partitions: Sequence[Partition],
    keys: Sequence[Sequence[pl.Expr]],
    *,
    streams_hot_keys: bool,
) -> Iterator[_PieceTables]:
    """All rows of some keys at a time, as a table for each partition; not all of them are empty.

    A piece is in memory, unless it has a hot key and the caller `streams_hot_keys`.
    """
    division = _Division(context, partitions, keys, streams_hot_keys)
    room = context.workspace.reserve_piece()
    yield from division.pieces(list(division.costs), room.bytes)


def in_groups_by(
    context: ExecutionContext, partition: Partition, keys: TypedKeys
) -> Iterator[_PieceTables]:
    """`in_groups` with hot keys streamed. Rows that arrived in buckets are not divided again."""
    division = _divided_by(context, [partition], [keys], streams_hot_keys=True)
    room = context.workspace.reserve_piece()
    yield from division.pieces(list(division.costs), room.bytes)


def _divided_by(
    context: ExecutionContext,
    partitions: Sequence[Partition],
    keys: Sequence[TypedKeys],
    *,
    streams_hot_keys: bool,
) -> "_Division":
    ready = [buckets_of(each.table, by) for each, by in zip(partitions, keys, strict=True)]
    values = [typed_keys(each)[0] for each in keys]
    return _Division(context, partitions, values, streams_hot_keys, ready)


def _result(
    context: ExecutionContext,
    step: _Compute,
    division: "_Division",
    first: Sequence[int],
    room: MemoryReservation,
) -> pl.LazyFrame | MaterializedTable:
    """The step on the `first` buckets and then on the others, which wait until they are read."""
    workspace, most = context.workspace, room.bytes

    def run(piece: _PieceTables, into: BatchStore) -> None:
        rows = math.prod(max(1, table.height) for table in piece)
        result = Partition(step(*(table.lazy() for table in piece)), rows)
        piece.clear()  # Or it would be held while the next one is read.
        context.stream(result, partial(into.add, 0))

    store = BatchStore(workspace)
    rest = [bucket for bucket in division.costs if bucket not in first]
    for piece in division.pieces(first, most):
        run(piece, store)
    # Only computed rows have the exact schema.
    while rest and not (store.heights and context.streams_sources):
        buckets = next(division.packed(rest, most))
        for piece in division.pieces(buckets, most):
            run(piece, store)
        rest = rest[len(buckets) :]
    head = store.take(like=step(*(each.lazy() for each in division.empties)))
    if not rest:
        return head
    # A group that fits now must still fit when the readers have taken their share.
    held = None if division.streams_hot_keys else room
    room.shrink_to(max(_LEAST_HELD * most, *(division.costs[bucket] for bucket in rest)))

    def batches(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
        yield from context.batches(head if columns is None else head.select(columns))
        room = held or workspace.reserve_piece()
        for piece in division.pieces(rest, room.bytes):
            store = BatchStore(workspace, reserved=int(room.bytes * _OUTPUT))
            run(piece, store)
            if store.heights:
                rows = store.take(like=pl.LazyFrame())
                yield from context.batches(rows if columns is None else rows.select(columns))
                del rows

    return source_of(batches, schema_of(head.lazy()), workspace)


class _Division:
    """The inputs of a step in the same hash buckets. Those that are `ready` stay as they are."""

    def __init__(
        self,
        context: ExecutionContext,
        partitions: Sequence[Partition],
        keys: Sequence[Sequence[pl.Expr]],
        streams_hot_keys: bool,
        ready: Sequence[Buckets | None] = (),
        level: int = 1,
    ) -> None:
        if level == 1:
            context.recorder.note("in pieces")
        self._context = context
        self._keys = keys
        self.streams_hot_keys = streams_hot_keys
        self._level = level
        schemas = [schema_of(each.frame) for each in partitions]
        self.empties = [MemoryTable(empty_frame(schema)) for schema in schemas]
        sizes = map(partial(size_here, context), partitions, map(row_bytes, schemas))
        count = next(
            (each.bucketing.count for each in ready if each),
            count_buckets(context.workspace, sum(piece_cost(*size) for size in sizes)),
        )
        self._inputs = [
            done if done and done.bucketing.count == count else self._divided(each, by, count)
            for each, by, done in zip(partitions, keys, ready or [None] * len(keys), strict=True)
        ]
        # Of the buckets that have rows, in order.
        self.costs = {
            bucket: sum(piece_cost(each.height, each.bytes) for each in self._tables(bucket))
            for bucket in sorted({bucket for each in self._inputs for bucket in each.tables})
        }

    def _divided(self, partition: Partition, keys: Sequence[pl.Expr], count: int) -> Buckets:
        named = (key.alias(str(at)) for at, key in enumerate(keys))
        dtypes = partition.frame.select(named).collect_schema().dtypes()
        bucketing = Bucketing(keys, dtypes, count, self._level)
        stream = partial(self._context.stream, partition)
        tables = divide(self._context.workspace, stream, bucketing, count, partition.frame)
        return Buckets(tables, bucketing)

    def _tables(self, bucket: int) -> _PieceTables:
        pairs = zip(self._inputs, self.empties, strict=True)
        return [each.tables.get(bucket, empty) for each, empty in pairs]

    def _is_one_key(self, bucket: int) -> bool:
        seen = [each.bucketing for each in self._inputs if bucket in each.tables]
        hashes = {each.hashes[bucket] for each in seen}
        return len(hashes) == 1 and not any(each.is_mixed[bucket] for each in seen)

    def hot_buckets(self, room: int) -> list[int]:
        """Those that do not fit, and would not if there were more buckets."""
        usual = 2 * sum(self.costs.values()) / self._inputs[0].bucketing.count
        return [
            bucket
            for bucket, cost in self.costs.items()
            if cost > room and (cost > usual or self._is_one_key(bucket))
        ]

    def packed(self, buckets: Sequence[int], room: int) -> Iterator[list[int]]:
        """Runs of buckets that fit together, and alone those that do not fit."""
        workspace = self._context.workspace
        room = room if workspace.device_room else min(room, _ENOUGH)
        run: list[int] = []
        cost = 0
        for bucket in buckets:
            if run and (cost + self.costs[bucket] > room or workspace.always_spill):
                yield run
                run, cost = [], 0
            run.append(bucket)
            cost += self.costs[bucket]
        if run:
            yield run

    def pieces(self, buckets: Sequence[int], room: int) -> Iterator[_PieceTables]:
        for run in self.packed(buckets, room):
            if sum(self.costs[bucket] for bucket in run) <= room:
                yield [*map(_read, zip(*map(self._tables, run), strict=True))]
            else:
                yield from self._too_large(run[0], room)

    def _too_large(self, bucket: int, room: int) -> Iterator[_PieceTables]:
        tables, is_one_key = self._tables(bucket), self._is_one_key(bucket)
        # Polars builds a join's table from the side that ends first, and streams the other.
        smallest = min(piece_cost(table.height, table.bytes) for table in tables)
        if self.streams_hot_keys and (is_one_key or smallest * _SAMPLING <= room):
            yield tables
        elif is_one_key:
            names = ", ".join(key.meta.output_name() for key in self._keys[0])
            height = max(table.height for table in tables)
            what = f"a group of {height} rows with one value of {names}"
            excess = self.costs[bucket] - room
            more = self._context.workspace.require(excess, what, "filter out that value")
            yield [MemoryTable(table.read()) for table in tables]
            more.release()
        else:
            parts = [Partition.of(table, table.height) for table in tables]
            finer = _Division(
                self._context, parts, self._keys, self.streams_hot_keys, level=self._level + 1
            )
            yield from finer.pieces(list(finer.costs), room)


def _read(tables: Sequence[MaterializedTable]) -> MaterializedTable:
    return MemoryTable(
        joined([each.read() for each in tables if each.height] or [tables[0].read()])
    )
