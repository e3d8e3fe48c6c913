"""Tells a query's recorder which fragment each running operator belongs to."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.common.text import displayable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.planner.physical import PhysicalPlan
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.recorder import OperatorRecord


class PlanMetrics:
    """Any thread may run an operator's next step, and says so with `resume`."""

    def __init__(self, plan: PhysicalPlan, context: ExecutionContext) -> None:
        self._context = context
        self._recorder = context.recorder
        self._results = set(plan.logical.results)
        fragments, labels = plan.fragments(), Labels(plan.operators)
        self._numbers = {operator: each.number for each in fragments for operator in each.operators}
        self._records: dict[Operator, OperatorRecord] = {}
        texts = ("; ".join(_described(o, labels) for o in each.operators) for each in fragments)
        self._recorder.describe_plan(
            dict(enumerate(map(displayable, texts))),
            {
                exchange.index: each.number
                for each in fragments
                for exchange in each.stage.exchanges
            },
            labels.show,
        )

    def begin(self, operator: Operator, sources: Sequence[int | None]) -> None:
        """`sources` has each input's `Partition.fragment`."""
        self._records[operator] = self._recorder.begin_operator(self._numbers[operator], sources)
        if operator.note:
            self._recorder.note(operator.note)

    def resume(self, operator: Operator) -> None:
        self._recorder.resume_operator(self._records[operator])

    def note(self, operator: Operator, strategy: str) -> None:
        """For an operator that has run."""
        self._recorder.note(strategy, self._numbers[operator])

    def end(self, operator: Operator, output: Partition) -> Partition:
        """The operator's output, marked if Polars has yet to compute it."""
        if self._context.size > 1 and operator not in self._results:
            if output.on_root or output.is_replicated:
                self._recorder.note("on rank 0" if output.on_root else "replicated")
            elif output.partitioning.keys and not (operator.inputs or operator.places_rows):
                self._recorder.note("read by ranges of a key")
        is_lazy = not output.table and (self._context.is_root or not output.on_root)
        self._recorder.end_operator(is_lazy=is_lazy)
        return output.replace(fragment=self._numbers[operator] if is_lazy else None)


def _described(operator: Operator, labels: Labels) -> str:
    try:
        return labels.describe(operator)
    except (Exception, pl.exceptions.PanicException):  # Polars can run what it cannot print.
        return type(operator).__name__
