"""One query on the driver: runs it on the actors, and again if one of them is lost."""

import itertools
import logging
import pickle
import queue
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from polars_spmd.collectives.protocol.failure import rebuild
from polars_spmd.common.errors import QueryCancelledError, RankLostError, SPMDError
from polars_spmd.engine.ray.backend import check_session, gather, import_ray, lost
from polars_spmd.engine.remote import tables
from polars_spmd.engine.remote.effects import Output, Warn
from polars_spmd.engine.remote.environment import ProcessState
from polars_spmd.engine.remote.messages import Call, Done, Reply, Ticket
from polars_spmd.engine.remote.packing import Package
from polars_spmd.engine.remote.requests import recover_stagings
from polars_spmd.engine.remote.worker_pool import Crew, Team
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.storage.recovery import RecoveryOutcome

logger = logging.getLogger("polars_spmd")

ATTEMPTS = 3
_SECONDS_BETWEEN_CHECKS = 0.1

_numbers = itertools.count()


@dataclass
class _Attempt:
    team: Team
    ticket: Ticket
    done: dict[int, Done] = field(default_factory=dict)
    loss: BaseException | None = None


class Job:
    """`run` blocks its thread. Any other may call `cancel`."""

    def __init__(self, crew: Crew, warn: Warn) -> None:
        self._crew = crew
        self._warn = warn
        self._attempt: _Attempt | None = None
        self._is_nested = crew.turns.is_in_a_turn()
        # Raised on the driver, by a callback say. The ranks only hear that the query is stopped.
        self._own_error: BaseException | None = None
        self.is_cancelled = False
        self.began = time.monotonic()
        self.profile: Profile | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        attempt = self._attempt
        if attempt is not None and not self._crew.is_closed:
            for actor in attempt.team.actors:
                actor.cancel.remote(attempt.ticket)

    @property
    def keeps_others_waiting(self) -> bool:
        attempt = self._attempt
        return attempt is not None and (
            attempt.team.free_lanes.empty() or self._crew.turns.has_waiting
        )

    def check(self) -> None:
        if self.is_cancelled:
            raise QueryCancelledError("the query was cancelled")

    def run(self, package: Package) -> tuple[Team, list[Any]]:
        """Each rank's value. There are none if a rank was lost after all sinks had been written."""
        output = Output(package, self._warn)
        with self._turn(package.order.state):
            attempt, values = self._try_until_done(package, output)
        try:
            output.finish(each for done in attempt.done.values() for each in done.warnings)
        except BaseException:
            self._free_result(attempt, package)
            raise
        if not values and package.returns_rows:
            raise RankLostError(
                f"{attempt.loss} as the query ended. Its sinks are written, so it is not run "
                "again, but its other results are lost"
            )
        return attempt.team, values

    def _turn(self, state: ProcessState | None) -> AbstractContextManager[None]:
        if state is None:
            return nullcontext()
        return self._crew.turns.take(state, self.check, is_nested=self._is_nested)

    def _try_until_done(self, package: Package, output: Output) -> tuple[_Attempt, list[Any]]:
        attempts_left = ATTEMPTS
        while True:
            attempt, attempts_left = self._try(package, output), attempts_left - 1
            if attempt.loss is None and not any(d.failure for d in attempt.done.values()):
                return attempt, [done.value for _, done in sorted(attempt.done.items())]
            self._clear_up(attempt, package, output)
            if output.written.is_complete:
                return attempt, []
            self._raise_unless_repeatable(attempt, output, attempts_left)
            logger.warning("running a query again, since %s", attempt.loss)
            output.restart()

    def _raise_unless_repeatable(self, attempt: _Attempt, output: Output, left: int) -> None:
        error, self._own_error = self._own_error, None
        if error is not None:
            raise error
        if attempt.loss is None:
            raise _error_of(list(attempt.done.values()))
        self.check()
        if output.written.may_be_committed:
            raise RankLostError(
                f"{attempt.loss} during a commit that another job has since finished or undone, "
                "so the query is not run again; its output is either all old or all new"
            ) from attempt.loss
        if output.written.is_lasting:
            raise RankLostError(
                f"{attempt.loss} while a sink wrote what cannot be taken back, so the query is "
                "not run again; its output may be incomplete"
            ) from attempt.loss
        if output.has_read_python_source:
            raise RankLostError(
                f"{attempt.loss} after a Python source had begun. It may not give the same rows "
                "twice, so the query is not run again; run it again yourself if it does"
            ) from attempt.loss
        if not left:
            raise RankLostError(
                f"{attempt.loss}. That has happened in all {ATTEMPTS} attempts at this query; if "
                "actors run out of memory, lower memory_limit"
            ) from attempt.loss

    def _try(self, package: Package, output: Output) -> _Attempt:
        team, lane = self._wait_for_lane()
        try:
            for table in package.tables:
                table.check_whole(team)
            attempt = _Attempt(team, Ticket(team.connection.id, lane, next(_numbers)))
            self._attempt = attempt
            self.check()
            self._converse(attempt, package, output)
            return attempt
        finally:
            self._attempt = None
            team.free_lanes.put(lane)

    def _wait_for_lane(self) -> tuple[Team, int]:
        while True:
            self.check()
            team = self._crew.team()
            with suppress(queue.Empty):
                return team, team.free_lanes.get(timeout=_SECONDS_BETWEEN_CHECKS)

    def _converse(self, attempt: _Attempt, package: Package, output: Output) -> None:
        """Until every rank is done or dead."""
        ray, actors, ticket = import_ray(), attempt.team.actors, attempt.ticket
        pending = {}
        try:
            order = ray.put(package.order) if package.order.functions else package.order
            for rank, actor in enumerate(actors):
                pending[actor.run.remote(ticket, order, package.shares(rank, len(actors)))] = rank
        except BaseException:
            if pending:  # The ranks no longer agree on how often the lane has been used.
                self._crew.disband(attempt.team)
            raise
        while pending:
            check_session(self._crew.session)
            for ref in ray.wait([*pending])[0]:
                rank = pending.pop(ref)
                try:
                    event = ray.get(ref)
                except ray.exceptions.RayError as error:
                    attempt.loss = lost(rank, error)
                else:
                    if isinstance(event, Call):
                        reply = self._reply(event, output)
                        pending[actors[rank].resume.remote(ticket.number, reply)] = rank
                        continue
                    attempt.done[rank] = event
                    self.profile = event.profile or self.profile
                    if event.is_disconnected and attempt.loss is None:
                        attempt.loss = _error_of([event])
                if attempt.loss is not None:
                    self._crew.disband(attempt.team)

    def _reply(self, call: Call, output: Output) -> Reply:
        try:
            if self._own_error is None or not isinstance(call.subject, bytes):
                return Reply(output.answer(call))
        except BaseException as error:
            self._own_error = error
        return Reply(has_failed=True)

    def _free_result(self, attempt: _Attempt, package: Package) -> None:
        for done in attempt.done.values() if package.order.call == "execute" else ():
            if done.failure is None:
                tables.free(self._crew, attempt.team.actors, done.value.table)
                break

    def _clear_up(self, attempt: _Attempt, package: Package, output: Output) -> None:
        self._free_result(attempt, package)
        written = output.written
        if not written.stagings or attempt.loss is None:
            return
        try:
            heir = self._crew.team().actors[0]
            (outcomes,) = gather([heir.recover.remote(written.stagings)])
        except SPMDError:  # There is no new rank 0, but the driver may see the same files.
            outcomes = recover_stagings(written.stagings)
        if written.may_be_committed and RecoveryOutcome.FINISHED in outcomes:
            written.is_complete = True
        elif RecoveryOutcome.UNDONE in outcomes:
            written.may_be_committed = False


def _error_of(replies: list[Done]) -> BaseException:
    """All ranks have agreed on it, but only the one that failed can have the original."""
    failed = max((each for each in replies if each.failure), key=lambda each: bool(each.original))
    assert failed.failure is not None
    if failed.original is not None:
        with suppress(Exception):
            error: BaseException = pickle.loads(failed.original)
            error.add_note(failed.failure.note)
            return error
    return rebuild(failed.failure)
