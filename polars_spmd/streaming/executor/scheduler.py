"""Runs a plan's operators on this rank, in the same order as on every other."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from polars_spmd.common.graph import count_readers
from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.executor.metrics import Outline
from polars_spmd.streaming.executor.runtime_filters import RuntimeFilters
from polars_spmd.streaming.gpu.context import GpuContext
from polars_spmd.streaming.gpu.execution import GpuExecution
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.join.operator import Join
from polars_spmd.streaming.operators.join.strategy import JoinRun
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.optimizer.sampling import survey
from polars_spmd.streaming.optimizer.scan_guards import guard_scans
from polars_spmd.streaming.planner.fragments import fragments_of
from polars_spmd.streaming.planner.plan import Plan
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.operator import FileScan, closed_to_filters


def execute(plan: Plan, context: ExecutionContext) -> list[pl.DataFrame]:
    """The rows of each of the plan's results.

    An operator only extends its input's LazyFrame. Polars runs when an exchange needs rows, so
    everything between two exchanges is one fragment, which Polars optimises as a whole.
    """
    started = time.monotonic()
    try:
        return _execute(plan, context)
    except READ_ERRORS as error:
        search = DamageSearch(error, time.monotonic() - started)
        for stage in plan.stages:
            if isinstance(stage.operator, FileScan) and not context.stopped:
                stage.operator.look_for_damage(context, search)
        raise


def _execute(plan: Plan, context: ExecutionContext) -> list[pl.DataFrame]:
    planned = fragments_of(plan)
    barriers = guard_scans([stage.operator for stage in plan.stages])
    survey(context, plan.survey, plan.results)
    runs = plan.runs()
    gpu = GpuExecution(context, plan.on_cpu) if isinstance(context, GpuContext) else None
    execution = _Execution(context, runs, Outline(context, planned, runs), gpu, barriers)
    partitions = [execution.share_of(result) for result in plan.results]
    return [context.materialize(partition) for partition in partitions]


class _Execution:
    def __init__(
        self,
        context: ExecutionContext,
        runs: dict[Operator, Run],
        outline: Outline,
        gpu: GpuExecution | None,
        barriers: set[Operator],
    ) -> None:
        self._barriers = barriers
        self._gpu = gpu
        self._outline = outline
        self._context = context
        self._runs = runs
        self._readers = count_readers(runs)
        self._readers_to_come = self._readers.copy()
        self._lookahead = RuntimeFilters(context, list(runs), self._readers)
        self._partitions: dict[Operator, Partition] = {}

    def share_of(self, result: Operator) -> Partition:
        # Each operator with its inputs that are done, by position. Plans are too deep to recurse.
        path: list[tuple[Operator, dict[int, Partition]]] = [(result, {})]
        order = {result: self._input_order(result)}
        while path:
            self._context.check()
            operator, inputs = path[-1]
            if len(inputs) == len(operator.inputs):
                path.pop()
                partition = self._computed(operator, [inputs[at] for at in range(len(inputs))])
                self._partitions[operator] = self._finished(operator, partition, path)
                continue
            position = order[operator][len(inputs)]
            source = operator.inputs[position]
            if source in self._partitions:
                inputs[position] = self._input(operator, position, is_first=not inputs)
            else:
                path.append((source, {}))
                order[source] = self._input_order(source)
        return self._partitions[result]

    def _computed(self, operator: Operator, inputs: Sequence[Partition]) -> Partition:
        self._outline.begin(operator, inputs)
        if self._gpu is None:
            partition = self._run(operator, inputs)
        else:
            partition = self._gpu.run(operator, inputs, self._run)
        partition = self._outline.end(operator, partition)
        if operator.multiplies_rows or any(each.is_unbounded for each in inputs):
            return replace(partition, is_unbounded=not operator.bounded)
        return partition

    def _input_order(self, operator: Operator) -> Sequence[int]:
        positions = range(len(operator.inputs))
        return positions[::-1] if self._lookahead.first_input(operator) else positions

    def _input(self, operator: Operator, position: int, *, is_first: bool) -> Partition:
        source = operator.inputs[position]
        partition = self._partitions[source]
        if self._gpu is not None:
            partition = self._gpu.handed_over(partition, source, operator)
        partition = self._lookahead.filtered(operator, position, partition)
        if partition is not self._partitions[source]:
            self._outline.note(source, "filtered by a join's keys")
        self._readers_to_come[source] -= 1
        if not self._readers_to_come[source]:
            del self._partitions[source]
        run = self._runs[operator]
        if is_first and isinstance(operator, Join) and isinstance(run, JoinRun):
            return self._lookahead.send_ahead(operator, run, position, partition)
        return partition

    def _finished(
        self, operator: Operator, partition: Partition, path: Sequence[tuple[Operator, object]]
    ) -> Partition:
        context = self._context
        if operator in self._barriers:
            partition = partition.through(closed_to_filters)
        if self._may_run_long(operator, partition, path):
            # A check at the fragment's end alone would not stop an aggregation or a sort.
            partition = partition.through(context.checked)
        if self._readers[operator] > 1:
            partition = context.hold(partition)
        self._lookahead.note(operator, partition)
        return partition

    def _may_run_long(
        self, operator: Operator, partition: Partition, path: Sequence[tuple[Operator, object]]
    ) -> bool:
        if not isinstance(operator, Source) or partition.rows is not None:
            return False
        if not operator.repeatable:  # Only a table at rest has a known size.
            return True
        if partition.estimated_rows < self._context.settings.stoppable_rows * self._context.size:
            return False
        # A check would keep a join's filters out of the scan. Joins place their own checks.
        readers = (each for each, _ in reversed(path) if not isinstance(each, RowWise))
        return not isinstance(next(readers, None), Join)

    def _run(self, operator: Operator, inputs: Sequence[Partition]) -> Partition:
        context, run = self._context, self._runs[operator]
        if not inputs or not all(each.on_root for each in inputs):
            return run(context, *inputs)
        rows = operator.estimate_rows(*(each.estimated_rows for each in inputs))
        if not operator.stays_on_root(context, rows) or self._are_large(operator, inputs):
            return run(context, *inputs)
        frames = (each.frame for each in inputs)
        frame = operator.apply(*frames) if context.is_root else operator.empty
        kept = math.prod(each.kept for each in inputs)
        if isinstance(operator, RowWise):
            kept *= operator.estimate_rows(1)
        return Partition(frame, rows, on_root=True).having_kept(kept)

    def _are_large(self, operator: Operator, inputs: Sequence[Partition]) -> bool:
        """Whether the operator's run has to see to memory, and has more to gain than it costs."""
        settings = self._context.settings
        if settings.always_spill:
            return True
        rows = [each.most_rows for each in inputs]
        if max(rows) < settings.spread_rows:
            return False
        widths = (row_bytes(source.schema) for source in operator.inputs)
        return sum(map(math.prod, zip(rows, widths, strict=True))) > min(
            settings.gather_bytes, settings.sampling_bytes
        )
