"""On the driver: the threads of an engine's queries, from their calls to its closing."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar, cast

import polars as pl

from polars_spmd.common.errors import QueryCancelledError, SPMDError
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import inside_query
from polars_spmd.engine.base.options import CLOSED
from polars_spmd.engine.base.query_options import QueryOptions
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.base.unfinished import UnfinishedQueries, name_in_error
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.engine.host.threads import start_query_thread
from polars_spmd.engine.profiling.progress import Progress, ProgressOption
from polars_spmd.engine.remote.backend import reporting_shutdown, succeeded
from polars_spmd.engine.remote.messages import SLOW_SECONDS
from polars_spmd.engine.remote.query import RemoteQuery
from polars_spmd.engine.remote.worker import Worker
from polars_spmd.engine.remote.worker_pool import WorkerPool
from polars_spmd.streaming.runtime.records import Profile

T = TypeVar("T")

# Seconds that cancelled queries get to clear up.
_CANCEL_GRACE = 5.0

# What a query's thread does, and returns to the caller.
Work = Callable[[RemoteQuery], Any]


class RunningQueries:
    """Starts queries on threads, shows their progress, and ends them when the engine closes."""

    def __init__(
        self, pool: WorkerPool, progress: ProgressOption, warning: Callable[[], Warn]
    ) -> None:
        """`warning` gives the function that warns about the caller's line."""
        self._pool, self._warning = pool, warning
        self._running: dict[Future[Any], RemoteQuery] = {}
        self._progress = Progress(progress, partial(_slow_queries, pool, self._running))
        self.unfetched = UnfetchedSinks()
        self.unfinished = UnfinishedQueries[RemoteQuery]()
        self._numbers = itertools.count()
        self.is_closing = False

    def new_query(self, options: QueryOptions) -> RemoteQuery:
        if self.is_closing:
            raise SPMDError(CLOSED)
        return RemoteQuery(self._pool, self._warning(), f"query/{next(self._numbers)}", options)

    def run(
        self, query: RemoteQuery, work: Callable[[RemoteQuery], T], *, listed: bool = True
    ) -> T:
        running = self.start(query, work, listed=listed)
        return cast(T, handles.BackgroundQuery(running).fetch_blocking())

    def start(
        self,
        query: RemoteQuery,
        work: Work,
        *,
        frames: Sequence[pl.LazyFrame] = (),
        listed: bool = True,
    ) -> handles.QueryHandle:
        """On a thread of its own, so that Ctrl-C cannot leave a query or a repair half done.

        `frames` are the plans of a query whose outcome the program might never look at. A mere
        question to the workers is not `listed` among the unfinished.
        """
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def work_with_progress() -> Any:
            self._progress.watch()
            try:
                with inside_query(), reporting_shutdown(self._pool.backend):
                    return _with_its_reason(query, work)
            except BaseException as error:
                self._pool.ledger.has_failure = True
                name_in_error(error, query.options)
                raise
            finally:
                self.unfinished.remove(query)
                if (profile := query.profile) is not None:
                    self._progress.end(profile.seconds, lambda: profile)

        def complete() -> None:
            handles.settle(outcome, work_with_progress)
            del self._running[outcome]

        def interrupt() -> None:
            query.cancel()
            wait([outcome], _CANCEL_GRACE)

        running = handles.QueryHandle(outcome, query.cancel, interrupt, lambda: query.is_dismissed)
        self._running[outcome] = query
        try:
            if listed:
                self.unfinished.add(query)
            with running.cancelled_on_interrupt():  # Or else it would run on without a handle.
                start_query_thread(complete, query.cancel, "remote query")
        except RuntimeError:  # The system has no more threads.
            del self._running[outcome]
            self.unfinished.remove(query)
            raise
        self.unfetched.watch(running, frames)
        return running

    def memory(self) -> dict[str, int]:
        """The most that a rank holds for each running query. A busy or lost rank is left out."""
        ids = {each.attempt_number: each.id for each in self.unfinished.all()}
        held = dict.fromkeys(ids.values(), 0)
        if ids.keys() - {None} and not self._pool.is_closed:
            backend = self._pool.backend
            calls = [backend.call(worker, Worker.memory) for worker in self._pool.workers]
            for rank, has_answered in enumerate(succeeded(backend, calls, SLOW_SECONDS)):
                answer = backend.result(calls[rank], rank) if has_answered else {}
                for number in answer.keys() & ids.keys():
                    held[ids[number]] = max(held[ids[number]], answer[number])
        return held

    def close(self, on_success: Callable[[], None] = lambda: None) -> None:
        """Wait for the queries that run, then end the workers."""
        self.is_closing = True
        try:
            for outcome in self._running.copy():
                handles.wait_for(outcome)
            self.unfetched.wait()
            self.unfetched.raise_failure()
            on_success()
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


def _with_its_reason(query: RemoteQuery, work: Work) -> Any:
    """Only the driver knows why it has cancelled a query."""
    try:
        return work(query)
    except QueryCancelledError:
        query.check()
        raise


def _slow_queries(
    pool: WorkerPool, running: dict[Any, RemoteQuery], older_than: float
) -> list[Profile]:
    oldest = min((query.began for query in running.copy().values()), default=math.inf)
    if time.monotonic() - oldest >= max(older_than, SLOW_SECONDS) and not pool.is_closed:
        call = pool.backend.call(pool.workers[0], Worker.running, older_than)
        if all(succeeded(pool.backend, [call], SLOW_SECONDS)):  # Or rank 0 is lost, or busy.
            return list(pool.backend.result(call, 0))
    return []
