"""One rank's record of rapidsmpf's operation IDs, and the queue of leases that want some."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

# rapidsmpf gives 20 bits of a message's tag to the operation.
ID_COUNT = 1 << 20


@dataclass(eq=False, slots=True)
class QueueSlot:
    """A lease's place in one rank's queue."""

    ticket: int
    # The same on all of the lease's ranks, so that equal tickets are ordered alike everywhere.
    name: str
    on_turn: Callable[[], None] | None = None


class LeasePool:
    """Tracks the leased IDs of all communicators of a rank. Any thread may use it.

    Leases choose their ranges one at a time. Were each rank to serve them as they come, two leases
    could each be first on one rank and wait for the other. So the queue is ordered as in Skeen's
    atomic multicast: each rank offers a ticket, and the highest offer counts on all of them. A
    ticket only ever rises, so a lease that is first with its final ticket stays first.
    """

    def __init__(self, id_count: int = ID_COUNT) -> None:
        self.id_count = id_count
        # Reentrant, because the garbage collector can close a generator that holds a lease.
        self._lock = threading.RLock()
        self._last_ticket = 0
        self._queue: list[QueueSlot] = []
        self._taken: set[range] = set()
        # Where the latest lease ended. It counts on through wrap-arounds.
        self._cursor = 0

    def join(self, name: str) -> QueueSlot:
        with self._lock:
            self._last_ticket += 1
            place = QueueSlot(self._last_ticket, name)
            self._queue.append(place)
        return place

    def await_turn(self, place: QueueSlot, ticket: int, on_turn: Callable[[], None]) -> None:
        """Move `place` to its final `ticket`, and call the quick `on_turn` once it is first."""
        with self._lock:
            self._last_ticket = max(self._last_ticket, ticket)
            place.ticket, place.on_turn = ticket, on_turn
            self._call_first()

    def leave(self, place: QueueSlot) -> None:
        with self._lock:
            self._queue.remove(place)
            self._call_first()

    def state(self) -> tuple[int, list[tuple[int, int]]]:
        """The cursor, and the start and stop of each taken range."""
        with self._lock:
            return self._cursor, sorted((ids.start, ids.stop) for ids in self._taken.copy())

    def take(self, ids: range, cursor: int) -> None:
        with self._lock:
            self._taken.add(ids)
            self._cursor = cursor

    def give_back(self, ids: range) -> None:
        with self._lock:
            self._taken.remove(ids)

    def _call_first(self) -> None:
        first = min(self._queue, key=lambda place: (place.ticket, place.name), default=None)
        if first is not None and first.on_turn is not None:
            on_turn, first.on_turn = first.on_turn, None
            on_turn()
