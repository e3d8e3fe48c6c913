"""Tells a recorder what each operator that runs belongs to."""

from collections.abc import Collection, Sequence

import polars as pl

from polars_spmd.streaming.memory.tables import table_behind
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.planner.fragments import Fragment
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.text import displayable


class Outline:
    def __init__(
        self,
        context: ExecutionContext,
        planned: Sequence[Fragment],
        operators: Collection[Operator],
    ) -> None:
        """`operators` come inputs first. Joins that the survey reordered were not `planned`."""
        self._context = context
        self._recorder = context.recorder
        kept = (each for each in planned if each.operators[0] in operators)
        self._numbers = {operator: each.number for each in kept for operator in each.operators}
        self._reordered: list[Operator] = []
        labels = Labels(operators)
        texts: dict[int, list[str]] = {}
        for operator in operators:
            if operator not in self._numbers and len(operator.inputs) == 1:
                self._numbers[operator] = self._numbers[operator.inputs[0]]
            elif operator not in self._numbers:
                self._numbers[operator] = len(planned) + len(self._reordered)
                self._reordered.append(operator)
            texts.setdefault(self._numbers[operator], []).append(_described(operator, labels))
        self._recorder.outline(
            {number: displayable("; ".join(each)) for number, each in texts.items()},
            {exchange.index: each.number for each in planned for exchange in each.exchanges},
            labels.show,
        )

    def begin(self, operator: Operator, inputs: Sequence[Partition]) -> None:
        self._recorder.begin_operator(self._numbers[operator], [each.fragment for each in inputs])
        if isinstance(operator, Fallback):
            self._recorder.note("fallback")
        elif operator in self._reordered:
            self._recorder.note("reordered")

    def note(self, operator: Operator, strategy: str) -> None:
        """For an operator that has run."""
        self._recorder.note(strategy, self._numbers[operator])

    def end(self, operator: Operator, partition: Partition) -> Partition:
        """The operator's output, marked if Polars has yet to compute it."""
        if partition.on_root and self._context.size > 1 and not isinstance(operator, Result):
            self._recorder.note("on rank 0")
        elif partition.placed_by and not operator.inputs:
            self._recorder.note("read by ranges of a key")
        is_elsewhere = partition.on_root and not self._context.is_root
        is_lazy = (
            partition.rows is None and table_behind(partition.frame) is None and not is_elsewhere
        )
        self._recorder.end_operator(is_lazy=is_lazy)
        fragment = self._numbers[operator] if is_lazy else None
        return partition if partition.fragment == fragment else partition.of_fragment(fragment)


def _described(operator: Operator, labels: Labels) -> str:
    try:
        return displayable(labels.describe(operator))
    except (Exception, pl.exceptions.PanicException):  # Polars can run what it cannot print.
        return type(operator).__name__
