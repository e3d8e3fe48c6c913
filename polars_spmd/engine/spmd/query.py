"""One query on one rank, from taking its ID to the outcome that all ranks share."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import polars as pl

from polars_spmd.collectives.api.query_scope import open_query_scope
from polars_spmd.collectives.progress.endpoint import current_caller
from polars_spmd.collectives.protocol.failure import INTERRUPTIONS, capture, rebuild
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.common.errors import CollectiveMismatchError, QueryAborted, RankLostError
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import redact_error
from polars_spmd.common.waiting import wait_interruptibly
from polars_spmd.engine.agreement import process_state
from polars_spmd.engine.agreement.credentials import has_credentials
from polars_spmd.engine.agreement.description import describe_query
from polars_spmd.engine.agreement.names import NamedQuery
from polars_spmd.engine.agreement.process_state import result_settings
from polars_spmd.engine.agreement.row_orders import QueryIdentity, row_order_of
from polars_spmd.engine.base.affinity import inside_query
from polars_spmd.engine.base.fallback_policy import report_cpu_run, report_fallbacks, report_gather
from polars_spmd.engine.base.handles import QueryHandle
from polars_spmd.engine.base.query_options import QueryOptions
from polars_spmd.engine.base.unfinished import CANCELLED, cancellation, name_in_error
from polars_spmd.engine.host.call_site import place_in_the_program, warning_at_caller
from polars_spmd.engine.host.threads import start_query_thread
from polars_spmd.engine.spmd.planners import Planners
from polars_spmd.engine.spmd.planning import Planning, Read
from polars_spmd.engine.spmd.random_seed import draw_apart
from polars_spmd.engine.spmd.runner import QueryRunner
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.executor.checkpoints.gate import WriteGate
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.execution import execute
from polars_spmd.streaming.executor.pipeline import Admission
from polars_spmd.streaming.gpu.context import GpuContext
from polars_spmd.streaming.memory.workspace import SMALL_TABLE, Workspace
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.physical import lower
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import OBSERVATIONS
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.runtime.time_slicing import CpuShare
from polars_spmd.streaming.sinks.transaction import Transaction
from polars_spmd.streaming.translate.sink_steps import has_private_sink, read_root

T = TypeVar("T")

# Seconds that an interrupted query gets to come out of Polars.
_INTERRUPT_GRACE = 2.0
# A handle or a traceback can hold a query for long, so these attributes are dropped at its end.
_HOLDING_ROWS = ("_request", "_planning", "_observations")


@dataclass(frozen=True)
class Request(Generic[T]):
    """A call of the engine: the plans to run, and how to make the caller's value of them."""

    call: str
    frames: Sequence[pl.LazyFrame]
    optimizations: pl.QueryOptFlags
    finish: Callable[[Operator], Result]
    # Makes the caller's value from the query's ID, its results and this rank's rows of them.
    answer: Callable[[str, Sequence[Result], list[pl.DataFrame]], T]
    # Whether two such calls with equal plans give values that can stand in for each other.
    interchangeable: bool = True
    read: Read = read_root
    # The call's other arguments, which must be the same on all ranks.
    arguments: str = ""
    # See `Admission`.
    verify: Callable[[], None] = lambda: None
    # From a driver: what profiles call the query, and the user's file and line.
    shown_id: str = ""
    location: str = ""
    ledger: Ledger | None = None


