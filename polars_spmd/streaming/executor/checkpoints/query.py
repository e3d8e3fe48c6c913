"""One query of a job that has checkpoints, from before it is planned to after its commit."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from polars_spmd.common.errors import QueryCancelledError, SPMDError
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.executor.checkpoints.commits import JobCommit
from polars_spmd.streaming.executor.checkpoints.gate import WriteGate
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery, identify, key_of
from polars_spmd.streaming.executor.checkpoints.inputs import contents_of, find_inputs
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.checkpoints.outputs import TableOutput, outputs_of
from polars_spmd.streaming.executor.checkpoints.pieces import PieceStore, find_pieces
from polars_spmd.streaming.executor.checkpoints.plan import PlanCheckpoints, PlanKeys
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.replay import Replay, refuse, token_of
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob
from polars_spmd.streaming.executor.checkpoints.tables import (
    SavedScan,
    SavedTable,
    first_sound,
    whole_tables,
)
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import CHECKPOINTS, Exchanges
from polars_spmd.streaming.scans.inputs import Inputs
from polars_spmd.streaming.sinks.base import SinkGroup
from polars_spmd.streaming.storage.snapshot import InputFile, changed, changed_error

T = TypeVar("T")


@dataclass
class _Skip:
    """What all ranks need in order to skip a query."""

    # For each root, the saved tables that would do; `None` for a sink.
    results: list[list[SavedTable] | None]
    origin: dict[str, str]
    # Of the commits to tables.
    outcomes: list[Any]
    refusal: str | None
    provenance: str


class QueryCheckpoints:
    """Its methods are collective, and are called in this order. Rank 0 makes all decisions."""

    # On rank 0.
    _query: IdentifiedQuery
    _finished: QueryRecord

    def __init__(
        self, job: CheckpointJob, gate: WriteGate, ledger: Ledger, context: ExecutionContext
    ) -> None:
        self._job, self._gate, self._ledger, self._context = job, gate, ledger, context
        self._exchanges = Exchanges(CHECKPOINTS)
        self._runs: list[SavedJob] = []
        self._files: list[InputFile] = []

    def _gather(self, value: Any) -> list[Any]:
        return self._context.allgather(self._exchanges.add_minor("checkpoints"), value)

    def _from_root(self, find: Callable[[], T]) -> T:
        return self._gather(find() if self._context.is_root else None)[ROOT]  # type: ignore[no-any-return]

    def _say(self, level: int, text: str) -> None:
        recorder = self._context.recorder
        with suppress(QueryCancelledError):  # The driver no longer listens.
            self._ledger.log(
                level, f"{recorder.location}: {text}", self._context.rank, recorder.query
            )

    def finished_plan(
        self,
        call: str,
        roots: Sequence[Step],
        finish: Callable[[Operator], Result],
        settings: object,
    ) -> LogicalPlan | None:
        """If an earlier run has finished the query: a plan that only reads its saved results."""
        context, self._roots, self._outputs = self._context, roots, outputs_of(roots)
        inputs = find_inputs(context, inputs_first(roots), self._gather)
        self._files = [file for each in inputs.values() for file in each.files]

        def decide() -> tuple[bytes | None, _Skip | None]:
            targets = key_of(sorted(e.identity for e in self._outputs)) if self._outputs else None
            self._query = identify(call, roots, inputs, targets, settings, self._ledger)
            return self._query.secret, self._decide(roots)

        secret, skip = self._from_root(decide)
        self._store = PieceStore(self._job, self._gate, secret, self._say)
        return self._skipping(skip, finish) if skip else None

    def _decide(self, roots: Sequence[Step]) -> _Skip | None:
        job, query, record = self._job, self._query, self._query.record
        self._refuse_overlap()
        record.is_irreversible = any(e.is_irreversible(record.inputs) for e in self._outputs)
        record.replaces_tables = bool(self._outputs) and all(
            isinstance(each, TableOutput) and each.write.replaces_all for each in self._outputs
        )
        record.contents = contents_of(record.inputs) if record.is_irreversible else {}
        record.token = token_of(job.id, record.write) if record.write else ""
        own = SavedJob(job.folder, job.id)
        self._runs = [own] * query.is_rerun
        self._runs += job.earlier_runs(query.name, record, self._say)
        are_sinks = all(each.kind == "Sink" for each in roots)
        only_sinks: list[str | None] = [None] * len(roots) if are_sinks else []
        command, check = job.spec.record.command, self._context.check
        replay = Replay(
            query, self._outputs, self._runs, own, command, check, self._say, only_sinks
        )
        if not self._runs or (finished := replay.decide()) is None:
            return None
        self._finished = then = finished.record
        runs = [each.id for each in self._runs]
        results = [
            whole_tables(find_pieces(job.folder, runs, e)) if e else None for e in then.results
        ]
        outcomes = [each.outcome() for each in self._outputs if isinstance(each, TableOutput)]
        return _Skip(results, then.origin, outcomes, finished.refusal, self._provenance(then))

    def _provenance(self, record: QueryRecord) -> str:
        known = self._query.name, record.functions, record.provenance, sorted(record.inputs.items())
        return key_of(known) if record.functions else ""

    def _refuse_overlap(self) -> None:
        folder = f"{self._job.folder}/job-"
        if inside := [url for url in self._query.record.inputs if url.startswith(folder)]:
            raise SPMDError(
                f"this query would read the checkpoint {escaped(inside[0])} as its input. Give a "
                "checkpoint_dir outside the folders that the job scans"
            )

    def _skipping(self, skip: _Skip, finish: Callable[[Operator], Result]) -> LogicalPlan | None:
        context, results = self._context, list[Result]()
        for tables in skip.results:
            if tables is None:
                results.append(SinkGroup([]))
            elif pieces := first_sound(context, self._store, tables, self._gather):
                results.append(finish(SavedScan(self._store, pieces)))
                results[-1].origin, results[-1].provenance = skip.origin, skip.provenance
            elif skip.refusal:
                raise refuse(f"{skip.refusal}, and its result is not among the checkpoints")
            else:
                return None
        written = (each for each in self._outputs if isinstance(each, TableOutput))
        for output, outcome in zip(written, skip.outcomes, strict=True):
            output.target.finish(outcome)
        if context.is_root:
            self._say(logging.INFO, "an earlier run has finished this query, so it is skipped")
            self._commit_of(self._finished).repeat()
        context.recorder.note("finished by an earlier run")
        return LogicalPlan(results, context.settings, [])

    def _commit_of(self, record: QueryRecord) -> JobCommit:
        return JobCommit(self._job, self._gate, self._query.name, record, self._outputs, self._say)

    def _follow(self, roots: Sequence[Step]) -> None:
        """Planning has read the steps anew, since the files have changed while it listed them."""
        self._outputs = outputs_of(roots)
        if self._context.is_root:
            self._query.move_to(self._roots, roots)

    def begin(
        self, plan: LogicalPlan, context: ExecutionContext, inputs: Inputs
    ) -> tuple[PlanCheckpoints, JobCommit | None]:
        """For a query that has to run, once ranks agree on its plan. Only rank 0 gets a commit."""
        commit = None
        if plan.roots is not self._roots:
            self._follow(plan.roots)

        def find() -> tuple[PlanKeys, str, str, str]:
            nonlocal commit
            attempt, record = secrets.token_hex(6), self._query.record
            found = PlanKeys.of(plan, self._query, attempt)
            found.look_up(self._job.folder, [each.id for each in self._runs])
            record.results = found.results
            for result in plan.results:
                if result.needs_origin and result.schema:
                    record.origin |= {redacted(u): e for u, e in inputs.origin_of(result).items()}
            commit = self._commit_of(record)
            commit.begin(plan.sinks)
            return found, attempt, record.token, self._provenance(record)

        found, attempt, token, provenance = self._from_root(find)
        for result in plan.results:
            result.provenance = provenance
        JobCommit.use_token(plan.sinks, self._outputs, token)
        own = PlanCheckpoints(context, self._store, self._exchanges, self._gather, attempt)
        # The plan has listed its files later than the keys were made.
        if own.restore(plan, found, has_commit=bool(token)) and (change := changed(self._files)):
            raise changed_error(change.url)
        return own, commit
