"""Queries on the driver: each runs on the workers, and again if one of them is lost."""

import itertools
import math
import pickle
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import polars as pl

from polars_spmd.collectives.protocol.failure import rebuild
from polars_spmd.common.errors import QueryCancelledError, RankLostError, SPMDError, UnportableError
from polars_spmd.common.logs import logger
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import inside_query
from polars_spmd.engine.base.options import CLOSED
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.engine.host.threads import start_query_thread
from polars_spmd.engine.profiling.progress import Progress, ProgressOption
from polars_spmd.engine.remote.backend import check_running, gather, reporting_shutdown, succeeded
from polars_spmd.engine.remote.effects import QueryEffects
from polars_spmd.engine.remote.messages import SLOW_SECONDS, AttemptID, DriverRequest, WorkerOutcome
from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.engine.remote.worker import Worker, recover_stagings
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.storage.recovery import RecoveryOutcome

T = TypeVar("T")

ATTEMPTS = 3
_SECONDS_BETWEEN_CHECKS = 0.1
# Seconds that cancelled queries get to clear up.
_CANCEL_GRACE = 5.0

_numbers = itertools.count()


@dataclass
class _QueryAttempt:
    group: WorkerGroup
    id: AttemptID
    done: dict[int, WorkerOutcome] = field(default_factory=dict)
    loss: BaseException | None = None