class Query(Generic[T]):
    """One query on one rank. Creating it takes its ID; then call `run` or `submit`, once."""

    def __init__(self, runner: QueryRunner, request: Request[T], options: QueryOptions) -> None:
        runner.check_open()
        self.options, self.began = options, time.monotonic()
        self.is_running = self.is_dismissed = False
        self._request = request
        # Not the runner itself, whose threads a handle must not keep alive.
        comm = runner.comm
        self._settings = _within(runner.settings, options.memory_limit)
        self._unfinished, self._names = runner.unfinished, runner.names
        self._caller, self._digest = current_caller(), ""
        self._fallback = runner.fallback
        self._row_orders = runner.row_orders
        self._history = runner.history
        self._job, self._ledger = runner.job, request.ledger or runner.ledger
        self._checkpoint_gate = WriteGate()
        self._identity: QueryIdentity | None = None
        self._place = request.location or place_in_the_program()
        self._warn = warning_at_caller()
        self._polars_settings = result_settings()
        self._handled_by_caller = id(sys.exception())
        self._has_entered = threading.Event()
        # Set once the query has failed on any rank, or its plan has run here.
        self._is_over = threading.Event()
        # The one that executes the plan, once there is one.
        self.thread: threading.Thread | None = None
        self._workspace = Workspace(
            runner.pool,
            always_spill=runner.settings.always_spill,
            limit=options.memory_limit,
            title=options.title if options.name else f"the query at {self._place}",
        )
        # What every rank sees of the inputs, once the query is admitted.
        self._observations: list[Any] | None = None
        check = partial(_abort_if, self._is_over)
        self._planning = Planning(
            comm,
            request.frames,
            request.read,
            request.finish,
            self._settings,
            check,
            has_checkpoints=self._job is not None,
        )
        with inside_query():
            self._scope = open_query_scope(
                comm, self._identify, self._settings.exchanges, options.name
            )
        self._scope.on_failure(self._is_over.set)
        self.id = self._scope.id
        self.recorder = self._history.begin(
            request.shown_id or self.id, request.call, self._place, options.name
        )
        self._output = Transaction(self.recorder.log)
        if self._identity is not None and comm.size > 1:
            runner.credentials.check(self._scope, self._steps)
            runner.row_orders.watch(self.id, self._identity, self._scope.fail)
        self._cpu = CpuShare(runner.time_slicer, options.priority)
        self._unfinished.add(self)

    def _claim_name(self, digest: str) -> None:
        is_plain = not has_credentials(self._steps)
        named = NamedQuery(self._scope, self._caller, self._identify() if is_plain else None)
        self._digest = digest
        self._names.add(named, digest, self.options.title)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            with self._history.ending(self.recorder):
                yield
        except BaseException as error:
            self._ledger.has_failure = True
            name_in_error(error, self.options)
            raise
        finally:
            self._unfinished.remove(self)
            self._cpu.end()
            self._names.remove(self._scope, self._digest)

    @property
    def _steps(self) -> list[Step]:
        return self._planning.steps

    def _is_interchangeable(self) -> bool:
        if not self._request.interchangeable or not fingerprint.is_self_describing(self._steps):
            return False
        return not has_private_sink(self._steps)

    def _identify(self) -> str | None:
        if not self._is_interchangeable():
            return None
        description = fingerprint.describe(self._steps, frame_values=True)
        plan, order = f"{self._request.call}\n{description}\n{self._flags}\n{self.options}", ""
        if any(step.kind == "DataFrameScan" for step in inputs_first(self._steps)):
            # The error is raised when the query is planned again, under its ID.
            with suppress(Exception, pl.exceptions.PanicException):
                order = row_order_of(self._planning.pipeline.plan)
        details = order + fingerprint.table_versions(self._steps)
        self._identity = QueryIdentity(fingerprint.digest(plan), details)
        return self._identity.fingerprint

    @property
    def _flags(self) -> str:
        """Without an optimisation, Polars may meet a faulty row that it would have skipped."""
        return " ".join(str(self._request.optimizations).split())

    def _signature(self) -> Signature:
        steps, place = self._steps, self._place
        options = self._request.arguments + self._flags + self.options.agreed
        fallbacks = [] if self._planning.is_deferred else _fallback_labels(self._planning)
        digest = fingerprint.digest(f"{fingerprint.describe(steps)}\n{options}\n{fallbacks}")
        describe = partial(describe_query, steps, options, place)
        return Signature(self._request.call, digest, describe, self.options.priority)

    @property
    def memory_bytes(self) -> int:
        return self._workspace.used

    def cancel(self, reason: str = CANCELLED) -> None:
        self._scope.fail(cancellation(self.options, reason))

    def interrupt(self) -> None:
        """Cancel after Ctrl-C, and give Polars a moment to stop."""
        self.cancel()
        if self.thread is not None:
            self.thread.join(_INTERRUPT_GRACE)

    def run(self) -> T:
        try:
            with self._ending():
                self._enter(lambda: None)
                return self._complete()
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def submit(self, planners: Planners) -> QueryHandle:
        """Run in the background. The query holds no thread while it waits for other ranks."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def complete() -> None:
            try:
                with self._ending():
                    answer = self._complete()
                outcome.set_result(answer)
            except BaseException as error:
                # Its traceback would hold the future that holds it.
                outcome.set_exception(error.with_traceback(None))

        def start() -> None:
            try:
                self._start_thread(complete)
            except RuntimeError as error:
                self._fail(error)
                with suppress(RuntimeError), self._ending():
                    raise
                outcome.set_exception(error)

        running = QueryHandle(outcome, self.cancel, self.interrupt, lambda: self.is_dismissed)
        with running.cancelled_on_interrupt():  # Or else it would run on without a handle.
            planners.submit(partial(self._enter, start), is_lowest=self._cpu.is_lowest)
        return running

    def _start_thread(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        def stop() -> None:
            self._scope.fail(RankLostError(f"rank {self._scope.rank} has exited"))

        return start_query_thread(partial(work, *arguments), stop, f"query {self.id}")

    def _enter(self, then: Callable[[], None]) -> None:
        """Plan, and ask to start. Calls `then` once the query is admitted or has failed."""

        def on_entered(entry: Future[list[Any]]) -> None:
            self._row_orders.forget(self.id)
            if entry.exception() is None:
                self.recorder.admit()
                self.is_running = True
                self._observations = entry.result()
            self._has_entered.set()
            then()

        try:
            self.recorder.plan_on_this_thread()
            with inside_query():
                observed = None if self._planning.is_deferred else self._observe(self._planning)
                signature = self._signature()
                is_named = self.options.name is not None and not self._request.shown_id
                if is_named and self._scope.size > 1:
                    self._claim_name(signature.digest)
            self.recorder.wait_to_start()
            self._scope.enter_async(signature, observed).add_done_callback(on_entered)
        except BaseException as error:
            self._row_orders.forget(self.id)
            self._fail(error)
            self._has_entered.set()
            then()
            if isinstance(error, INTERRUPTIONS):
                raise

    def _observe(self, planning: Planning) -> tuple[list[Any], Any]:
        """Plan. Returns what ranks compare beside the signature: inputs and process state."""
        observed, plan = planning.observe(), planning.pipeline.plan
        report_fallbacks(plan, self._fallback, self._warn)
        if self._scope.size == 1:
            return observed, None
        return observed, process_state.observe(planning.steps, plan, self._polars_settings)

    def _observe_deferred(self, planning: Planning) -> list[Any]:
        """Collective: the same, by rank, for a query that is planned only once it has started."""
        planning.resolve(self._scope)
        own = self._observe(planning), _fallback_labels(planning)
        seen, fallbacks = zip(*self._scope.allgather(OBSERVATIONS, own), strict=True)
        for rank, theirs in enumerate(fallbacks):
            if theirs != fallbacks[0]:
                raise CollectiveMismatchError(
                    f"on rank {rank} the steps that fall back are {theirs}, but on rank 0 they "
                    f"are {fallbacks[0]}. Give all ranks the same packages and settings"
                )
        return list(seen)

    def _complete(self) -> T:
        answer: list[T] = []
        try:
            try:
                wait_interruptibly(self._has_entered.wait)
                if self._observations is not None:
                    self._execute(self._observations, answer.append)
            except BaseException as error:
                with self._output.ending(has_voted_yes=False):
                    self._scope.finish(error)
                    raise
            self.recorder.wait_to_finish()
            with self._output.ending(has_voted_yes=bool(answer)):
                self._scope.finish(None if answer else QueryAborted())
            return answer[0]
        finally:
            answer.clear()
            self._workspace.remove_files()
            for name in _HOLDING_ROWS:
                vars(self).pop(name, None)
            self._checkpoint_gate.close()

    def _execute(self, observations: list[Any], deliver: Callable[[T], None]) -> None:
        """Work on another thread, so that a failure or Ctrl-C does not have to wait for Polars."""
        # As arguments, since the thread may outlast these attributes.
        self.thread = self._start_thread(
            self._compute, self._request, self._planning, observations, deliver
        )
        wait_interruptibly(self._is_over.wait)

    def _compute(
        self,
        request: Request[T],
        planning: Planning,
        observations: list[Any],
        deliver: Callable[[T], None],
    ) -> None:
        self.thread = threading.current_thread()  # Its starter may not have noted it yet.
        self.recorder.run_on_this_thread()
        threads: list[threading.Thread] = []
        try:
            self._workspace.start(self._scope.fail)
            with inside_query():
                results, rows = self._rows(request, planning, observations, threads)
                answer = request.answer(self.id, results, rows)
            if not self._is_over.is_set():
                deliver(answer)
        except BaseException as error:
            if self._is_over.is_set():  # Then this is only Polars' report of being stopped.
                _drop_tracebacks(error, self._handled_by_caller)
            else:
                self._fail(error)
        finally:
            for thread in threads:
                thread.join()
            self._workspace.close()
            self._is_over.set()

    def _rows(
        self,
        request: Request[T],
        planning: Planning,
        observations: list[Any],
        threads: list[threading.Thread],
    ) -> tuple[Sequence[Result], list[pl.DataFrame]]:
        """The results, and this rank's rows of them. It adds the `threads` that it starts."""
        checkpoints = None
        if self._job is not None:
            # Other programs should not wait for this import.
            from polars_spmd.streaming.executor.checkpoints.query import QueryCheckpoints

            context = self._context(self._settings, request.optimizations, threads)
            checkpoints = QueryCheckpoints(self._job, self._checkpoint_gate, self._ledger, context)
            call = f"{request.call} {self.options.name}"
            query = call, planning.steps, request.finish, self._polars_settings
            if (saved := checkpoints.finished_plan(*query)) is not None:
                return saved.results, execute(lower(saved), context)
        if planning.is_deferred:
            observations = self._observe_deferred(planning)
        pipeline, plan = planning.pipeline, planning.pipeline.plan
        context = self._context(plan.settings, request.optimizations, threads)
        if self._scope.size > 1:
            states = [state for _, state in observations]
            process_state.require_agreement(states)
            draw_apart(planning.steps, states, self._scope.rank)
        seen, inputs = [each for each, _ in observations], planning.inputs
        admission = Admission(seen, context, inputs, self._output, request.verify, checkpoints)
        return plan.results, pipeline.resume(admission)

    def _context(
        self, settings: Settings, flags: pl.QueryOptFlags, threads: list[threading.Thread]
    ) -> ExecutionContext:
        parts = self._scope, settings, flags, self._workspace, self.recorder, self._cpu
        if settings.device is None:
            context = ExecutionContext(*parts)
        else:
            report = partial(report_cpu_run, settings.device, self._fallback, self._warn)
            context = GpuContext(*parts, report_cpu_run=report)
        context.report_fallback = partial(report_gather, self._fallback, self._warn)
        context.threads = threads
        return context

    def _fail(self, error: BaseException) -> None:
        """Fail on all ranks. The traceback goes into a note, since its frames hold buffers."""
        redact_error(error)
        if not isinstance(error, INTERRUPTIONS):
            error = rebuild(capture(error, self._scope.rank), error)
            _drop_tracebacks(error, self._handled_by_caller)
        self._scope.fail(error)


def _fallback_labels(planning: Planning) -> list[str]:
    return [each.label for each in planning.pipeline.plan.fallbacks]


def _within(settings: Settings, memory_limit: int | None) -> Settings:
    if memory_limit is None:
        return settings
    return replace(
        settings, gather_bytes=min(settings.gather_bytes, int(memory_limit * SMALL_TABLE))
    )


def _abort_if(is_over: threading.Event) -> None:
    if is_over.is_set():
        raise QueryAborted


def _drop_tracebacks(error: BaseException, unrelated: int) -> None:
    """Of `error` and of its causes, up to the exception whose `id` is `unrelated`."""
    seen = {unrelated, id(None)}
    pending: list[Any] = [error]
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__]
