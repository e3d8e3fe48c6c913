"""One query's use of the memory pool and the disk, with the rules for how much it may take."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polars_spmd.common.errors import QueryAborted, SPMDError
from polars_spmd.common.sizes import show_size
from polars_spmd.streaming.memory.compression import SpillCompression
from polars_spmd.streaming.memory.pool import MemoryConsumer, MemoryPool, MemoryReservation
from polars_spmd.streaming.memory.spill_file import SpillFile

# All are fractions of the limit. What could go to disk stops short of it, and so leaves room for
# what cannot: tables together take at most the first, and fill the memory pool up to the second.
ALL_TABLES = 0.5
_FULL_FOR_TABLES = 0.875
_FULL_FOR_STEPS = 0.75
_FULL_FOR_CONCURRENT = 0.25
LARGEST_PIECE = 0.4
_SMALLEST_PIECE = 1 / 32
_BATCH = 1 / 48
# A table up to this size is never refused, whatever other queries hold.
SMALL_TABLE = 1 / 8


class Workspace:
    """Makes one query's reservations and spill files, and frees them all in `close`."""

    def __init__(
        self,
        pool: MemoryPool,
        *,
        always_spill: bool,
        limit: int | None = None,
        title: str = "the query",
    ) -> None:
        """`limit` is the query's own part of the pool's. Errors call the query by its `title`."""
        self._consumer = MemoryConsumer(pool, limit)
        self._title = title
        self.limit = self._consumer.limit
        self.batch_bytes = int(self.limit * _BATCH)
        self.always_spill = always_spill
        # While steps run on a GPU: the most that one of them may take there.
        self.device_room: int | None = None
        # Gives the function that is told of the bytes that a new store writes to disk.
        self.spill_counter: Callable[[], Callable[[int], None]] = lambda: lambda _: None
        self._error: Exception | None = None
        self._pool = pool
        self._compression = SpillCompression(alternates=always_spill)
        self._lock = threading.Lock()
        self._reservations: weakref.WeakSet[MemoryReservation] = weakref.WeakSet()
        self._closers: dict[Callable[[], None], None] = {}
        self._releases: list[Callable[[], None]] = []
        self._has_ended = False

    @property
    def used(self) -> int:
        return self._consumer.used

    def start(self, fail: Callable[[BaseException], None]) -> None:
        """From now until `close` the query has a share of the pool, and may have to give way."""

        def give_way() -> None:
            cause = f"{self._title} was stopped, since other queries need memory"
            fail(SPMDError(f"{cause}. {self._crowding()}. Raise memory_limit, or run it alone"))

        with self._pool.lock:
            self._consumer.give_way = give_way
            self._pool.consumers.append(self._consumer)

    def stop(self) -> None:
        self._has_ended = self._consumer.has_ended = True

    def check(self) -> None:
        if self._has_ended:
            raise QueryAborted

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """For code that Polars calls, whose errors it may report as other types."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error
            raise

    @contextmanager
    def unwrapping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._error is None:
                raise
            raise self._error from None

    def reservation(self) -> MemoryReservation:
        reservation = MemoryReservation(self._consumer)
        with self._lock:
            self._reservations.add(reservation)
        return reservation

    def keeps(self, reservation: MemoryReservation, size: int) -> bool:
        """Grow the reservation of a table that could go to disk instead."""
        return not self.always_spill and reservation.grow(
            size, up_to=_FULL_FOR_TABLES, tables_up_to=ALL_TABLES
        )

    def reserve(self, size: float) -> MemoryReservation | None:
        """Room for a step to run in one go, if there is."""
        if self.always_spill or size > (self.device_room or self.limit):
            return None
        reservation = self.reservation()
        return reservation if reservation.grow(int(size), up_to=_FULL_FOR_STEPS) else None

    def reserve_concurrent(self, size: float) -> MemoryReservation | None:
        """Room for a stage to run beside others, if the pool is then still mostly free."""
        if size > self.limit:
            return None
        reservation = self.reservation()
        return reservation if reservation.promise(int(size), up_to=_FULL_FOR_CONCURRENT) else None

    def reserve_piece(self) -> MemoryReservation:
        """Room to work on one piece. There always is a little, or a query could not go on."""
        reservation = self.reservation()
        most = min(int(self.limit * LARGEST_PIECE), self.device_room or self.limit)
        reservation.grow_by_what_is_free(min(int(self.limit * _SMALLEST_PIECE), most), most)
        return reservation

    def require(
        self, size: int, what: str, remedy: str = "", held: MemoryReservation | None = None
    ) -> MemoryReservation:
        """Room for something that has no way to disk, or an error. It grows what is `held`."""
        reservation = held or self.reservation()
        needed = reservation.bytes + size
        if reservation.grow_required(size, always=needed <= self.limit * SMALL_TABLE):
            return reservation
        self.check()
        is_crowded = self.used + size <= self.limit
        usage = self._pool if is_crowded else self._consumer
        in_use = f", of which {show_size(usage.used - reservation.bytes)} is in use"
        in_use *= needed <= self.limit
        whose = "its query's " if usage.limit < self._pool.limit else ""
        raise SPMDError(
            f"{what} does not fit in memory: it needs at least {show_size(needed)} on this rank, "
            f"and {whose}memory_limit is {show_size(usage.limit)}{in_use}. "
            f"{f'{self._crowding()}. ' * is_crowded}Raise memory_limit{remedy and ', or '}{remedy}"
        )

    def _crowding(self) -> str:
        return (
            f"Of the {len(self._pool.consumers)} queries that share this rank's "
            f"{show_size(self._pool.limit)}, {self._title} holds the most that cannot spill: "
            f"{show_size(self._consumer.required)}"
        )

    def spill_file(self) -> SpillFile:
        with self._lock:
            self.check()
            file = SpillFile(self._pool, self._compression)
            self._closers[file.close] = None
        return file

    def disown(self, file: SpillFile) -> None:
        with self._lock:
            self.check()
            self._closers.pop(file.close, None)

    def on_release(self, release: Callable[[], None]) -> None:
        self._releases.append(release)

    def remove_files(self) -> None:
        """Any thread may call it, even while the query's own thread is still inside Polars."""
        with self._lock:
            self._has_ended = True
        for close in self._closers:
            close()

    def release(self) -> None:
        """Give back all memory. What is still referred to, such as a result, no longer counts."""
        with self._lock:
            reservations = list(self._reservations)
        for reservation in reservations:
            reservation.release()
        while self._releases:
            self._releases.pop()()

    def close(self) -> None:
        self.remove_files()
        self._error = None
        self.release()
        with self._pool.lock:
            self._consumer.give_way = lambda: None  # It refers back to this object.
            if self._consumer in self._pool.consumers:
                self._pool.consumers.remove(self._consumer)
