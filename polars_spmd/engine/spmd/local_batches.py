"""The arguments of `local_batches`, and the iterator that it returns."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base.handles import wait_for
from polars_spmd.engine.spmd.runner import QueryRunner
from polars_spmd.streaming.exchange.random_shuffle import in_new_order
from polars_spmd.streaming.memory.cache import CachedTable
from polars_spmd.streaming.memory.pool import MemoryConsumer, MemoryReservation
from polars_spmd.streaming.memory.tables import Cursor
from polars_spmd.streaming.operators.local_batches import Batching, LocalBatches

# Small batches are prepared many at a time, up to this size, and cut apart as they are read.
_MOST_BLOCK_BYTES = 8 << 20
# The caller has one, and the next is there as it was read and as it is handed out.
_BLOCKS_IN_HAND = 3
_PIECES_IN_HAND = 2
_IN_A_WORKER = (
    "local_batches cannot be used in another process than the rank's, such as a DataLoader's "
    "worker, where each worker would give all the rank's rows. Use num_workers=0; the next batch "
    "is prepared in the background anyway"
)

# Rows, and the height of the batches to cut them into.
_Prepared = tuple[pl.DataFrame, int]


def checked(batch_size: Any, shuffle: Any, seed: Any, drop_last: Any) -> Batching:
    if not _is_integer(batch_size):
        raise TypeError(f"batch_size must be an integer, not {batch_size!r}")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    for name, value in {"shuffle": shuffle, "drop_last": drop_last}.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if seed is not None and not _is_integer(seed):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")
    if seed is not None and seed < 0:
        raise ValueError(f"seed must not be negative, and is {seed}")
    seed = None if seed is None else int(seed)
    return Batching(int(batch_size), bool(shuffle), seed, bool(drop_last))


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def refuse_in_loader_worker(process: int) -> None:
    """`process` has made the engine. In a worker that makes its own, that has but one rank."""
    loading = sys.modules.get("torch.utils.data")
    if os.getpid() != process or (loading and loading.get_worker_info() is not None):
        raise SPMDError(_IN_A_WORKER)


class LocalBatchReader:
    """The result of `local_batches`. `len` gives the number of all its batches, read or not.

    It never communicates. Its rows are freed as they are read, or when it is dropped.
    """

    def __init__(
        self,
        result: LocalBatches,
        batching: Batching,
        count: int,
        empty: pl.DataFrame,
        runner: QueryRunner,
    ) -> None:
        self._count, self._process = count, os.getpid()
        tables, workspace = vars(result).pop("pieces"), result.workspace
        height, size = sum(each.height for each in tables), sum(each.bytes for each in tables)
        width = max(1, size // max(1, height))
        block_rows = max(1, min(workspace.batch_bytes, _MOST_BLOCK_BYTES) // width)
        in_hand = _BLOCKS_IN_HAND * min(size, width * max(block_rows, batching.batch_size))
        if result.is_shuffled:
            in_hand += _PIECES_IN_HAND * max((each.bytes for each in tables), default=0)
        pieces = deque[CachedTable]()
        while tables:
            pieces.appendleft(runner.cache.add(tables.pop(), workspace))
        room = MemoryReservation(MemoryConsumer(runner.pool))
        room.grow_by_what_is_free(0, in_hand)
        rows = _shuffled_rows(pieces) if result.is_shuffled else _rows(pieces, block_rows)
        blocks = _blocks(Cursor(rows), batching.heights(height, count), block_rows, empty)
        self._batches = _batches(_Prefetcher(blocks), room)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "LocalBatchReader":
        return self

    def __next__(self) -> pl.DataFrame:
        if os.getpid() != self._process:
            raise SPMDError(_IN_A_WORKER)
        return next(self._batches)

    def __reduce__(self) -> NoReturn:
        raise SPMDError(_IN_A_WORKER)


def _rows(pieces: deque[CachedTable], height: int) -> Iterator[pl.DataFrame]:
    while pieces:
        piece, start = pieces.popleft(), 0
        # Asked anew each time, since the cache may move it to disk to make room for a query.
        while start < piece.height and piece.table.rows is not None:
            stop = min(start + height, piece.height)
            yield piece.table.slice(range(start, stop)).read()
            start = stop
        if start < piece.height:
            yield from piece.table.slice(range(start, piece.height)).batches(height)


def _shuffled_rows(pieces: deque[CachedTable]) -> Iterator[pl.DataFrame]:
    while pieces:
        yield in_new_order(pieces.popleft().table)


def _blocks(
    rows: Cursor, heights: Iterable[tuple[int, int]], block_rows: int, empty: pl.DataFrame
) -> Iterator[_Prepared]:
    for height, count in heights:
        if not height:
            yield empty, 0
            continue
        step = max(1, block_rows // height)
        for start in range(0, count, step):
            # In one chunk, so that `to_numpy` and `to_torch` need not copy a column.
            block = rows.read(height * min(step, count - start)).rechunk()
            empty = block.clear()
            yield block, height


class _Prefetcher:
    """An iterator that has a thread compute the next block. The thread ends when it is dropped."""

    def __init__(self, blocks: Iterator[_Prepared]) -> None:
        self._blocks = blocks
        self._thread = ThreadPoolExecutor(1, "spmd-prefetch")
        self._next = self._start()

    def _start(self) -> Future[_Prepared | None]:
        return self._thread.submit(next, self._blocks, None)

    def __iter__(self) -> Iterator[_Prepared]:
        while True:
            wait_for(self._next)
            if (block := self._next.result()) is None:
                return
            self._next = self._start()
            yield block


def _batches(blocks: Iterable[_Prepared], room: MemoryReservation) -> Iterator[pl.DataFrame]:
    for rows, height in blocks:
        yield from rows.iter_slices(height) if height else [rows]
    room.release()
