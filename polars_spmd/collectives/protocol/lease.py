"""Agrees on a range of rapidsmpf's IDs, in steps that a thread or the simulation runs."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from msgspec.msgpack import decode, encode

from polars_spmd.common.errors import SPMDError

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


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Step: run a brief operation, and answer with all ranks' payloads."""

    kind: str
    payload: bytes = b""


@dataclass(frozen=True, slots=True)
class AwaitTurn:
    """Step: pass a callback to `subscribe`, and wait until it is called."""

    subscribe: Callable[[Callable[[], None]], None]


@dataclass(frozen=True, slots=True)
class UseIds:
    """Step: run the program's block with the leased IDs."""

    ids: range


LeaseStep = Rendezvous | AwaitTurn | UseIds
LeaseSteps = Generator[LeaseStep, list[bytes], None]


def lease_steps(pool: LeasePool, name: str, count: int) -> LeaseSteps:
    """One rank's part in the lease called `name`. If a step fails, close the generator."""
    kind = f"lease_op_ids(count={count})"
    # A place in the queue holds up other leases, so it must not wait for a rank's program.
    yield Rendezvous(kind)
    place = pool.join(name)
    try:
        offers = yield Rendezvous(f"the queueing of {kind}", encode(place.ticket))
        yield AwaitTurn(partial(pool.await_turn, place, max(map(decode, offers))))
        states = yield Rendezvous(f"the choice of {kind}", encode(pool.state()))
        cursors, taken = zip(*map(decode, states), strict=True)
        ids, cursor = _next_free(count, max(cursors), chain(*taken), pool.id_count)
        pool.take(ids, cursor)
    finally:
        pool.leave(place)
    # An abandoned communicator can fail the choice on some ranks only. Those have not set the IDs
    # aside, so no rank may send under them yet.
    yield Rendezvous(f"the start of {kind}")
    yield UseIds(ids)
    # After a failure, messages under these IDs may still be on their way. So no `finally`.
    yield Rendezvous(f"the end of {kind}")
    pool.give_back(ids)


def _next_free(
    count: int, cursor: int, taken: Iterable[tuple[int, int]], id_count: int
) -> tuple[range, int]:
    """The first free range from `cursor` on, wrapping around, and the cursor after it."""
    gaps = list(_gaps(taken, id_count))
    lap, offset = divmod(cursor, id_count)
    for base, earliest in ((lap * id_count, offset), ((lap + 1) * id_count, 0)):
        for gap in gaps:
            start = max(gap.start, earliest)
            if start + count <= gap.stop:
                return range(start, start + count), base + start + count
    raise SPMDError(
        f"out of operation IDs: {count} in a row are needed, but of {id_count} only "
        f"{sum(map(len, gaps))} are free on all ranks, and at most "
        f"{max(map(len, gaps), default=0)} in a row. Lease fewer, or end other leases first. "
        "The IDs of a lease that failed come back only when the ranks are restarted"
    )


def _gaps(taken: Iterable[tuple[int, int]], id_count: int) -> Iterator[range]:
    free_from = 0
    for start, stop in [*sorted(taken), (id_count, id_count)]:
        if start > free_from:
            yield range(free_from, start)
        free_from = max(free_from, stop)
