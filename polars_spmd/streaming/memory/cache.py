"""Keeps a rank's partitions of the results of `execute`: in memory while they fit, else on disk."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.streaming.memory.compression import SpillCompression
from polars_spmd.streaming.memory.pool import MemoryPool
from polars_spmd.streaming.memory.spill_file import SpillFile
from polars_spmd.streaming.memory.tables import (
    MaterializedTable,
    MemoryTable,
    SpilledTable,
    compacted,
    joined,
)
from polars_spmd.streaming.memory.workspace import ALL_TABLES, Workspace

_COPIED_AT_ONCE = 32 << 20

_uses = itertools.count()


class CachedTable:
    """Rows that outlive their query. Their memory or file is freed with the last reference."""

    def __init__(self, pool: MemoryPool, table: MaterializedTable) -> None:
        self._pool = pool
        self.table = table
        self.height = table.height
        # What counts against the pool.
        self.bytes_in_memory = 0 if table.rows is None else table.bytes
        self.readers = 0
        self.last_use = next(_uses)
        pool.count(evictable=self.bytes_in_memory)

    def read_by(self, workspace: Workspace) -> MaterializedTable:
        """The rows for a query. If they are in memory, they stay there until it ends."""
        with self._pool.lock:
            self.pin(1)
            table, self.last_use = self.table, next(_uses)
        workspace.on_release(lambda: self.pin(-1))
        return table.read_by(workspace) if isinstance(table, SpilledTable) else table

    def pin(self, readers: int) -> None:
        with self._pool.lock:
            change = bool(self.readers + readers) - bool(self.readers)
            self.readers += readers
            moved = change * self.bytes_in_memory
            self._pool.count(used=moved, evictable=-moved)

    def move_to(self, spilled: MaterializedTable) -> None:
        """Unless a query has begun to read it while it was written."""
        with self._pool.lock:
            if not self.readers:
                self._pool.count(evictable=-self.bytes_in_memory)
                self.table, self.bytes_in_memory = spilled, 0

    def __del__(self) -> None:
        size = self.bytes_in_memory
        self._pool.count(used=-size if self.readers else 0, evictable=0 if self.readers else -size)


class TableCache:
    """Holds at most half of a pool, and spills the least recently used to make way for queries."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        # For reading spilled tables outside a query. It never ends.
        self._workspace = Workspace(pool, always_spill=False)
        self._tables: weakref.WeakSet[CachedTable] = weakref.WeakSet()
        self._one_at_a_time = threading.Lock()
        # The pool asks with its lock held, perhaps on the progress thread. `False` means stop.
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._has_evictor = False
        pool.evict = partial(self._requests.put, True)

    def add(self, table: MaterializedTable, workspace: Workspace) -> CachedTable:
        """Take a result from its query, which has computed all."""
        workspace.release()
        with self._one_at_a_time:
            if isinstance(table, SpilledTable):
                table = table.taken_from(workspace).read_by(self._workspace)
            elif not table.bytes or self._make_room(table.bytes):
                table = _with_own_buffers(table)
                self._start_evictor()
            else:
                table = self._spilled(table.read(), workspace.spill_counter())
            with self._pool.lock:
                self._tables.add(cached := CachedTable(self._pool, table))
        return cached

    def _make_room(self, size: int) -> bool:
        room = ALL_TABLES * self._pool.limit - size
        if self._bytes_in_memory() - self._pool.evictable > room:
            return False
        while self._bytes_in_memory() > room:
            if not self._evict_one():
                return False
        return True

    def _bytes_in_memory(self) -> int:
        with self._pool.lock:
            return sum(each.bytes_in_memory for each in self._tables)

    def _evict_one(self) -> bool:
        with self._pool.lock:
            idle = (each for each in self._tables if each.bytes_in_memory and not each.readers)
            oldest = min(idle, key=lambda each: each.last_use, default=None)
        if oldest is None:
            return False
        try:
            oldest.move_to(self._spilled(oldest.table.read()))
        except SPMDError as error:  # No row is lost, and queries have that much less room.
            logger.warning("a result of execute() stays in memory: %s", error)
            oldest.pin(1)
        return True

    def _start_evictor(self) -> None:
        """It ends with the cache."""
        requests, evict = self._requests, weakref.WeakMethod(self._evict_while_crowded)

        def serve() -> None:
            while requests.get() and (method := evict()):
                method()
                del method

        if not self._has_evictor:
            threading.Thread(target=serve, name="spmd-evict", daemon=True).start()
            weakref.finalize(self, requests.put, False)
            self._has_evictor = True

    def _evict_while_crowded(self) -> None:
        with self._one_at_a_time:
            while self._pool.is_crowded and self._evict_one():
                pass

    def _spilled(
        self, rows: pl.DataFrame, count: Callable[[int], None] = lambda _: None
    ) -> MaterializedTable:
        file = SpillFile(self._pool, SpillCompression())
        extents = list(file.write_in_parts(rows, self._workspace.batch_bytes))
        count(sum(each.length for each in extents))
        return SpilledTable(file, extents, dict(rows.schema), self._workspace)


def _with_own_buffers(table: MaterializedTable) -> MemoryTable:
    height = max(1, table.height * _COPIED_AT_ONCE // max(1, table.bytes))
    return MemoryTable(
        joined([*map(compacted, table.batches(height))] or [compacted(table.read())])
    )
