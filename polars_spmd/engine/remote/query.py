"""One query on the driver: runs it on the workers, and again if one of them is lost."""

import itertools
import pickle
import queue
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from polars_spmd.collectives.protocol.failure import rebuild
from polars_spmd.common.errors import QueryCancelledError, RankLostError, SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.engine.remote.backend import check_running, gather
from polars_spmd.engine.remote.effects import QueryEffects
from polars_spmd.engine.remote.messages import AttemptID, DriverReply, DriverRequest, WorkerOutcome
from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.engine.remote.requests import recover_stagings
from polars_spmd.engine.remote.worker import Worker
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.storage.recovery import RecoveryOutcome

ATTEMPTS = 3
_SECONDS_BETWEEN_CHECKS = 0.1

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
        # Raised on the driver, by a callback say. The ranks only hear that the query is stopped.
        self._own_error: BaseException | None = None
        self.is_cancelled = False
        self.began = time.monotonic()
        self.profile: Profile | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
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
            attempt, values = self._try_until_done(packed, effects)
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
        self, packed: PackedQuery, effects: QueryEffects
    ) -> tuple[_QueryAttempt, list[Any]]:
        attempts_left = ATTEMPTS
        while True:
            attempt, attempts_left = self._try(packed, effects), attempts_left - 1
            if attempt.loss is None and not any(d.failure for d in attempt.done.values()):
                return attempt, [done.value for _, done in sorted(attempt.done.items())]
            self._clear_up(attempt, packed, effects)
            if effects.commit.is_complete:
                return attempt, []
            self._raise_unless_repeatable(attempt, effects, attempts_left)
            logger.warning("running a query again, since %s", attempt.loss)
            effects.restart()

    def _raise_unless_repeatable(
        self, attempt: _QueryAttempt, effects: QueryEffects, left: int
    ) -> None:
        error, self._own_error = self._own_error, None
        if error is not None:
            raise error
        if attempt.loss is None:
            raise _error_of(list(attempt.done.values()))
        self.check()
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

    def _try(self, packed: PackedQuery, effects: QueryEffects) -> _QueryAttempt:
        group, slot = self._wait_for_slot()
        try:
            for table in packed.tables:
                table.check_whole(group)
            attempt = _QueryAttempt(group, AttemptID(group.connection.id, slot, next(_numbers)))
            self._attempt = attempt
            self.check()
            self._serve_workers(attempt, packed, effects)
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

    def _serve_workers(
        self, attempt: _QueryAttempt, packed: PackedQuery, effects: QueryEffects
    ) -> None:
        """Send the query, and answer the workers' requests until each is done or dead."""
        backend, workers, pending = self._pool.backend, attempt.group.workers, {}
        try:
            spec = backend.broadcast(packed.spec) if packed.spec.functions else packed.spec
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
                        answer = attempt.id.number, self._reply(event, effects)
                        pending[backend.call(workers[rank], Worker.resume, *answer)] = rank
                        continue
                    attempt.done[rank] = event
                    self.profile = event.profile or self.profile
                    if event.is_disconnected and attempt.loss is None:
                        attempt.loss = _error_of([event])
                if attempt.loss is not None:
                    self._pool.break_up(attempt.group)

    def _reply(self, call: DriverRequest, effects: QueryEffects) -> DriverReply:
        try:
            if self._own_error is None or not isinstance(call.subject, bytes):
                return DriverReply(effects.answer(call))
        except BaseException as error:
            self._own_error = error
        return DriverReply(has_failed=True)

    def _free_result(self, attempt: _QueryAttempt, packed: PackedQuery) -> None:
        for done in attempt.done.values() if packed.spec.call == "execute" else ():
            if done.failure is None:
                self._pool.notify(attempt.group, Worker.free, done.value.table)
                break

    def _clear_up(self, attempt: _QueryAttempt, packed: PackedQuery, effects: QueryEffects) -> None:
        self._free_result(attempt, packed)
        commit = effects.commit
        if not commit.stagings or attempt.loss is None:
            return
        try:
            backend, first = self._pool.backend, self._pool.group().workers[0]
            (outcomes,) = gather(backend, [backend.call(first, Worker.recover, commit.stagings)])
        except SPMDError:  # There is no new rank 0, but the driver may see the same files.
            outcomes = recover_stagings(commit.stagings)
        if commit.may_be_committed and RecoveryOutcome.FINISHED in outcomes:
            commit.is_complete = True
        elif RecoveryOutcome.UNDONE in outcomes:
            commit.may_be_committed = False


def _error_of(replies: list[WorkerOutcome]) -> BaseException:
    """All ranks have agreed on it, but only the one that failed can have the original."""
    failed = max((each for each in replies if each.failure), key=lambda each: bool(each.original))
    assert failed.failure is not None
    if failed.original is not None:
        with suppress(Exception):
            error: BaseException = pickle.loads(failed.original)
            error.add_note(failed.failure.note)
            return error
    return rebuild(failed.failure)
