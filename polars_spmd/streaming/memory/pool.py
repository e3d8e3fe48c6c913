"""One rank's memory, shared by all running queries of an engine.

Nobody waits for memory: its holder may be waiting for a rank that waits for the one who asks.
A request is granted or refused at once, and whoever is refused goes to disk.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

_NO_COLUMNS = pl.selectors.by_name([]).as_expr()
# A smaller reservation is not worth a node in a plan.
_LEAST_ATTACHED = 1 << 18
# Above this fraction of the limit, cached tables that no query reads make room.
_FULL_FOR_CACHE = 0.875


@dataclass(frozen=True)
class PoolStatistics:
    """A snapshot of a pool's counters."""

    used: int
    peak: int
    # Bytes ever written to spill files and read from them, and the files that exist now.
    spilled: int
    read_back: int
    open_files: int


class _Usage:
    """The bytes that are held against a limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Tables that could go to disk are a part of what is used; promises are not.
        self.used = self.in_tables = self.promised = 0

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    def fits(self, size: int, up_to: float, tables_up_to: float, limit: float = 0) -> bool:
        """The fractions are of `limit`, if that is given."""
        limit = limit or self.limit
        return self.used + size <= up_to * limit and self.in_tables + size <= tables_up_to * limit


class MemoryPool(_Usage):
    """Counts the bytes that queries hold against `limit`. Any thread may use it."""

    def __init__(self, limit: int, spill_dir: str) -> None:
        super().__init__(limit)
        self.spill_dir = spill_dir
        # Reentrant, because the garbage collector can release a reservation between any two lines.
        self.lock = threading.RLock()
        # Those whose plans are running.
        self.consumers: list[MemoryConsumer] = []
        # In cached tables that no query reads. They are not `used`, since they make way.
        self.evictable = 0
        # Asks the cache to make way. It must not block.
        self.evict: Callable[[], None] = lambda: None
        self._peak = self._spilled = self._read_back = self._open_files = 0

    @property
    def is_crowded(self) -> bool:
        return self.evictable > 0 and self.used + self.evictable > _FULL_FOR_CACHE * self.limit

    @property
    def share(self) -> float:
        """An equal share of the limit, for each running query."""
        return self.limit / max(1, sum(not each.has_ended for each in self.consumers))

    def count(self, *, used: int = 0, evictable: int = 0) -> None:
        with self.lock:
            self.used += used
            self.evictable += evictable
            self._peak = max(self._peak, self.used + self.evictable)
            if used + evictable > 0 and self.is_crowded:
                self.evict()

    def statistics(self) -> PoolStatistics:
        with self.lock:
            used = self.used + self.evictable
            return PoolStatistics(
                used, self._peak, self._spilled, self._read_back, self._open_files
            )

    def count_spill(self, *, written: int = 0, read: int = 0, files: int = 0) -> None:
        with self.lock:
            self._spilled += written
            self._read_back += read
            self._open_files += files


class MemoryConsumer(_Usage):
    """One query's part of a memory pool, within a limit of its own."""

    def __init__(self, pool: MemoryPool, limit: int | None = None) -> None:
        super().__init__(min(limit or pool.limit, pool.limit))
        self.pool = pool
        # The part of `used` that has no way to disk. The rest is taken only because it is free.
        self.required = 0
        # Then its bytes are about to be free, and no other query fails for them.
        self.has_ended = False
        # Fails the query, because one that holds less needs the memory. It must not block.
        self.give_way: Callable[[], None] = lambda: None

    def has_room(self, size: int, up_to: float, tables_up_to: float) -> bool:
        """Within its equal share a query may fill the pool, so larger holders spill first."""
        pool = self.pool
        if not self.fits(size, up_to, tables_up_to):
            return False
        return pool.fits(size, up_to, tables_up_to) or (
            pool.share < pool.limit
            and size <= pool.free
            and self.fits(size, up_to, tables_up_to, pool.share)
        )

    def first_to_fail(self, size: int) -> "MemoryConsumer | None":
        """The query that has to end if this one cannot do without `size` more.

        Only what is required counts, so that none fails for memory that it could have done without.
        """
        pool, needed = self.pool, self.required + size
        if self.used + size > self.limit:
            return self
        leaving = sum(each.used for each in pool.consumers if each.has_ended)
        if needed <= pool.share or pool.used - leaving + size <= pool.limit:
            return None
        larger = (each for each in pool.consumers if each.required > needed and not each.has_ended)
        return max(larger, key=lambda each: each.required, default=self)


class MemoryReservation:
    """Bytes of a memory pool, held until `release` or until nothing refers to the reservation."""

    def __init__(self, consumer: MemoryConsumer) -> None:
        self._consumer = consumer
        self._pool = consumer.pool
        self.bytes = 0
        self._in_tables = self._promised = self._required = 0

    def grow(self, size: int, *, up_to: float, tables_up_to: float = math.inf) -> bool:
        """Take `size` more, unless over that fraction of the limit would then be held.

        With `tables_up_to` it is for rows that could go to disk, which take at most that fraction.
        """
        with self._pool.lock:
            if size and not self._consumer.has_room(size, up_to, tables_up_to):
                return False
            self._count(size, in_tables=size if tables_up_to < math.inf else 0)
            return True

    def grow_required(self, size: int, *, always: bool) -> bool:
        """`grow` for what has no way to disk. It may fail a query that holds more of that."""
        with self._pool.lock:
            failing = None if always else self._consumer.first_to_fail(size)
            if failing is self._consumer:
                return False
            if failing is not None:
                failing.has_ended = True
            self._count(size, required=size)
        if failing is not None:
            failing.give_way()
        return True

    def promise(self, size: int, *, up_to: float) -> bool:
        """Note an upper bound for work that reserves as it goes. Only other promises count it."""
        with self._pool.lock:
            usages = self._pool, self._consumer
            if not all(each.fits(each.promised + size, up_to, math.inf) for each in usages):
                return False
            self._count(0, promised=size)
            return True

    def grow_by_what_is_free(self, least: int, most: int) -> None:
        with self._pool.lock:
            self._count(max(least, min(most, self._pool.free, self._consumer.free)))

    def shrink_to(self, size: float) -> None:
        """Give back what exceeds `size`. Not for the reservation of a table."""
        with self._pool.lock:
            self._count(min(0, int(size) - self.bytes))

    def attach(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """`frame`, such that it and every LazyFrame built on it keep this reservation alive.

        The reference is a function that renames no columns, which the optimiser drops. One in
        `pipe_with_schema` would double the time to plan with each level of nesting.
        """
        if self.bytes < _LEAST_ATTACHED:
            return frame

        def rename(name: str, _reservation: MemoryReservation = self) -> str:
            return name

        return frame.with_columns(_NO_COLUMNS.name.map(rename))

    def release(self) -> None:
        with self._pool.lock:
            self._count(-self.bytes, -self._in_tables, -self._promised, -self._required)

    def _count(self, size: int, in_tables: int = 0, promised: int = 0, required: int = 0) -> None:
        self.bytes += size
        self._in_tables += in_tables
        self._promised += promised
        for usage in (self._pool, self._consumer):
            usage.in_tables += in_tables
            usage.promised += promised
        self._required += required
        self._consumer.required += required
        self._consumer.used += size
        self._pool.count(used=size)

    def __del__(self) -> None:
        self.release()
