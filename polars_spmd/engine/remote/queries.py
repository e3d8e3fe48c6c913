"""The queries that a remote engine is running, each on a thread of the driver."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar, cast

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import inside_query
from polars_spmd.engine.base.options import CLOSED
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.host.call_site import warning_at_caller
from polars_spmd.engine.host.threads import start_query_thread
from polars_spmd.engine.profiling.progress import Progress, ProgressOption
from polars_spmd.engine.remote.backend import reporting_shutdown, succeeded
from polars_spmd.engine.remote.messages import SLOW_SECONDS
from polars_spmd.engine.remote.query import RemoteQuery
from polars_spmd.engine.remote.worker import Worker
from polars_spmd.engine.remote.worker_pool import WorkerPool
from polars_spmd.streaming.runtime.records import Profile

T = TypeVar("T")
# What a query's thread does, and returns to the caller.
Work = Callable[[RemoteQuery], Any]

# Seconds that cancelled queries get to clear up.
_CANCEL_GRACE = 5.0


class RunningQueries:
    """Starts queries on threads, shows their progress, and ends them when the engine closes."""

    def __init__(self, pool: WorkerPool, progress: ProgressOption) -> None:
        self._pool = pool
        self._running: dict[Future[Any], RemoteQuery] = {}
        self._progress = Progress(progress, partial(_slow_queries, pool, self._running))
        self.unfetched = UnfetchedSinks()
        self.is_closing = False

    def new_query(self) -> RemoteQuery:
        if self.is_closing:
            raise SPMDError(CLOSED)
        return RemoteQuery(self._pool, warning_at_caller())

    def run(self, work: Callable[[RemoteQuery], T]) -> T:
        return cast(T, handles.BackgroundQuery(self.start(work)).fetch_blocking())

    def start(
        self, work: Work, query: RemoteQuery | None = None, *, frames: Sequence[pl.LazyFrame] = ()
    ) -> handles.QueryHandle:
        """On a thread of its own, so that Ctrl-C cannot leave a query or a repair half done.

        `frames` are the plans of a query whose outcome the program might never look at.
        """
        query = query or self.new_query()
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def work_with_progress() -> Any:
            self._progress.watch()
            try:
                with inside_query(), reporting_shutdown(self._pool.backend):
                    return work(query)
            finally:
                if (profile := query.profile) is not None:
                    self._progress.end(profile.seconds, lambda: profile)

        def complete() -> None:
            try:
                outcome.set_result(work_with_progress())
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                del self._running[outcome]

        def interrupt() -> None:
            query.cancel()
            wait([outcome], _CANCEL_GRACE)

        self._running[outcome] = query
        try:
            start_query_thread(complete, query.cancel, "remote query")
        except RuntimeError:  # The system has no more threads.
            del self._running[outcome]
            raise
        running = handles.QueryHandle(outcome, query.cancel, interrupt)
        self.unfetched.watch(running, frames)
        return running

    def close(self) -> None:
        """Wait for the queries that run, then end the workers."""
        self.is_closing = True
        try:
            for outcome in self._running.copy():
                handles.wait_for(outcome)
            self.unfetched.wait()
            self.unfetched.raise_failure()
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.is_closing = True
        self.unfetched.forget()
        running = self._running.copy()
        try:
            for query in running.values():
                query.cancel()
            wait(running, _CANCEL_GRACE)
        finally:
            self._pool.close()
            self._progress.close()


def _slow_queries(
    pool: WorkerPool, running: dict[Any, RemoteQuery], older_than: float
) -> list[Profile]:
    oldest = min((query.began for query in running.copy().values()), default=math.inf)
    if time.monotonic() - oldest >= max(older_than, SLOW_SECONDS) and not pool.is_closed:
        call = pool.backend.call(pool.workers[0], Worker.running, older_than)
        if all(succeeded(pool.backend, [call], SLOW_SECONDS)):  # Or rank 0 is lost, or busy.
            return list(pool.backend.result(call, 0))
    return []
