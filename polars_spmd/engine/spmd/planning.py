"""Plans one query on one rank, from its LazyFrames to what the ranks compare."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.common.caching import cached_property
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.executor.pipeline import Pipeline
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import ROOT
from polars_spmd.streaming.runtime.exchanges import RESOLUTIONS
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.scans.inputs import Inputs
from polars_spmd.streaming.storage.leases import Check
from polars_spmd.streaming.storage.snapshot import Snapshot, on_one_version
from polars_spmd.streaming.translate import resolution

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
    ) -> None:
        self._comm, self._frames, self._read, self._finish = comm, frames, read, finish
        self._settings, self._check = settings, check
        self._snapshot, self._is_snapshot_used = Snapshot(check), False
        self._resolutions: Sequence[Any] | None = None

    @cached_property
    def steps(self) -> list[Step]:
        reader = StepReader(self._snapshot.add_scan)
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
        if self._resolutions is not None:
            resolution.adopt(steps, self._resolutions)
        return Pipeline(steps, self._finish, self._settings)

    @cached_property
    def is_deferred(self) -> bool:
        """Whether the plan needs what rank 0 looks up, so that it is made after admission."""
        return self._comm.size > 1 and bool(resolution.steps_to_resolve(self.steps))

    def resolve(self, scope: QueryScope) -> None:
        """Collective: rank 0 looks up the query's tables for all ranks."""
        found = resolution.resolve(self.steps) if scope.rank == ROOT else None
        self._resolutions = scope.allgather(RESOLUTIONS, found)[ROOT]
        vars(self).pop("pipeline", None)  # One made to identify the query has this rank's view.

    def observe(self) -> list[Any]:
        """Plan, and give what this rank sees of the inputs."""
        return on_one_version(self._plan_and_observe, self._take_snapshot)

    def _take_snapshot(self) -> Snapshot:
        """The first is the one that the steps may have been read with already."""
        if self._is_snapshot_used:
            vars(self).pop("steps", None)
            vars(self).pop("pipeline", None)
            self._snapshot = Snapshot(self._check)
        self._is_snapshot_used = True
        return self._snapshot

    def _plan_and_observe(self, snapshot: Snapshot) -> list[Any]:
        observed = self.pipeline.plan.observe()
        self.inputs = Inputs(self.pipeline.plan.operators, snapshot)
        return observed
