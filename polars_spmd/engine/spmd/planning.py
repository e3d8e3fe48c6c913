"""Plans one query on one rank, from its LazyFrames to what the ranks compare."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.common.caching import cached_property
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.node_specs import PlanNode
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.executor.pipeline import Pipeline
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import ROOT
from polars_spmd.streaming.runtime.exchanges import CORRECTIONS, RESOLUTIONS
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.scans.inputs import Inputs
from polars_spmd.streaming.storage.leases import Check
from polars_spmd.streaming.storage.snapshot import Snapshot, on_one_version
from polars_spmd.streaming.translate import remote_scans, resolution

Read = Callable[[StepReader, pl.LazyFrame], Step]


class Planning:
    """A query's steps and plan. Both are made anew if its folders change while they are listed."""

    inputs: Inputs

    def __init__(
        self,
        comm: Communicator,
        frames: Sequence[pl.LazyFrame],
        read: Read,
        finish: Callable[[Operator], Result],
        settings: Settings,
        check: Check,
        *,
        has_checkpoints: bool,
    ) -> None:
        self._has_checkpoints = has_checkpoints
        self._comm, self._frames, self._read, self._finish = comm, frames, read, finish
        self._settings, self._check = settings, check
        self._snapshot, self._is_snapshot_used = Snapshot(check), False
        self._resolutions: Sequence[Any] | None = None
        # Scans of object storage, which rank 0 may yet list for all ranks.
        self._unlisted: list[PlanNode] = []

    def _note_scan(self, scan: PlanNode) -> None:
        if remote_scans.is_remote(scan):
            self._unlisted.append(scan)
        else:
            self._snapshot.add_scan(scan)

    def _list_here(self) -> None:
        """For scans that Polars is about to open on this rank."""
        self._snapshot.add_scans(self._unlisted)

    @cached_property
    def steps(self) -> list[Step]:
        self._unlisted = []
        reader = StepReader(self._note_scan, self._list_here)
        return [self._read(reader, frame) for frame in self._frames]

    @cached_property
    def pipeline(self) -> Pipeline:
        steps = self.steps
        self._snapshot.raise_error()
        tables = filter(None, map(fingerprint.spread_table, inputs_first(steps)))
        if any(table.owner is not self._comm for table in tables):
            raise SPMDError(
                "this query reads a table that another engine has spread over its ranks; "
                "run it with the engine whose partitioned() or execute() made the table"
            )
        if self._resolutions is None:
            resolution.resolve(steps, self._check)
        else:
            resolution.adopt(steps, self._resolutions)
        self._adopt_listings(resolution.listed_scans(steps))
        return Pipeline(steps, self._finish, self._settings)

    def _adopt_listings(self, listed: Sequence[Step]) -> None:
        """Other scans, such as those under a step that is not known, each rank lists itself."""
        is_adopted = self._resolutions is not None and self._comm.rank != ROOT
        files = [
            e for step in listed for e in remote_scans.input_files(step, is_adopted=is_adopted)
        ]
        if is_adopted:
            remote_scans.require_same_objects(files, self._comm.rank)
        self._snapshot.adopt(files)
        known = [step.fields for step in listed]
        self._snapshot.add_scans(scan for scan in self._unlisted if scan not in known)
        self._snapshot.raise_error()

    @cached_property
    def is_deferred(self) -> bool:
        """Whether the plan is made after admission: it may not be needed, or waits for rank 0."""
        return self._has_checkpoints or self.looks_up

    @cached_property
    def looks_up(self) -> bool:
        return self._comm.size > 1 and bool(resolution.steps_to_resolve(self.steps))

    def resolve(self, scope: QueryScope) -> None:
        """Collective: rank 0 looks up the query's tables and objects for all ranks.

        If it can guess them, the ranks plan with that while it waits for the store.
        """
        if not self.looks_up:
            return
        is_root = scope.rank == ROOT
        guess = resolution.guess(self.steps) if is_root else None
        found = guess.listed if guess else self._look_up() if is_root else []
        message = resolution.for_other_ranks(found), guess is not None
        sent, is_guess = scope.allgather(RESOLUTIONS, message)[ROOT]
        self._resolutions = found or sent
        vars(self).pop("pipeline", None)  # One made to identify the query has this rank's view.
        if not is_guess:
            return
        with suppress(Exception, pl.exceptions.PanicException):  # It recurs if the guess holds.
            _ = self.pipeline
        found = []
        if guess and not guess.is_current.result():
            self._start_afresh()
            found = self._look_up()
        if sent := scope.allgather(CORRECTIONS, resolution.for_other_ranks(found))[ROOT]:
            if not is_root:
                self._start_afresh()
            self._resolutions = found or sent

    def _look_up(self) -> list[Any]:
        return resolution.resolve(self.steps, self._check)

    def observe(self) -> list[Any]:
        """Plan, and give what this rank sees of the inputs."""
        return on_one_version(self._plan_and_observe, self._take_snapshot)

    def _take_snapshot(self) -> Snapshot:
        """The first is the one that the steps may have been read with already."""
        if self._is_snapshot_used:
            self._start_afresh()
        self._is_snapshot_used = True
        return self._snapshot

    def _start_afresh(self) -> None:
        vars(self).pop("steps", None)
        vars(self).pop("pipeline", None)
        self._snapshot = Snapshot(self._check)

    def _plan_and_observe(self, snapshot: Snapshot) -> list[Any]:
        observed = self.pipeline.plan.observe()
        is_shared = self.looks_up and bool(resolution.listed_scans(self.steps))
        self.inputs = Inputs(self.pipeline.plan.operators, snapshot, is_shared=is_shared)
        return observed
