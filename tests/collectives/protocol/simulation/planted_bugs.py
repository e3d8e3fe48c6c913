"""Ways of numbering operations, leasing IDs and exchanging items that look right, and are not."""

from collections.abc import Callable
from itertools import count

from polars_spmd.collectives.algorithms.all_to_all import AllToAll
from polars_spmd.collectives.protocol.ids import IN_ORDER, IdPath
from polars_spmd.collectives.protocol.lease import (
    LeasePool,
    LeaseSteps,
    QueueSlot,
    Rendezvous,
    UseIds,
    lease_steps,
)
from polars_spmd.collectives.protocol.scope_tree import Scope, ScopeTree


class _FlatIds(ScopeTree):
    """Never accuses a rank of skipping, so that only the numbering itself is on trial."""

    def why_never(self, path: IdPath) -> str | None:
        return None


def one_pool_per_process() -> Callable[[], ScopeTree]:
    """The lowest ID that this process is not using. It is handed back when its operation ends."""
    in_use: set[int] = set()

    class Pool(_FlatIds):
        def take(self, scope: Scope, label: str = IN_ORDER) -> IdPath:
            number = next(number for number in count() if number not in in_use)
            in_use.add(number)
            return (("pool", number),)

        def release(self, path: IdPath) -> None:
            if path[0][0] == "pool":
                in_use.discard(path[0][1])
            else:
                super().release(path)

    return Pool


def one_pool_per_query() -> Callable[[], ScopeTree]:
    """Each query and scope counts from zero, and the ID does not say whose count it is."""

    class Pool(_FlatIds):
        def take(self, scope: Scope, label: str = IN_ORDER) -> IdPath:
            path = super().take(scope, label)
            super().release(path)
            return (("pool", path[-1][1]),)

    return Pool


class PoolWithoutQueue(LeasePool):
    """Leases choose at the same time, each from what it saw free."""

    def await_turn(self, place: QueueSlot, ticket: int, on_turn: Callable[[], None]) -> None:
        on_turn()


class PoolInOrderOfArrival(LeasePool):
    """Each rank serves leases in the order in which they reached it."""

    def await_turn(self, place: QueueSlot, ticket: int, on_turn: Callable[[], None]) -> None:
        super().await_turn(place, place.ticket, on_turn)


def give_back_after_failure(pool: LeasePool, name: str, count: int) -> LeaseSteps:
    """A `finally` returns the range, however the lease ends."""
    steps, answer, ids = lease_steps(pool, name, count), None, None
    try:
        while True:
            step = steps.send(answer)
            ids = step.ids if isinstance(step, UseIds) else ids
            answer = yield step
    except StopIteration:
        return
    except GeneratorExit:
        steps.close()
        if ids is not None:
            pool.give_back(ids)
        raise


def give_back_unconfirmed(pool: LeasePool, name: str, count: int) -> LeaseSteps:
    """A rank returns the range when its own block ends, and only then meets the others."""
    steps, answer = lease_steps(pool, name, count), None
    try:
        while not isinstance(step := steps.send(answer), UseIds):
            answer = yield step
    finally:
        steps.close()
    yield step
    pool.give_back(step.ids)
    yield Rendezvous("the end")


def send_to_all(exchange: AllToAll, parcels, peers, send=AllToAll.send_parcels) -> None:
    """Each item goes to every other rank, as in an all-gather."""
    send(exchange, parcels, exchange._others(range(exchange._operation.size)))


def expect_no_parcels(exchange: AllToAll, detect=AllToAll._detect_termination) -> int:
    """Once all ranks have sent everything, what has arrived is taken to be all."""
    detect(exchange)
    return exchange._arrived


def count_without_waking(exchange: AllToAll, source: int) -> None:
    exchange._arrived += 1
