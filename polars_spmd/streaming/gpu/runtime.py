"""The runtime of a rank that has a GPU: it computes each fragment there, piece by piece."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.sizes import show_size
from polars_spmd.streaming.gpu import recipes
from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.device import DeviceFull
from polars_spmd.streaming.gpu.inspection import only_moves_rows, optimized
from polars_spmd.streaming.gpu.recipes import Recipe, Stretch
from polars_spmd.streaming.memory.batch_store import Store
from polars_spmd.streaming.memory.tables import MemoryTable, Table
from polars_spmd.streaming.out_of_core.state import is_held
from polars_spmd.streaming.runtime.context import Runtime, Step, stored
from polars_spmd.streaming.runtime.partition import Share

# cuDF holds a step's input, its output, and working copies and hash tables between them.
COPIES = 4


class GpuRuntime(Runtime):
    """While it is switched to the CPU, it is a plain `Runtime`."""

    def __init__(self, *arguments: Any, report_refusal: Callable[[str], None]) -> None:
        """`report_refusal` hears, once each, of the refusals that planning could not foresee."""
        super().__init__(*arguments)
        assert self.settings.device is not None
        self._device = self.settings.device
        self._report_refusal = report_refusal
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

    def handed_over(self, share: Share, *, from_gpu: bool, to_gpu: bool) -> Share:
        """The share computed on one side, as input for the other, to which this switches."""
        self.switch(to_gpu=from_gpu)
        table = self.table(share)
        self.switch(to_gpu=to_gpu)
        return stored(share, table)

    def recipe_of(self, share: Share) -> Recipe:
        if is_held(share):
            return recipes.of_table(self.table(share))
        return recipes.recipe_on(share.frame) or Recipe()

    def has_room(self, *shares: Share) -> bool:
        return not self.on_gpu or self._fits(sum(self.recipe_of(s).total_bytes for s in shares))

    def _fits(self, size: float) -> bool:
        return size * COPIES <= self._room

    def in_parts(self, share: Share, step: Step, beside: Share | None = None) -> Share:
        if not self.on_gpu:
            return super().in_parts(share, step)
        recipe, more = self.recipe_of(share), 0.0
        if beside is not None:
            more = self.recipe_of(beside).total_bytes
            leaves_half = self._fits(2 * (recipe.bytes_beside + more))
            if not (self.has_room(share, beside) or (recipe.stretches and leaves_half)):
                share = self.hold(share)
                recipe = self.recipe_of(share)
        return share.then(recipes.with_recipe(step(share.frame), recipe.then(step, more)))

    def labelled(self, share: Share, step: Step) -> Share:
        if not self.on_gpu:
            return super().labelled(share, step)
        if self.has_room(share):
            whole = Recipe(self.recipe_of(share).total_bytes)
            return share.then(recipes.with_recipe(step(share.frame), whole))
        share = self.handed_over(share, from_gpu=True, to_gpu=False)
        return self.handed_over(share.then(step(share.frame)), from_gpu=False, to_gpu=True)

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

    def materialize(self, share: Share, *what_and_remedy: str) -> pl.DataFrame:
        if not self.on_gpu:
            return super().materialize(share, *what_and_remedy)
        return self.load(self.table(share), *what_and_remedy)

    def table(self, share: Share) -> Table:
        if not self._is_for_device(share):
            with self.on_cpu():
                return super().table(share)
        store = Store(self.workspace)
        self._compute(share, lambda rows: store.add(0, rows))
        return store.take(like=share.frame)

    def stream(
        self, share: Share, consume: Callable[[pl.DataFrame], None], *, in_order: bool = True
    ) -> None:
        if not self._is_for_device(share):
            with self.on_cpu():
                return super().stream(share, consume, in_order=in_order)

        def in_batches(rows: pl.DataFrame) -> None:
            for batch in self.batches(MemoryTable(rows)):
                consume(batch)

        return self._compute(share, in_batches)

    def _compute(self, share: Share, consume: Callable[[pl.DataFrame], None]) -> None:
        with self.recorder.computing(share.fragment):
            for rows in self._pieces(share):
                self.recorder.count_output(rows)
                consume(rows)

    def _is_for_device(self, share: Share) -> bool:
        return self.on_gpu and not is_held(share) and self._goes_to_device(share.frame)

    def _goes_to_device(self, frame: pl.LazyFrame) -> bool:
        plan = optimized(frame, self._optimizations)
        if only_moves_rows(plan):
            return False
        refusal = self._device.refusal(plan)
        if refusal is not None:
            self.report(refusal)
        return refusal is None

    def report(self, refusal: str) -> None:
        if refusal not in self._reported:
            self._report_refusal(refusal)
            self._reported.add(refusal)

    def _pieces(self, share: Share) -> Iterator[pl.DataFrame]:
        """The share's rows in order. The device is free while the caller has a piece."""
        recipe = self.recipe_of(share)
        stretches = None
        if recipe.stretches is not None and not self._fits(recipe.total_bytes):
            stretches = [each for each in recipe.stretches() if each.height]
        budget = max(self._room / COPIES - recipe.bytes_beside, self._room / COPIES / 2)
        if not stretches:
            try:
                yield self._launch(share.frame)
                return
            except DeviceFull as error:
                stretches = [each for each in (recipe.stretches or list)() if each.height]
                if not stretches:
                    raise self._too_large(error) from None
                budget = sum(each.bytes for each in stretches) / 2
        for stretch in stretches:
            height = stretch.height * budget / max(stretch.bytes, 1)
            yield from self._cut(recipe, stretch, max(1, int(height)))

    def _cut(self, recipe: Recipe, stretch: Stretch, height: int) -> Iterator[pl.DataFrame]:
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
