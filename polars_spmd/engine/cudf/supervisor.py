"""Runs calls into rapidsmpf so that a failure on one rank is raised on all."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.query_scope import open_query_scope
from polars_spmd.collectives.api.scopes import collective_id_scope
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.common.errors import QueryCancelledError, ScopeError, SPMDError
from polars_spmd.common.waiting import wait_interruptibly
from polars_spmd.engine.host.threads import start_query_thread

T = TypeVar("T")

# Seconds that the thread of a failed call gets to end, before it counts as stuck.
_GRACE = 5.0


class CallSupervisor:
    """Runs each call on a thread of its own, and waits for that thread or for any rank's failure.

    rapidsmpf waits for ever for a rank that has failed, and nothing can interrupt it.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._left_behind: list[threading.Thread] = []

    def run(self, kind: str, work: Callable[[], T]) -> T:
        """Collective, and takes one ID. `work` owns a scope, in which it can take leases."""
        comm = self._comm
        if not endpoint_of(comm).current().is_callers():
            raise ScopeError(
                f"{kind} cannot take an ID here: this thread or task does not own the current "
                "scope. Name a scope around it, the same on every rank: "
                '`with polars_spmd.collective_id_scope(engine.spmd_comm, name="..."):`'
            )
        results: list[T] = []
        has_news = threading.Event()

        def on_own_thread() -> None:
            with contextlib.suppress(BaseException), collective_id_scope(comm, kind):
                try:
                    results.append(work())
                except BaseException as error:
                    query.fail(error)
                    raise
            has_news.set()

        def stop() -> None:
            query.fail(QueryCancelledError(f"rank {comm.rank} is exiting"))

        thread = None
        try:
            with collective_id_scope(comm):
                query = open_query_scope(comm, lambda: None)
                try:
                    if self.is_stuck():
                        raise SPMDError(
                            f"rank {comm.rank} is still inside an earlier call that failed on "
                            "another rank, and rapidsmpf cannot be interrupted. Restart the job"
                        )
                    query.enter(Signature(kind), None)
                    query.on_failure(has_news.set)
                    context = contextvars.copy_context()
                    thread = start_query_thread(
                        lambda: context.run(on_own_thread), stop, f"cudf-polars {kind}"
                    )
                    wait_interruptibly(has_news.wait)
                except BaseException as error:
                    query.finish(error)
                    raise
                query.finish(None)
        except BaseException:
            if thread is not None:
                self._left_behind.append(thread)
            raise
        return results.pop()

    def is_stuck(self) -> bool:
        """Whether the thread of a failed call is still inside cudf-polars."""
        for thread in self._left_behind.copy():
            thread.join(_GRACE)
            if thread.is_alive():
                return True
            with contextlib.suppress(ValueError):  # Another caller was quicker.
                self._left_behind.remove(thread)
        return False
