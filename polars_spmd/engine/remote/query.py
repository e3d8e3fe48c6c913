"""Queries on the driver: each runs on the workers, and again if one of them is lost."""

import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from polars_spmd.collectives.protocol.failure import rebuild
from polars_spmd.common.errors import RankLostError, SPMDError, UnportableError
from polars_spmd.common.logs import logger
from polars_spmd.engine.base.query_options import QueryOptions
from polars_spmd.engine.base.unfinished import CANCELLED, cancellation
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.engine.remote.backend import check_running, gather
from polars_spmd.engine.remote.effects import QueryEffects
from polars_spmd.engine.remote.messages import AttemptID, DriverRequest, QuerySpec, WorkerOutcome
from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.engine.remote.slots import AT_ONCE
from polars_spmd.engine.remote.tables import RemoteTable
from polars_spmd.engine.remote.worker import INSPECTIONS, Worker, recover_stagings
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.storage.recovery import RecoveryOutcome

ATTEMPTS = 3

_numbers = itertools.count()


@dataclass
class _QueryAttempt:
    group: WorkerGroup
    id: AttemptID
    done: dict[int, WorkerOutcome] = field(default_factory=dict)
    loss: BaseException | None = None


class RemoteQuery:
    """The driver's side of one query. `run` blocks its thread; any other may call `cancel`."""

    def __init__(self, pool: WorkerPool, warn: Warn, query_id: str, options: QueryOptions) -> None:
        self.id, self.options = query_id, options
        self.is_running = self.is_dismissed = False
        self.pool = pool
        self._warn = warn
        self._attempt: _QueryAttempt | None = None
        self._is_nested = pool.environment_lock.is_held_by_this_thread()
        self._cancelled: str | None = None
        self._wake = threading.Event()
        self._runs = itertools.count()
        self._on_cancel: Callable[[], None] = lambda: None
        self.began = time.monotonic()
        self.profile: Profile | None = None

    def cancel(self, reason: str = CANCELLED) -> None:
        self._cancelled = self._cancelled or reason
        self._wake.set()
        self._on_cancel()
        if (attempt := self._attempt) is not None:
            self.pool.notify(attempt.group, Worker.cancel, attempt.id)

    def run_on_driver(self, on_cancel: Callable[[], None] = lambda: None) -> None:
        """The driver begins to work on it itself. `on_cancel` stops that."""
        self._on_cancel, self.is_running = on_cancel, True
        self.check()

    @property
    def keeps_others_waiting(self) -> bool:
        is_awaited = self.pool.slots.has_queued or self.pool.environment_lock.has_waiting
        return self._attempt is not None and is_awaited

    @property
    def attempt_number(self) -> int | None:
        return None if (attempt := self._attempt) is None else attempt.id.number

    def check(self) -> None:
        if self._cancelled is not None:
            raise cancellation(self.options, self._cancelled) from None

    def run(
        self, packed: PackedQuery, keep: list[RemoteTable] | None = None
    ) -> tuple[WorkerGroup, list[Any]]:
        """Each rank's value. There are none if a rank was lost after all sinks had been written.

        See `RemoteTable.restore` for `keep`.
        """
        effects = QueryEffects(packed, self._warn)
        attempt, values = self._try_until_done(effects, keep)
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

    def _try_until_done(
        self, effects: QueryEffects, keep: list[RemoteTable] | None
    ) -> tuple[_QueryAttempt, list[Any]]:
        attempts_left = ATTEMPTS
        while True:
            self._restore(effects.packed, [] if keep is None else keep)
            if (attempt := self._try(effects)) is None:
                continue
            attempts_left -= 1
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
                f"{self.pool.backend.noun} run out of memory, lower memory_limit"
            ) from attempt.loss

    def _restore(self, packed: PackedQuery, keep: list[RemoteTable]) -> None:
        for table in packed.tables.values():
            table.restore(self, keep)

    def _try(self, effects: QueryEffects) -> _QueryAttempt | None:
        """`None` if a table that it reads was lost while it waited."""
        spec = effects.packed.spec
        with self._admitted(spec) as slot:
            group, tables = self.pool.group(), dict(spec.tables)
            for key, table in effects.packed.tables.items():
                if (reference := table.reference(group)) is None:
                    return None
                tables[key] = reference
            # Profiles tell apart the plans that one call sends.
            shown_id = f"{self.id}.{run}" if (run := next(self._runs)) else self.id
            options = replace(self.options, time_limit=None)
            spec = replace(spec, tables=tables, query=shown_id, options=options)
            attempt = self._attempt = _QueryAttempt(
                group, AttemptID(group.id, slot, next(_numbers))
            )
            try:
                self.check()
                self._serve_workers(attempt, spec, effects)
            finally:
                self._attempt = None
            return attempt

    @contextmanager
    def _admitted(self, spec: QuerySpec) -> Iterator[int]:
        """Gives its slot. One that a running query waits for, or that only asks, does not queue."""
        priority = AT_ONCE if self._is_nested or spec.call in INSPECTIONS else self.options.priority
        self.is_running = False
        with ExitStack() as stack:
            slot = stack.enter_context(self.pool.slots.hold(priority, self._wake, self.check))
            if spec.environment:
                lock = self.pool.environment_lock
                stack.enter_context(lock.hold(spec.environment, self.check, self._is_nested))
            self.is_running = True
            yield slot

    def _serve_workers(
        self, attempt: _QueryAttempt, spec: QuerySpec, effects: QueryEffects
    ) -> None:
        """Send the query, and answer the workers' requests until each is done or dead."""
        backend, workers, pending = self.pool.backend, attempt.group.workers, {}
        packed = effects.packed
        try:
            sent = backend.broadcast(spec) if spec.functions or spec.task else spec
            for rank, worker in enumerate(workers):
                frames = packed.partitions(rank, len(workers))
                pending[backend.call(worker, Worker.run, attempt.id, sent, frames)] = rank
        except BaseException:
            if pending:  # The ranks no longer agree on how often the slot has been used.
                self.pool.break_up(attempt.group)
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
                    self.pool.notify(attempt.group, Worker.cancel, attempt.id)
                if attempt.loss is not None:
                    self.pool.break_up(attempt.group)

    def _free_result(self, attempt: _QueryAttempt, packed: PackedQuery) -> None:
        for done in attempt.done.values() if packed.spec.call == "execute" else ():
            if done.failure is None:
                self.pool.notify(attempt.group, Worker.free, done.value.table)
                break

    def _clear_up(self, attempt: _QueryAttempt, effects: QueryEffects) -> None:
        self._free_result(attempt, effects.packed)
        commit = effects.commit
        if not commit.stagings or attempt.loss is None:
            return
        try:
            backend, first = self.pool.backend, self.pool.group().workers[0]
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
