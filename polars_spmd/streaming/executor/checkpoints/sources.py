"""Saves what a source gives, for ranges of its items or files."""

import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import polars as pl

from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.exchange.runs import GROWTH
from polars_spmd.streaming.executor.checkpoints.pieces import piece_bytes
from polars_spmd.streaming.executor.checkpoints.ranges import SavedRanges
from polars_spmd.streaming.executor.checkpoints.saved_runs import StepCheckpoints
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import joined, with_only
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.items import ItemScan
from polars_spmd.streaming.scans.operator import FileScan

# The rows of an item, or of a run of files, are one piece. Beyond this many pieces' bytes they are
# not saved.
_LARGEST_PART = 4
_SECONDS_PER_RUN = 2.0
# Reading a file's saved rows counts for this much of reading the file.
_WEIGHT_OF_SAVED = 0.05


def _sound_ranges(
    context: ExecutionContext, own: StepCheckpoints, total: int, unit: str
) -> SavedRanges:
    """Collective."""
    if not own.pieces:
        return SavedRanges(own.store)
    mine = [*enumerate(own.pieces)][context.rank :: context.size]
    found = own.gather([at for at, each in mine if not own.store.is_sound(context, each)])
    if damaged := set().union(*found):
        own.store.report_damage(context)
    saved = SavedRanges(own.store, (e for at, e in enumerate(own.pieces) if at not in damaged))
    own.store.report_reuse(context, len(saved), total, unit)
    return saved


def resumable_items(context: ExecutionContext, scan: ItemScan, own: StepCheckpoints) -> None:
    """Collective: have `from_map` save its items' rows, and load only those that are not saved."""
    load, saved = scan.load, _sound_ranges(context, own, scan.count, "items")

    def loaded(position: int) -> Iterator[pl.DataFrame]:
        frames, size, seconds = list[pl.DataFrame](), 0, 0.0
        with closing(load(range(position, position + 1))) as batches:
            began = time.monotonic()
            for batch in batches:
                seconds += time.monotonic() - began
                frames.append(batch := with_only(batch, [*scan.schema]))
                if (size := size + bytes_of(batch)) > _LARGEST_PART * piece_bytes(context):
                    frames.clear()
                yield batch
                began = time.monotonic()
            seconds += time.monotonic() - began
        if (frames or not size) and own.unsaved.pays(seconds, size):
            rows = joined(frames) if frames else context.collect(scan.empty)
            own.unsaved.add(range(position, position + 1), 0, rows, seconds)

    def load_or_read(positions: range) -> Generator[pl.DataFrame]:
        for position in positions:
            if (piece := saved.at(position)) is None:
                yield from loaded(position)
            elif position == piece.start:
                context.recorder.reused_rows += (rows := saved.read(piece)).height
                yield rows
        own.unsaved.flush()

    scan.load = load_or_read


class ResumableScan:
    """For a large scan of many files, and the row-wise `steps` on it, from the lowest up.

    A rank reads a few files at a time while saving their rows pays, and leaves the rest to Polars.
    """

    def __init__(self, scan: FileScan, steps: Sequence[Operator], own: StepCheckpoints) -> None:
        self._scan, self._steps, self._own = scan, steps, own

    def _frame(self, files: range) -> pl.LazyFrame:
        frame = self._scan.of_files(files)
        for step in self._steps:
            frame = step.apply(frame)
        return frame

    def __call__(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        # This compares the ranks' files and makes the estimates, but reads no row.
        usual = [self._scan, *self._steps][-1].execute(context, *inputs)
        if usual.is_replicated or (usual.on_root and context.size > 1):
            return usual
        weights = np.array(self._scan.file_weights, float) + 1
        saved = _sound_ranges(context, self._own, len(weights), "files")
        weights[[saved.at(at) is not None for at in range(len(weights))]] *= _WEIGHT_OF_SAVED
        middles = np.cumsum(weights) - weights / 2
        bounds = middles.searchsorted(np.linspace(0, weights.sum(), context.size + 1))
        parts = self._parts(context, usual, saved, range(*bounds[context.rank : context.rank + 2]))
        frames = []
        for is_held, group in itertools.groupby(parts, lambda each: isinstance(each, pl.DataFrame)):
            store = BatchStore(context.workspace)
            for part in group:
                if isinstance(part, pl.DataFrame):
                    store.add(0, part)
                else:
                    frames.append(context.stoppable(usual.then(part)))
            frames += [store.take(like=usual.frame).lazy()] if is_held else []
        self._own.unsaved.flush()
        return usual.then(pl.concat(frames) if frames else self._frame(range(0)))

    def _parts(
        self, context: ExecutionContext, usual: Partition, saved: SavedRanges, files: range
    ) -> Iterator[pl.DataFrame | pl.LazyFrame]:
        start, count, unsaved = files.start, 1, self._own.unsaved
        while start < files.stop:
            if piece := saved.at(start):
                if start == piece.start:
                    context.recorder.reused_rows += (rows := saved.read(piece)).height
                    yield rows
                start = piece.stop
                continue
            stop = min(files.stop, saved.next_start(start, files.stop))
            run = range(start, start := min(stop, start + count) if count else stop)
            if not count:
                yield self._frame(run)
                continue
            began, table = time.monotonic(), context.table(usual.then(self._frame(run)))
            seconds, most = time.monotonic() - began, _LARGEST_PART * piece_bytes(context)
            if table.bytes <= most and unsaved.pays(seconds, table.bytes):
                unsaved.add(run, 0, table.read(), seconds)
            yield from context.batches(table) if table.height else ()
            growth = min(GROWTH, _SECONDS_PER_RUN / seconds, most / 2 / max(table.bytes, 1))
            may_pay = table.bytes <= most and unsaved.may_pay(seconds, table.bytes)
            count = max(1, int(len(run) * growth)) if may_pay else 0
