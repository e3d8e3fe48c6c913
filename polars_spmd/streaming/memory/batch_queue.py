"""A queue of batches for a reader that may be slow: in memory up to a bound, and then on disk."""

import queue
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import polars as pl

from polars_spmd.common.dtypes import holds
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.compression import SpillCompression
from polars_spmd.streaming.memory.pool import MemoryConsumer, MemoryPool, MemoryReservation
from polars_spmd.streaming.memory.spill_file import Extent, SpillFile

# Of the memory limit. It is small, since no query can make these batches give way.
_IN_MEMORY = 1 / 8

# A batch with its reservation, or where it lies. Dropping the entry frees what it holds.
_Entry = tuple[pl.DataFrame, MemoryReservation] | tuple[SpillFile, Extent]


class BatchQueue:
    """One thread at a time adds to it, as to a `BatchStore`, and never waits for the reader.

    It outlives its query. A batch's memory is freed when it is read, and a file with its last one.
    """

    def __init__(self, pool: MemoryPool, limit: int | None = None) -> None:
        """`limit` is the query's own part of the pool's."""
        self._pool = pool
        self._consumer = MemoryConsumer(
            pool, int(min(limit or pool.limit, pool.limit) * _IN_MEMORY)
        )
        # `None` is the end. There is no lock, since the garbage collector may call `discard`.
        self._entries: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._compression = SpillCompression()
        self._writing: Callable[[], SpillFile | None] = lambda: None
        self.is_discarded = False
        self.heights: Counter[int] = Counter()
        self.sizes: Counter[int] = Counter()
        self.count_spill: Callable[[int], None] = lambda _: None

    @property
    def unread(self) -> int:
        return self._entries.qsize()

    def keep(self, slot: int, batch: pl.DataFrame) -> bool:
        """Add the batch if that takes no disk. Never blocks."""
        size, room = bytes_of(batch), MemoryReservation(self._consumer)
        if not (self.is_discarded or room.grow(size, up_to=1)):
            # A reader that keeps up is spared the disk, and Python objects have no way there.
            if self.unread and not any(holds(each, pl.Object) for each in batch.dtypes):
                return False
            room.grow_by_what_is_free(size, size)
        self._put(slot, batch.height, size, (batch, room))
        return True

    def add(self, slot: int, batch: pl.DataFrame) -> None:
        if self.keep(slot, batch):
            return
        if (file := self._writing()) is None:
            file = SpillFile(self._pool, self._compression)
            self._writing = weakref.ref(file)
        size = bytes_of(batch)
        extent = file.write(batch, size)
        self.count_spill(extent.length)
        self._put(slot, batch.height, size, (file, extent))

    def end(self) -> None:
        self._entries.put(None)

    def get(self, timeout: float) -> pl.DataFrame | None:
        """The next batch, or `None` at the end. Raises `queue.Empty` after `timeout` seconds."""
        match self._entries.get(timeout=timeout):
            case SpillFile() as file, Extent() as extent:
                # Later batches go to a new file, or an endless query would fill the disk.
                if file is self._writing():
                    self._writing = lambda: None
                return file.read(extent)
            case pl.DataFrame() as batch, _:
                return batch
        return None

    def discard(self) -> None:
        """The reader has gone: drop the batches that wait, and those to come."""
        self.is_discarded = True
        with suppress(queue.Empty):
            while True:
                self._entries.get_nowait()

    def _put(self, slot: int, height: int, size: int, entry: _Entry) -> None:
        self.heights[slot] += height
        self.sizes[slot] += size
        if height:
            self._entries.put(entry)
        if self.is_discarded:
            self.discard()
