"""Leases ranges of rapidsmpf's operation IDs, the same on all ranks of a communicator."""

import numbers
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of, operation_at
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol import lease
from polars_spmd.collectives.protocol.ids import Signature, show
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.protocol.scope_tree import Scope
from polars_spmd.collectives.transports.threads import ThreadTransport
from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.waiting import wait_interruptibly

# A rank that is a process has a progress thread for each mpi4py communicator that it was given.
_PROCESS_POOL = lease.LeasePool()
_THREAD_POOLS: WeakKeyDictionary[ProgressThread, lease.LeasePool] = WeakKeyDictionary()


@contextmanager
def lease_op_ids(comm: Communicator, count: int) -> Iterator[range]:
    """Agree on `count` consecutive operation IDs for rapidsmpf, all below 2**20.

    The range is the same on all ranks of `comm`, and disjoint from every other lease that any of
    them holds, on whichever communicator. Entering and leaving are collective, and together take
    one ID of the current scope. An exception that leaves the block on one rank is raised on the
    others when they leave it, and that range is never leased again.
    """
    endpoint = endpoint_of(comm)
    # Never the current scope: leases may end in any order, and on any thread.
    scope = endpoint.tree.open(endpoint.owned_scope("lease_op_ids"))
    try:
        yield from _follow_steps(comm, scope, count)
    except BaseException as error:
        endpoint.leave_scope(scope, error)
        raise
    endpoint.leave_scope(scope, None)


def _follow_steps(comm: Communicator, scope: Scope, count: int) -> Iterator[range]:
    endpoint = endpoint_of(comm)
    pool = _PROCESS_POOL
    if isinstance(endpoint.progress._transport, ThreadTransport):
        pool = _THREAD_POOLS.setdefault(endpoint.progress, lease.LeasePool())

    def next_operation() -> Operation:
        return operation_at(comm, endpoint.tree.take(scope))

    steps = None
    try:
        steps = lease.lease_steps(pool, endpoint.name + show(scope.path), _valid_count(count, pool))
        step: lease.LeaseStep | None = next(steps)
        while step is not None:
            answer = []
            match step:
                case lease.Rendezvous():
                    answer = _rendezvous(next_operation(), step)
                case lease.AwaitTurn():
                    turn = threading.Event()
                    step.subscribe(turn.set)
                    wait_interruptibly(turn.wait)
                case lease.UseIds():
                    yield step.ids
            step = _advance(steps, answer)
    except GeneratorExit:
        assert steps is not None
        _end_without_waiting(next_operation(), steps)
        raise
    except BaseException as error:
        if steps is not None:
            steps.close()
        # The others are in the next operation or on their way to it, and all get one error there.
        next_operation().finish(error)
        raise


def _advance(steps: lease.LeaseSteps, answer: list[bytes]) -> lease.LeaseStep | None:
    with suppress(StopIteration):
        return steps.send(answer)
    return None


def _rendezvous(operation: Operation, rendezvous: lease.Rendezvous) -> list[bytes]:
    with suppress(QueryAborted):
        operation.start(Signature(rendezvous.kind), payload=rendezvous.payload)
    operation.finish(None)
    return [payload or b"" for payload in operation.payloads or ()]


def _end_without_waiting(operation: Operation, steps: lease.LeaseSteps) -> None:
    """For a generator that is closed inside the block, perhaps by the garbage collector."""

    def conclude() -> None:
        if operation.agreed_error() is None:
            _advance(steps, [])

    end = _advance(steps, [])
    assert isinstance(end, lease.Rendezvous)
    operation.enter(Signature(end.kind), Weight.BRIEF, end.payload, conclude)


def _valid_count(count: object, pool: lease.LeasePool) -> int:
    if not isinstance(count, numbers.Integral) or isinstance(count, bool):
        raise TypeError(f"count must be an integer, not {count!r}")
    if not 1 <= int(count) <= pool.id_count:
        raise ValueError(f"count must be from 1 to {pool.id_count}, not {count}")
    return int(count)