class RemoteQuery:
    """The driver's side of one query. `run` blocks its thread; any other may call `cancel`."""

    def __init__(self, pool: WorkerPool, warn: Warn) -> None:
        self._pool = pool
        self._warn = warn
        self._attempt: _QueryAttempt | None = None
        self._is_nested = pool.environment_lock.is_held_by_this_thread()
        self.is_cancelled = False
        # Stops the query while the driver runs it alone.
        self.on_cancel: Callable[[], None] = lambda: None
        self.began = time.monotonic()
        self.profile: Profile | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        self.on_cancel()
        if (attempt := self._attempt) is not None:
            self._pool.notify(attempt.group, Worker.cancel, attempt.id)

    @property
    def keeps_others_waiting(self) -> bool:
        attempt = self._attempt
        return attempt is not None and (
            attempt.group.free_slots.empty() or self._pool.environment_lock.has_waiting
        )

    def check(self) -> None:
        if self.is_cancelled:
            raise QueryCancelledError("the query was cancelled")

    def run(self, packed: PackedQuery) -> tuple[WorkerGroup, list[Any]]:
        """Each rank's value. There are none if a rank was lost after all sinks had been written."""
        effects = QueryEffects(packed, self._warn)
        lock, environment = self._pool.environment_lock, packed.spec.environment
        with lock.hold(environment, self.check, self._is_nested) if environment else nullcontext():
            attempt, values = self._try_until_done(effects)
        try:
            effects.finish(each for done in attempt.done.values() for each in done.warnings)
        except BaseException:
            self._free_result(attempt, packed)
            raise
        if not values and packed.returns_rows:
            raise RankLostError(
                f"{attempt.loss} as the query ended. Its sinks are written, so it is not run "
                "again, but its other results are lost"
            )
        return attempt.group, values

    def _try_until_done(self, effects: QueryEffects) -> tuple[_QueryAttempt, list[Any]]:
        attempts_left = ATTEMPTS
        while True:
            attempt, attempts_left = self._try(effects), attempts_left - 1
            if attempt.loss is None and not any(d.failure for d in attempt.done.values()):
                return attempt, [done.value for _, done in sorted(attempt.done.items())]
            self._clear_up(attempt, effects)
            if effects.commit.is_complete:
                return attempt, []
            self._check_rerun(attempt, effects, attempts_left)
            logger.warning("running a query again, since %s", attempt.loss)
            effects.restart()

    def _check_rerun(self, attempt: _QueryAttempt, effects: QueryEffects, left: int) -> None:
        """Raises, unless the attempt failed through a loss and may be repeated."""
        error, effects.error = effects.error, None
        if error is not None:
            raise error
        if attempt.loss is None:
            error = _error_of(list(attempt.done.values()))
            if isinstance(error, UnportableError) and effects.are_lasting:
                raise error.without_fallback()
            raise error
        self.check()
        if effects.has_called_function:
            raise RankLostError(
                f"{attempt.loss}. The function of run() had begun, so it is not run again; the "
                "rank will be replaced for the next call"
            ) from attempt.loss
        if effects.commit.may_be_committed:
            raise RankLostError(
                f"{attempt.loss} during a commit that another job has since finished or undone, "
                "so the query is not run again; its output is either all old or all new"
            ) from attempt.loss
        if effects.commit.is_lasting:
            raise RankLostError(
                f"{attempt.loss} while a sink wrote what cannot be taken back, so the query is "
                "not run again; its output may be incomplete"
            ) from attempt.loss
        if effects.has_read_python_source:
            raise RankLostError(
                f"{attempt.loss} after a Python source had begun. It may not give the same rows "
                "twice, so the query is not run again; run it again yourself if it does"
            ) from attempt.loss
        if not left:
            raise RankLostError(
                f"{attempt.loss}. That has happened in all {ATTEMPTS} attempts at this query; if "
                f"{self._pool.backend.noun} run out of memory, lower memory_limit"
            ) from attempt.loss

    def _try(self, effects: QueryEffects) -> _QueryAttempt:
        group, slot = self._wait_for_slot()
        try:
            for table in effects.packed.tables:
                table.check_whole(group)
            attempt = _QueryAttempt(group, AttemptID(group.id, slot, next(_numbers)))
            self._attempt = attempt
            self.check()
            self._serve_workers(attempt, effects)
            return attempt
        finally:
            self._attempt = None
            group.free_slots.put(slot)

    def _wait_for_slot(self) -> tuple[WorkerGroup, int]:
        while True:
            self.check()
            group = self._pool.group()
            with suppress(queue.Empty):
                return group, group.free_slots.get(timeout=_SECONDS_BETWEEN_CHECKS)

    def _serve_workers(self, attempt: _QueryAttempt, effects: QueryEffects) -> None:
        """Send the query, and answer the workers' requests until each is done or dead."""
        backend, workers, pending = self._pool.backend, attempt.group.workers, {}
        packed = effects.packed
        has_code = packed.spec.functions or packed.spec.task
        try:
            spec = backend.broadcast(packed.spec) if has_code else packed.spec
            for rank, worker in enumerate(workers):
                frames = packed.partitions(rank, len(workers))
                pending[backend.call(worker, Worker.run, attempt.id, spec, frames)] = rank
        except BaseException:
            if pending:  # The ranks no longer agree on how often the slot has been used.
                self._pool.break_up(attempt.group)
            raise
        while pending:
            check_running(backend)
            for call in backend.wait([*pending], None):
                rank = pending.pop(call)
                try:
                    event = backend.result(call, rank)
                except Exception as error:  # A query's own errors come as outcomes.
                    attempt.loss = error.with_traceback(None)
                else:
                    if isinstance(event, DriverRequest):
                        answer = attempt.id.number, effects.answer(event)
                        pending[backend.call(workers[rank], Worker.resume, *answer)] = rank
                        continue
                    attempt.done[rank] = event
                    self.profile = event.profile or self.profile
                    if event.is_disconnected and attempt.loss is None:
                        attempt.loss = _error_of([event])
                if packed.spec.task and (attempt.loss or attempt.done[rank].failure):
                    # Unlike a query, the other ranks' functions may never look.
                    self._pool.notify(attempt.group, Worker.cancel, attempt.id)
                if attempt.loss is not None:
                    self._pool.break_up(attempt.group)

    def _free_result(self, attempt: _QueryAttempt, packed: PackedQuery) -> None:
        for done in attempt.done.values() if packed.spec.call == "execute" else ():
            if done.failure is None:
                self._pool.notify(attempt.group, Worker.free, done.value.table)
                break

    def _clear_up(self, attempt: _QueryAttempt, effects: QueryEffects) -> None:
        self._free_result(attempt, effects.packed)
        commit = effects.commit
        if not commit.stagings or attempt.loss is None:
            return
        try:
            backend, first = self._pool.backend, self._pool.group().workers[0]
            (outcomes,) = gather(backend, [backend.call(first, recover_stagings, commit.stagings)])
        except SPMDError:  # There is no new rank 0, but the driver may see the same files.
            outcomes = recover_stagings(None, commit.stagings)
        if commit.may_be_committed and RecoveryOutcome.FINISHED in outcomes:
            commit.is_complete = True
        elif RecoveryOutcome.UNDONE in outcomes:
            commit.may_be_committed = False


def _error_of(replies: list[WorkerOutcome]) -> BaseException:
    """All ranks have agreed on it, but only the one that failed can have the original."""
    failed = max((each for each in replies if each.failure), key=lambda each: bool(each.original))
    assert failed.failure is not None
    with suppress(Exception):  # There is none, or it cannot be loaded here.
        error: BaseException = pickle.loads(failed.original)
        if failed.failure.note not in "\n".join(getattr(error, "__notes__", ())):
            error.add_note(failed.failure.note)
        return error
    return rebuild(failed.failure)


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
        self.is_closing = False

    def new_query(self) -> RemoteQuery:
        if self.is_closing:
            raise SPMDError(CLOSED)
        return RemoteQuery(self._pool, self._warning())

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
            handles.settle(outcome, work_with_progress)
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
