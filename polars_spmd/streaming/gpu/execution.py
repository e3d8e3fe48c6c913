"""Runs each operator on the side where it is placed, and keeps fragments within the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import polars as pl

from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.gpu import recipes
from polars_spmd.streaming.gpu.context import GpuContext
from polars_spmd.streaming.gpu.inspection import hidden_from_cudf
from polars_spmd.streaming.gpu.placement import CpuOperators
from polars_spmd.streaming.gpu.recipes import Recipe
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Union
from polars_spmd.streaming.operators.distinct import Distinct
from polars_spmd.streaming.operators.join.operator import Join
from polars_spmd.streaming.operators.positional import RowIndex, Slice
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.scalars import WithScalars
from polars_spmd.streaming.operators.sort import TopK
from polars_spmd.streaming.operators.sources import Partitioned
from polars_spmd.streaming.out_of_core.state import is_held, size_here
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.operator import FileScan, scans_behind

RunOperator = Callable[[Operator, Sequence[Partition]], Partition]

# They can take a lazy input that the device has no room for. Any other gets it held.
_WORK_IN_PARTS = (Aggregate, Distinct, Join, TopK, WithScalars)
# They compute nothing, so rows that the device has no room for need not go there.
_MOVE_ROWS = (RowIndex, Slice, Union)


class GpuExecution:
    """A lazy frame only ever has operators of one side: a table is held where it crosses."""

    def __init__(self, context: GpuContext, placement: CpuOperators) -> None:
        self._context = context
        self._on_cpu = placement

    def handed_over(self, partition: Partition, source: Operator, reader: Operator) -> Partition:
        from_gpu, to_gpu = source not in self._on_cpu, reader not in self._on_cpu
        if from_gpu != to_gpu:
            return self._context.handed_over(partition, from_gpu=from_gpu, to_gpu=to_gpu)
        self._context.switch(to_gpu=to_gpu)
        return partition

    def run(self, operator: Operator, inputs: Sequence[Partition], run: RunOperator) -> Partition:
        context = self._context
        context.switch(to_gpu=operator not in self._on_cpu)
        if not context.on_gpu:
            return run(operator, inputs)
        context.recorder.note("on the GPU")
        if isinstance(operator, RowWise):
            recipe = context.recipe_of(inputs[0]).then(operator.apply)
            return _with_recipe(run(operator, inputs), recipe)
        if not context.has_room(*inputs):
            if isinstance(operator, _MOVE_ROWS):
                inputs = [context.handed_over(s, from_gpu=True, to_gpu=False) for s in inputs]
                return context.handed_over(run(operator, inputs), from_gpu=False, to_gpu=True)
            inputs = [self._fitted(operator, partition) for partition in inputs]
        partition = run(operator, inputs)
        if isinstance(operator, Partitioned) and (reason := _reason_of_lazy_part(operator)):
            context.report(reason)
            return context.handed_over(partition, from_gpu=False, to_gpu=True)
        if is_held(partition) or recipes.recipe_on(partition.frame):
            return partition
        return _with_recipe(partition, self._recipe(operator, inputs, partition))

    def _fitted(self, operator: Operator, partition: Partition) -> Partition:
        can_be_cut = self._context.recipe_of(partition).stretches is not None
        stays_lazy = can_be_cut and isinstance(operator, _WORK_IN_PARTS)
        return partition if stays_lazy else self._context.hold(partition)

    def _recipe(
        self, operator: Operator, inputs: Sequence[Partition], partition: Partition
    ) -> Recipe:
        if isinstance(operator, Partitioned):
            if not isinstance(rows := operator.table.rows, pl.DataFrame):
                return Recipe()
            return recipes.of_table(MemoryTable(rows).select([*operator.schema]))
        _, own_bytes = size_here(self._context, partition, row_bytes(operator.schema))
        if isinstance(operator, FileScan):
            limit = operator.row_limit
            scans = scans_behind(partition.frame)
            return recipes.of_scans(
                scans if limit is None else [each.head(limit) for each in scans], own_bytes
            )
        return Recipe(own_bytes + sum(self._context.recipe_of(s).total_bytes for s in inputs))


def _reason_of_lazy_part(operator: Partitioned) -> str | None:
    rows = operator.table.rows
    return hidden_from_cudf(rows) if isinstance(rows, pl.LazyFrame) else None


def _with_recipe(partition: Partition, recipe: Recipe) -> Partition:
    # Without `unread` no rank steals work: its portions are not cut to the device's size.
    return replace(partition, frame=recipes.with_recipe(partition.frame, recipe), unread=None)
