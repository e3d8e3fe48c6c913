"""Runs each operator on the CPU or the GPU, as placed, and keeps fragments within the device."""

from collections.abc import Sequence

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
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.positional import RowIndex, Slice
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.scalars import WithScalars
from polars_spmd.streaming.operators.sort import TopK
from polars_spmd.streaming.operators.sources import Partitioned
from polars_spmd.streaming.out_of_core.state import size_here
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.operator import FileScan

# They can take a lazy input that the device has no room for. Any other gets it held.
_WORK_IN_PARTS = (Aggregate, Distinct, Join, TopK, WithScalars)
# They compute nothing, so rows that the device has no room for need not go there.
_MOVE_ROWS = (RowIndex, Slice, Union)


class GpuExecution:
    """Switches between CPU and GPU around each operator, and materialises rows that cross over."""

    def __init__(self, context: GpuContext, placement: CpuOperators) -> None:
        self._context = context
        self._on_cpu = placement
        self._input_recipes: list[Recipe] = []

    def handed_over(self, partition: Partition, source: Operator, consumer: Operator) -> Partition:
        from_gpu, to_gpu = source not in self._on_cpu, consumer not in self._on_cpu
        if from_gpu != to_gpu:
            return self._context.handed_over(partition, from_gpu=from_gpu, to_gpu=to_gpu)
        self._context.switch(to_gpu=to_gpu)
        return partition

    def before(self, operator: Operator, inputs: list[Partition]) -> list[Partition]:
        """Switch to the operator's side. Returns its inputs in a form that the device can take."""
        context = self._context
        context.switch(to_gpu=operator not in self._on_cpu)
        if context.on_gpu:
            context.recorder.note("on the GPU")
        if not isinstance(operator, RowWise) and not context.has_room(*inputs):
            if isinstance(operator, _MOVE_ROWS):
                return [context.handed_over(each, from_gpu=True, to_gpu=False) for each in inputs]
            inputs = [self._fitted(operator, each) for each in inputs]
        # Stages run one at a time on a GPU, so this is for the next call of `after`.
        self._input_recipes = [context.recipe_of(each) for each in inputs if context.on_gpu]
        return inputs

    def after(self, operator: Operator, output: Partition) -> Partition:
        """The operator's output, with the recipe by which the device will compute it."""
        context = self._context
        inputs, self._input_recipes = self._input_recipes, []
        if operator in self._on_cpu:
            return output
        rows = operator.table.rows if isinstance(operator, Partitioned) else None
        if isinstance(rows, pl.LazyFrame) and (reason := hidden_from_cudf(rows)):
            context.report(reason)
            context.switch(to_gpu=False)
        if not context.on_gpu:
            return context.handed_over(output, from_gpu=False, to_gpu=True)
        if output.table or output.recipe:
            return output
        # Without `unread` no rank steals work: its portions are not cut to the device's size.
        return output.replace(recipe=self._recipe(operator, inputs, output), unread=None)

    def _fitted(self, operator: Operator, partition: Partition) -> Partition:
        can_be_cut = self._context.recipe_of(partition).stretches is not None
        stays_lazy = can_be_cut and isinstance(operator, _WORK_IN_PARTS)
        return partition if stays_lazy else self._context.hold(partition)

    def _recipe(self, operator: Operator, inputs: Sequence[Recipe], partition: Partition) -> Recipe:
        if isinstance(operator, RowWise):
            return inputs[0].then(operator.apply)
        if isinstance(operator, Partitioned):
            if not isinstance(rows := operator.table.rows, pl.DataFrame):
                return Recipe()
            return recipes.of_table(MemoryTable(rows).select([*operator.schema]))
        _, own_bytes = size_here(self._context, partition, row_bytes(operator.schema))
        if isinstance(operator, FileScan):
            limit = operator.row_limit
            scans = partition.scans or [partition.frame]
            return recipes.of_scans(
                scans if limit is None else [each.head(limit) for each in scans], own_bytes
            )
        return Recipe(own_bytes + sum(each.total_bytes for each in inputs))
