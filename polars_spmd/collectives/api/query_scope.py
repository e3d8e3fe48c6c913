"""Gives a query its operation ID, its exchanges, and one outcome on all ranks."""

import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import polars as pl

from polars_spmd.collectives.algorithms.all_gather import all_gather, swap_with_all
from polars_spmd.collectives.algorithms.all_to_all import DEFAULT_OPTIONS, AllToAll, ExchangeOptions
from polars_spmd.collectives.api.communicator import Communicator, endpoint_of, operation_at
from polars_spmd.collectives.api.step_communicator import StepCommunicator
from polars_spmd.collectives.progress.endpoint import not_the_owner
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.serialization import wire
from polars_spmd.common.waiting import wait_interruptibly

T = TypeVar("T")


def open_query_scope(
    comm: Communicator,
    identify: Callable[[], str | None],
    options: ExchangeOptions = DEFAULT_OPTIONS,
    name: str | None = None,
) -> "QueryScope":
    """Take a query's ID, on the user's thread or task. Never blocks.

    Ranks match a query that has a `name` by that, and by how often it has been used. Without one,
    `identify` is called if the caller does not own the current scope. It returns the query's
    fingerprint, or `None` if swapping the query with an equal one could change anything.
    """
    endpoint = endpoint_of(comm)
    ownership = endpoint.current()
    if name is not None:
        key = endpoint.tree.take(ownership.scope, f"query {name!r}")
    elif ownership.is_callers():
        key = endpoint.tree.take(ownership.scope)
    elif (fingerprint := identify()) is not None:
        key = endpoint.tree.take(ownership.scope, f"query:{fingerprint}")
    else:
        raise not_the_owner(
            "a query that its plan alone does not identify (one with a UDF or an unseeded random "
            "function, say)",
            'Or name the query: `engine=engine.with_options(name="...")`',
        )
    return QueryScope(operation_at(comm, key), options)


def run_collectively(comm: Communicator, call: str, work: Callable[[str], T]) -> T:
    """Return on all ranks or raise on all. `work` is local, and is given the call's ID."""
    with operation_at(comm, endpoint_of(comm).take(call)) as operation:
        result = work(operation.id)
        operation.start(Signature(call))
        return result


class QueryScope:
    """One query on one rank. Any thread may use it; every rank calls `finish` exactly once.

    Once the query has failed on any rank, `allgather` and exchanges raise `QueryAborted`.

    Exchanges under different indexes are independent: each has its own credit, and ranks may start
    them in any order. But `send`, `finish` and `allgather` block until the other ranks take part,
    so a rank must not put off starting one exchange until another ends, unless all ranks do.
    """

    def __init__(self, operation: Operation, options: ExchangeOptions) -> None:
        self._operation = operation
        self._options = options
        self.id = operation.id
        # The ID without its last number: the same for equal queries that have a fingerprint.
        self.series = self.id.rpartition("#")[0]
        self.rank = operation.rank
        self.size = operation.size
        self._used_indexes: set[int] = set()
        self._has_entered = False

    @property
    def seconds_waited(self) -> float:
        """For other ranks' data or credit, by the calling thread so far."""
        return self._operation.seconds_waited[threading.get_ident()]

    def enter(self, signature: Signature, observations: Any) -> list[Any]:
        """Wait until all ranks have entered and rank 0 admits the query; return what each saw."""
        try:
            entered = self.enter_async(signature, observations)
            wait_interruptibly(lambda seconds: wait([entered], seconds).done)
            return entered.result()
        except BaseException as error:
            self.fail(error)
            raise

    def enter_async(self, signature: Signature, observations: Any) -> Future[list[Any]]:
        """`enter` without a waiting thread. Callbacks may run on the progress thread."""
        operation = self._operation
        future: Future[list[Any]] = Future()
        future.set_running_or_notify_cancel()

        def resolve() -> None:
            if (agreed := operation.agreed_error()) is not None:
                future.set_exception(agreed)
                return
            try:
                blobs = operation.payloads or ()
                # Most ranks see the same.
                seen = {blob: pickle.loads(blob) for blob in set(blobs) if blob is not None}
                result = [observations if blob is None else seen[blob] for blob in blobs]
            except (Exception, pl.exceptions.PanicException) as error:
                operation.fail(error)
                future.set_exception(error)
            else:
                future.set_result(result)

        self._has_entered = True
        encoded = None
        try:
            encoded = wire.dumps(observations) if self.size > 1 else None
        except Exception as error:
            operation.fail(error)
        operation.enter(signature, Weight.QUERY, encoded, resolve)
        return future

    def allgather(self, index: int, value: Any) -> list[Any]:
        """All ranks' values, in rank order. `index` is one that the planner fixed."""
        self._use(index)
        if self.size == 1:
            return [value]
        received = swap_with_all(self._operation, index, value, self._options)
        return [received.get(rank, value) for rank in range(self.size)]

    def exchange(
        self,
        index: int,
        deliver: Callable[[int, pl.DataFrame], None],
        room: int | None = None,
        *,
        to_all: bool = False,
    ) -> AllToAll:
        """With `to_all`, which all ranks pass alike, every frame must be sent to all ranks."""
        self._use(index)
        kind = all_gather if to_all else AllToAll
        return kind(self._operation, index, deliver, room, self._options)

    @contextmanager
    def communicator(self, index: int) -> Iterator[StepCommunicator]:
        """Collective: a communicator for one step of the query, which ends with the block.

        Leave the block only once all ranks are known to be done with it, or the query has failed.
        """
        step = StepCommunicator(self._operation, index)
        try:
            self.allgather(index, None)  # No rank may use it before all have attached it.
            yield step
        finally:
            step.dissolve()

    def fail(self, error: BaseException) -> None:
        """Fail the query on all ranks, unless it has already failed or ended. Never blocks."""
        self._operation.fail(error)

    def on_failure(self, callback: Callable[[], None]) -> None:
        """Call the quick `callback` once, when this rank learns that the query has failed."""
        self._operation.call_on_failure(callback)

    def finish(self, error: BaseException | None) -> None:
        """Return on all ranks, or raise the agreed error on all ranks."""
        if error is None and not self._has_entered:
            error = RuntimeError("a query was finished without being entered")
        try:
            self._operation.finish(error)
        finally:
            del error  # The traceback holds this frame, which must not hold the error.

    def _use(self, index: int) -> None:
        operation = self._operation
        operation.check()
        if index < 0:  # Termination detection has those.
            raise ValueError(f"an exchange's index cannot be negative: {index}")
        with operation.changed:
            if operation.payloads is None or operation.is_over:
                raise RuntimeError(f"query {self.id} is not running")
            if index in self._used_indexes:
                raise RuntimeError(f"query {self.id} has already used index {index}")
            self._used_indexes.add(index)
