"""The execution context of a rank that has a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.sizes import show_size
from polars_spmd.streaming.gpu import recipes
from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.device import DeviceFull
from polars_spmd.streaming.gpu.inspection import only_moves_rows
from polars_spmd.streaming.gpu.recipes import Recipe, SliceableInput
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition, Transform

# cuDF holds a step's input, its output, and working copies and hash tables between them.
COPIES = 4


class GpuContext(ExecutionContext):
    """Computes each fragment on the GPU, in pieces that fit, unless it is switched to the CPU."""

    def __init__(self, *arguments: Any, report_cpu_run: Callable[[str, str], None]) -> None:
        """`report_cpu_run` is told what cannot run on the GPU, and why. It may raise."""
        super().__init__(*arguments)
        assert self.settings.device is not None
        self._device = self.settings.device
        self.report_cpu_run = report_cpu_run
        self._reported: set[str] = set()
        # The host's memory has to take a piece's result.
        self._room = min(self._device.room, self.workspace.limit)

    def switch(self, *, to_gpu: bool) -> None:
        self.on_gpu = to_gpu
        self.workspace.device_room = self._room if to_gpu else None

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        was_on_gpu = self.on_gpu
        self.switch(to_gpu=False)
        try:
            yield
        finally:
            self.switch(to_gpu=was_on_gpu)

    def handed_over(self, partition: Partition, *, from_gpu: bool, to_gpu: bool) -> Partition:
        """The partition computed on one side, as input for the other, to which this switches."""
        self.switch(to_gpu=from_gpu)
        table = self.table(partition)
        self.switch(to_gpu=to_gpu)
        return partition.then(table)

    def recipe_of(self, partition: Partition) -> Recipe:
        if partition.table:
            return recipes.of_table(partition.table)
        return partition.recipe or Recipe()

    def has_room(self, *partitions: Partition) -> bool:
        return not self.on_gpu or self._fits(sum(self.recipe_of(s).total_bytes for s in partitions))

    def _fits(self, size: float) -> bool:
        return size * COPIES <= self._room

    def in_parts(
        self, partition: Partition, step: Transform, beside: Partition | None = None
    ) -> Partition:
        if not self.on_gpu:
            return super().in_parts(partition, step)
        recipe, more = self.recipe_of(partition), 0.0
        if beside is not None:
            more = self.recipe_of(beside).total_bytes
            leaves_half = self._fits(2 * (recipe.bytes_beside + more))
            if not (self.has_room(partition, beside) or (recipe.stretches and leaves_half)):
                partition = self.hold(partition)
                recipe = self.recipe_of(partition)
        return partition.then(step(partition.frame)).replace(recipe=recipe.then(step, more))

    def labelled(self, partition: Partition, step: Transform) -> Partition:
        if not self.on_gpu:
            return super().labelled(partition, step)
        if self.has_room(partition):
            whole = Recipe(self.recipe_of(partition).total_bytes)
            return partition.then(step(partition.frame)).replace(recipe=whole)
        partition = self.handed_over(partition, from_gpu=True, to_gpu=False)
        return self.handed_over(partition.then(step(partition.frame)), from_gpu=False, to_gpu=True)

    def checked(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        # cuDF cannot translate the check. A query stops between two pieces instead.
        return frame if self.on_gpu else super().checked(frame)

    def collect(self, frame: pl.LazyFrame) -> pl.DataFrame:
        if not self.on_gpu or not self._goes_to_device(frame):
            return super().collect(frame)
        try:
            return self._launch(frame)
        except DeviceFull as error:
            raise self._too_large(error) from None

    def materialize(self, partition: Partition, *what_and_remedy: str) -> MemoryTable:
        if not self.on_gpu:
            return super().materialize(partition, *what_and_remedy)
        return self.load(self.table(partition), *what_and_remedy)

    def table(self, partition: Partition) -> MaterializedTable:
        if not self._is_for_device(partition):
            with self.on_cpu():
                return super().table(partition)
        store = BatchStore(self.workspace)
        self._compute(partition, lambda rows: store.add(0, rows))
        return store.take(like=partition.frame)

    def stream(
        self,
        partition: Partition,
        consume: Callable[[pl.DataFrame], None],
        *,
        in_order: bool = True,
        scale: int = 1,
    ) -> None:
        if not self._is_for_device(partition):
            with self.on_cpu():
                return super().stream(partition, consume, in_order=in_order, scale=scale)

        def in_batches(rows: pl.DataFrame) -> None:
            for batch in self.batches(MemoryTable(rows)):
                consume(batch)

        return self._compute(partition, in_batches)

    def _compute(self, partition: Partition, consume: Callable[[pl.DataFrame], None]) -> None:
        with self.recorder.computing(partition.fragment):
            for rows in self._pieces(partition):
                self.recorder.output_counter()(rows)
                consume(rows)

    def _is_for_device(self, partition: Partition) -> bool:
        return self.on_gpu and not partition.table and self._goes_to_device(partition.frame)

    def _goes_to_device(self, frame: pl.LazyFrame) -> bool:
        plan = polars_compat.visit(frame, self._optimizations)
        if only_moves_rows(plan):
            return False
        refusal = self._device.refusal(plan)
        if refusal is not None:
            self.report(refusal)
        return refusal is None

    def report(self, refusal: str) -> None:
        """Report, once, a refusal that planning could not foresee."""
        if refusal not in self._reported:
            self.report_cpu_run("a step of the query", refusal)
            self._reported.add(refusal)

    def _pieces(self, partition: Partition) -> Iterator[pl.DataFrame]:
        """The partition's rows in order. The device is free while the caller has a piece."""
        recipe = self.recipe_of(partition)
        stretches = None
        if recipe.stretches is not None and not self._fits(recipe.total_bytes):
            stretches = [each for each in recipe.stretches() if each.height]
        piece_bytes = max(self._room / COPIES - recipe.bytes_beside, self._room / COPIES / 2)
        if not stretches:
            try:
                yield self._launch(partition.frame)
                return
            except DeviceFull as error:
                stretches = [each for each in (recipe.stretches or list)() if each.height]
                if not stretches:
                    raise self._too_large(error) from None
                piece_bytes = sum(each.bytes for each in stretches) / 2
        for stretch in stretches:
            height = stretch.height * piece_bytes / max(stretch.bytes, 1)
            yield from self._cut(recipe, stretch, max(1, int(height)))

    def _cut(self, recipe: Recipe, stretch: SliceableInput, height: int) -> Iterator[pl.DataFrame]:
        left = range(stretch.height)
        while span := left[:height]:
            try:
                rows = self._launch(recipe.piece(stretch, span))
            except DeviceFull as error:
                if len(span) == 1:
                    raise self._too_large(error) from None
                height = len(span) // 2
                continue
            left = left[len(span) :]
            yield rows

    def _launch(self, frame: pl.LazyFrame) -> pl.DataFrame:
        try:
            with self.recorder.computing(None), self.workspace.unwrapping_errors():
                return self._device.collect(frame, self._optimizations, self.check)
        except Differs as error:
            refusal = str(error)
        # Before the report, which may raise: where Polars has an error, the user gets that one.
        rows = super().collect(frame)
        self.report(refusal)
        return rows

    def _too_large(self, error: DeviceFull) -> SPMDError:
        return SPMDError(
            f"a step of the query does not fit on rank {self.rank}'s GPU and cannot be cut into "
            f"smaller pieces ({error}). Pieces are planned for {show_size(self._room)}: lower "
            "memory_limit to make them smaller, use more ranks, or run it on the CPU"
        )
