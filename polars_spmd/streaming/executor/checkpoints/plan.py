"""Fits one query's plan to its checkpoints: what is read back, and what is to be saved."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from polars_spmd.streaming.executor.checkpoints import keys
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery, key_of
from polars_spmd.streaming.executor.checkpoints.inputs import GatherValues
from polars_spmd.streaming.executor.checkpoints.pieces import (
    PieceStore,
    SavedPiece,
    can_be_saved,
    find_pieces,
    piece_bytes,
)
from polars_spmd.streaming.executor.checkpoints.ranges import UnsavedWork
from polars_spmd.streaming.executor.checkpoints.resumable import (
    ResumableGroups,
    ResumableRows,
)
from polars_spmd.streaming.executor.checkpoints.saved_runs import StepCheckpoints
from polars_spmd.streaming.executor.checkpoints.sources import ResumableScan, resumable_items
from polars_spmd.streaming.executor.checkpoints.stages import StageCheckpoints, TablesToSave
from polars_spmd.streaming.executor.checkpoints.tables import SavedScan, first_sound, whole_tables
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.grouped import WholeGroups
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.scans.items import ItemScan
from polars_spmd.streaming.sinks.base import Sink, SinkGroup
from polars_spmd.streaming.storage.objects import in_parallel


@dataclass
class PlanKeys:
    """What rank 0 tells the others. Operators are given by their positions in the plan."""

    tables: dict[int, str] = field(default_factory=dict)
    progress: dict[int, str] = field(default_factory=dict)
    # For each root; `None` for a sink. Empty unless all results can be saved.
    results: list[str | None] = field(default_factory=list)
    # What earlier runs have saved under each key.
    pieces: dict[str, list[SavedPiece]] = field(default_factory=dict)

    @staticmethod
    def of(plan: LogicalPlan, query: IdentifiedQuery, attempt: str) -> "PlanKeys":
        operators, found = plan.operators, PlanKeys()
        positions = {each: at for at, each in enumerate(operators)}
        tables = {} if plan.settings.device else keys.table_keys(operators, query)
        progress = {} if plan.settings.device else keys.progress_keys(operators, query)
        found.tables = {positions[each]: key for each, key in tables.items()}
        found.progress = {positions[each]: key for each, key in progress.items()}
        pinned = keys.pinned(operators, query)
        for at, result in enumerate(plan.results):
            is_fit = result.may_be_saved and not (result in pinned or query.doubts)
            if isinstance(result, Sink | SinkGroup):
                found.results.append(None)
            elif is_fit and can_be_saved([*result.schema.values()]):
                # Results that share random rows must all be of one attempt.
                found.results.append(tables.get(result.inputs[0]) or key_of(attempt, at))
            else:
                found.results = []
                break
        return found

    def look_up(self, folder: CheckpointFolder, runs: Sequence[str]) -> None:
        tables = self.tables.values()
        wanted = sorted({*tables, *map(_by_files, tables), *self.progress.values()}) if runs else []
        found = in_parallel(partial(find_pieces, folder, runs), wanted)
        self.pieces = {key: pieces for key, pieces in zip(wanted, found, strict=True) if pieces}


class PlanCheckpoints:
    """On every rank: reads saved tables in place of their operators, and has the rest saved."""

    def __init__(
        self,
        context: ExecutionContext,
        store: PieceStore,
        exchanges: Exchanges,
        gather: GatherValues,
        attempt: str,
    ) -> None:
        self._context, self._store, self._exchanges = context, store, exchanges
        self._gather, self._attempt = gather, attempt
        self._unsaved: list[UnsavedWork] = []

    def restore(self, plan: LogicalPlan, found: PlanKeys, *, has_commit: bool) -> bool:
        """Collective, before the cost-based rules. Returns whether it reads any saved table."""
        operators = plan.operators
        tables = {operators[at]: key for at, key in found.tables.items()}
        restored = self._replace_saved(plan, tables, found)
        live = plan.operators
        scans = keys.repeatable_scans(live)
        self._progress = {operators[at]: key for at, key in found.progress.items()}
        self._pieces = found.pieces
        self._columns = {each: [*each.schema] for each in tables}
        pairs = zip(plan.results, found.results, strict=False)
        results: dict[Operator, str] = {
            result: key for result, key in pairs if key and result.inputs[0] not in restored
        }
        self._tables = TablesToSave(tables, results, scans, has_commit, self._attempt)
        return bool(restored)

    def _replace_saved(
        self, plan: LogicalPlan, tables: dict[Operator, str], found: PlanKeys
    ) -> set[Operator]:
        """From the top down, so that nothing under a saved table is read or even verified."""
        context, replaced, needed = self._context, {}, set[Operator](plan.results)
        for operator in reversed(plan.operators):
            if operator not in needed:
                continue
            candidates = whole_tables(found.pieces.get(tables.get(operator, ""), ()))
            if pieces := first_sound(context, self._store, candidates, self._gather):
                replaced[operator] = SavedScan(self._store, pieces, operator)
                if context.is_root:
                    text = f"reusing {pieces[-1].stop:,} saved rows of a {_kind_of(operator)}"
                    self._store.say(logging.INFO, text)
            else:
                needed.update(operator.inputs)
        for operator in needed:
            operator.inputs = [replaced.get(each, each) for each in operator.inputs]
        return set(replaced.values())

    @contextmanager
    def saving(self, plan: LogicalPlan) -> Iterator[StageCheckpoints]:
        """Collective: around the final plan's run. What has ended is saved even if it fails."""
        self._store.gate.flushes.add(self._flush)
        try:
            yield self._attach(plan)
        finally:
            self._flush()
            self._store.gate.flushes.remove(self._flush)

    def _flush(self) -> None:
        for each in self._unsaved:
            each.close()

    def _attach(self, plan: LogicalPlan) -> StageCheckpoints:
        context, operators, exchanges = self._context, plan.operators, self._exchanges
        # A scan that several branches have come to share is no longer what its key says.
        kept = (e for e in self._tables.keys.items() if [*e[0].schema] == self._columns[e[0]])
        self._tables.keys = dict(kept)
        for operator in (each for each in operators if each in self._progress):
            own = self._for_step(operator, self._progress[operator])
            if isinstance(operator, ItemScan):
                resumable_items(context, operator, own)
            elif isinstance(operator, Aggregate | WholeGroups):
                operator.resumable = ResumableGroups(operator, own, exchanges)
            elif isinstance(operator, RowWise):
                is_scan = operator.inputs[0] in self._tables.scans
                operator.resumable = ResumableRows(operator, own, exchanges, is_scan=is_scan)
        least_bytes, least_files = (each * context.size for each in plan.settings.resumable_scan)
        for scan, steps in keys.scans_with_steps(operators).items():
            last, weights = [scan, *steps][-1], scan.file_weights
            if (key := self._tables.keys.get(last)) is None:
                continue
            is_large = sum(weights) >= least_bytes and len(weights) >= least_files
            if is_large or _by_files(key) in self._pieces:
                last.resumable = ResumableScan(scan, steps, self._for_step(last, _by_files(key)))
        return StageCheckpoints(context, self._store, self._tables, operators, exchanges)

    def _for_step(self, operator: Operator, key: str) -> StepCheckpoints:
        verdicts = self._exchanges.add_minor("what is saved")
        self._unsaved.append(unsaved := UnsavedWork(self._store, key, piece_bytes(self._context)))
        gather = partial(self._context.allgather, verdicts)
        input_key = self._input_key(operator, f"{self._attempt}{verdicts.index:x}")
        return StepCheckpoints(self._store, unsaved, self._pieces.get(key, ()), gather, input_key)

    def _input_key(self, operator: Operator, attempt: str) -> tuple[str, str] | None:
        """Unless its input comes in the same order in every run."""
        if not operator.inputs or (key := self._tables.keys.get(operator.inputs[0])) is None:
            return None
        below = operator.inputs[0]
        while isinstance(below, RowWise) and below.is_deterministic:
            below = below.inputs[0]
        is_saved = isinstance(below, RowWise) and below in self._progress
        return None if is_saved or isinstance(below, Source) else (key, attempt)


def _by_files(key: str) -> str:
    """For the same rows as `key`, saved by ranges of a scan's files."""
    return key_of("files", key)


def _kind_of(operator: Operator) -> str:
    """Its description could quote a value."""
    return {"Aggregate": "group-by", "Project": "select"}.get(
        name := type(operator).__name__, name.lower()
    )
