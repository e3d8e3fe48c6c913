"""Runs a physical plan on this rank: turns its stages into the scheduler's tasks.

An operator only extends its input's LazyFrame where it can. Polars runs when rows are needed, for
an exchange or for lack of memory, and optimises all that has built up by then as a whole.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.graph import count_readers
from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.exchange.distribution import Distribution, Replicated
from polars_spmd.streaming.executor.metrics import PlanMetrics
from polars_spmd.streaming.executor.scheduler import Scheduler, Task
from polars_spmd.streaming.gpu.context import GpuContext
from polars_spmd.streaming.gpu.execution import GpuExecution
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.optimizer.runtime_filters import RuntimeFilters
from polars_spmd.streaming.out_of_core.state import size_here
from polars_spmd.streaming.planner.physical import PhysicalPlan, Stage
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.scans.operator import naming_damaged_files
from polars_spmd.streaming.scans.prefetch import prefetch_small_scans

if TYPE_CHECKING:
    from polars_spmd.streaming.executor.checkpoints.stages import StageCheckpoints

# A stage holds its input, its own copy and its output, and has batches on their way.
_COPIES = 3
_BUFFER_BYTES = 128 << 20


def execute(
    plan: PhysicalPlan, context: ExecutionContext, checkpoints: "StageCheckpoints | None" = None
) -> list[pl.DataFrame]:
    """Collective. This rank's rows of each of the plan's results."""
    execution = _Execution(plan, context, checkpoints)
    tasks: dict[Operator, Task] = {}
    for number, stage in enumerate(plan.stages):
        run = _StageRun(execution, stage, number)
        tasks[stage.operator] = run.task([tasks[each] for each in stage.operator.inputs])
    try:
        with naming_damaged_files(plan.operators, context):
            prefetch_small_scans(plan.operators, context)
            Scheduler(context).run(Task(lambda: None, [[tasks[r] for r in plan.logical.results]]))
            outputs = (execution.outputs[result] for result in plan.logical.results)
            return [context.materialize(each).rows.clone() for each in outputs]
    finally:
        execution.outputs.clear()


class _Execution:
    """What the stages of one query share."""

    def __init__(
        self, plan: PhysicalPlan, context: ExecutionContext, checkpoints: "StageCheckpoints | None"
    ) -> None:
        self.context, self.checkpoints = context, checkpoints
        self.metrics = PlanMetrics(plan, context)
        self.filters = RuntimeFilters(context, plan.operators)
        self.gpu = None
        if isinstance(context, GpuContext):
            self.gpu = GpuExecution(context, plan.on_cpu)
            for what, reason in plan.gpu_refusals():
                context.report_cpu_run(what, reason)
        self.readers = count_readers(plan.operators)
        # Of the largest source below each operator.
        self.source_rows: dict[Operator, float] = {}
        for each in plan.operators:
            below = [self.source_rows[source] for source in each.inputs]
            self.source_rows[each] = max(below) if below else each.estimate_rows()
        largest = max(self.source_rows.values(), default=0)
        is_large = largest >= context.settings.pausable_rows * context.size
        context.cpu.takes_turns = is_large and self.gpu is None
        self.outputs: dict[Operator, Partition] = {}
        self._readers_to_come = self.readers.copy()
        self._lock = threading.Lock()

    def take_input(self, operator: Operator, position: int) -> Partition:
        """Collective: an input as the operator gets it. The last reader lets go of the rows."""
        source = operator.inputs[position]
        with self._lock:
            self._readers_to_come[source] -= 1
            taken = (
                self.outputs[source] if self._readers_to_come[source] else self.outputs.pop(source)
            )
        if taken.table and self.readers[source] > 1:
            taken = taken.then(taken.table)  # Two threads must not resolve one LazyFrame's schema.
        if self.gpu is not None:
            taken = self.gpu.handed_over(taken, source, operator)
        filtered = self.filters.filtered(operator, position, taken)
        if filtered is not taken:
            self.metrics.note(source, "filtered by a join's keys")
        elif self.checkpoints is not None and source not in self.filters.incomplete:
            return taken.replace(is_intact=True)
        return filtered


class _StageRun:
    """A stage's steps: choose a strategy, exchange the inputs, execute, restore the order."""

    def __init__(self, execution: _Execution, stage: Stage, number: int) -> None:
        self._execution = execution
        self._context = execution.context
        self._stage = stage
        self._operator = stage.operator
        self._number = number
        self._inputs: dict[int, Partition] = {}
        # Set by `_begin`.
        self._required: Sequence[Distribution | None] = ()
        self._is_applied_whole = self._is_unbounded = False

    def task(self, sources: Sequence[Task]) -> Task:
        """The task that leaves the stage's output in `outputs`."""
        return self._task(self._finish, self._prerequisites(sources))

    def _task(self, run: Callable[[], None], prerequisites: Iterable[Sequence[Task]] = ()) -> Task:
        if (checkpoints := self._execution.checkpoints) is not None:
            run = checkpoints.timed(self._operator, run)
        return Task(run, prerequisites, self._memory, self._number)

    def _prerequisites(self, sources: Sequence[Task]) -> Iterator[Sequence[Task]]:
        if (first := self._execution.filters.first_input(self._operator)) is not None:
            yield [sources[first]]
            yield [self._task(partial(self._send_filters, first))]
        yield sources
        if self._stage.strategies:
            yield [self._task(self._begin)]
            yield [
                self._task(partial(self._exchange, position, distribution))
                for position, distribution in enumerate(self._required)
                if distribution and not distribution.is_met_by(self._inputs[position])
            ]

    def _at_hand(self) -> list[Partition | None]:
        """Each input, if its stage is done."""
        sources = enumerate(self._operator.inputs)
        return [self._inputs.get(at) or self._execution.outputs.get(each) for at, each in sources]

    def _memory(self) -> float:
        rows = self._execution.source_rows[self._operator]
        if rows < self._context.settings.concurrent_rows or not self._operator.may_run_concurrently:
            return math.inf
        size = 0.0
        for partition, source in zip(self._at_hand(), self._operator.inputs, strict=True):
            if partition is not None:
                held = size_here(self._context, partition, row_bytes(source.schema))[1]
                most = math.inf if partition.is_unbounded else held / partition.kept
                size += held if partition.table else most
        return _COPIES * size + _BUFFER_BYTES

    def _send_filters(self, position: int) -> None:
        self._execution.metrics.resume(self._operator.inputs[position])
        partition = self._execution.take_input(self._operator, position)
        self._inputs[position] = self._execution.filters.send(self._operator, position, partition)

    def _begin(self) -> None:
        execution, operator = self._execution, self._operator
        positions = range(len(operator.inputs))
        execution.metrics.begin(operator, [each.fragment for each in self._at_hand() if each])
        for at in positions:
            if at not in self._inputs:
                self._inputs[at] = execution.take_input(operator, at)
        inputs = [*map(self._inputs.pop, positions)]
        if execution.gpu is not None:
            inputs = execution.gpu.before(operator, inputs)
        if execution.checkpoints is not None:
            inputs = [execution.checkpoints.before_result(operator, each) for each in inputs]
        self._is_unbounded = operator.multiplies_rows or any(each.is_unbounded for each in inputs)
        if (strategy := self._strategy(inputs)) is not None:
            self._required = self._stage.strategies[strategy]
            if len(self._stage.strategies) > 1:
                self._context.recorder.note(strategy)
        self._inputs = dict(enumerate(inputs))

    def _strategy(self, inputs: list[Partition]) -> str | None:
        """Replaces the inputs that are replicated, unless that is of use."""
        operator, strategies = self._operator, self._stage.strategies
        if any(each.is_replicated for each in inputs):
            is_repeatable = operator.is_replicated or operator.is_deterministic
            if is_repeatable and all(each.is_replicated for each in inputs):
                self._is_applied_whole = True
                return None
            for name, required in strategies.items():
                if all(map(_needs_no_exchange, required, inputs)):
                    return name
            inputs[:] = map(self._kept_once, inputs, operator.inputs)
        self._is_applied_whole = self._stays_on_root(inputs)
        if self._is_applied_whole or not strategies:
            return None
        return operator.choose(self._context, inputs)

    def _kept_once(self, partition: Partition, source: Operator) -> Partition:
        """A replicated table as a single one: the other ranks drop their copies."""
        if not partition.is_replicated:
            return partition
        own = partition
        if not self._context.is_root:
            rows = partition.rows
            own = partition.then(source.empty if rows is None else MemoryTable(rows.clear()))
        return own.replace(partitioning=SINGLE)

    def _stays_on_root(self, inputs: Sequence[Partition]) -> bool:
        """Whether the inputs are on rank 0, and too small for the care that `execute` takes."""
        operator, settings = self._operator, self._context.settings
        if operator.resumable or settings.always_spill:
            return False
        if not inputs or not all(each.on_root for each in inputs):
            return False
        estimate = operator.estimate_rows(*(each.estimated_rows for each in inputs))
        if not operator.stays_on_root(self._context, estimate):
            return False
        rows = [each.most_rows for each in inputs]
        if max(rows) < settings.spread_rows:
            return True
        widths = (row_bytes(source.schema) for source in operator.inputs)
        size = sum(map(math.prod, zip(rows, widths, strict=True)))
        return size <= min(settings.gather_bytes, settings.sampling_bytes)

    def _exchange(self, position: int, distribution: Distribution) -> None:
        self._execution.metrics.resume(self._operator)
        is_intact = self._inputs[position].is_intact
        moved = distribution.enforce(self._context, self._inputs[position])
        if (checkpoints := self._execution.checkpoints) is not None:
            place = self._operator, position, distribution
            moved = checkpoints.after_exchange(*place, moved, is_intact=is_intact)
        self._inputs[position] = moved

    def _finish(self) -> None:
        execution, context, operator = self._execution, self._context, self._operator
        if self._stage.strategies:
            execution.metrics.resume(operator)
        else:
            self._begin()
        run = (
            self._applied_whole
            if self._is_applied_whole
            else operator.resumable or operator.execute
        )
        output = run(context, *map(self._inputs.pop, range(len(operator.inputs))))
        if (order := self._stage.restored_order) and not order.is_met_by(output):
            output = order.enforce(context, output)
        if execution.gpu is not None:
            output = execution.gpu.after(operator, output)
        output = execution.metrics.end(operator, output)
        if self._is_unbounded:
            output = output.replace(is_unbounded=not operator.bounded)
        if operator.may_run_long(context, output) and not context.on_gpu:
            # A check at the fragment's end alone would not stop an aggregation or a sort.
            output = output.through(context.checked)
        # Polars cannot tell the size of a table behind a barrier, and makes no filter of its keys.
        is_hidden = operator.is_barrier and output.is_replicated
        is_held = is_hidden or execution.readers[operator] > 1
        output = context.hold(output) if is_held else output
        if execution.checkpoints is not None:
            output = output.replace(is_intact=False)  # Its reader's `take_input` decides that.
            is_intact = operator not in execution.filters.incomplete
            execution.checkpoints.after_stage(operator, output, is_intact=is_intact)
        execution.outputs[operator] = output

    def _applied_whole(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        """The operator's plain `apply`, on the ranks that have its whole inputs."""
        operator = self._operator
        # A step on no rows is quicker to build than an empty table of many columns.
        has_rows = context.is_root or inputs[0].is_replicated or operator.is_deterministic
        frame = operator.apply(*(each.frame for each in inputs)) if has_rows else operator.empty
        rows = operator.estimate_rows(*(each.estimated_rows for each in inputs))
        kept = operator.selectivity * math.prod(each.kept for each in inputs)
        return Partition(frame, rows, inputs[0].partitioning).having_kept(kept)


def _needs_no_exchange(required: Distribution | None, partition: Partition) -> bool:
    """Whether it is replicated as required, or else split and may stay so."""
    if required is None:
        return partition.partitioning.kind == "split"
    return partition.is_replicated and isinstance(required, Replicated)
