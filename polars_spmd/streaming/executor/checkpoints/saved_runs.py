"""Runs of a UDF that are saved as they end, or read back if their input rows are the same."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_spmd.common.schemas import frame_of
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.value_hash import checksum
from polars_spmd.streaming.exchange.runs import GROWTH, Runs
from polars_spmd.streaming.executor.checkpoints.inputs import GatherValues
from polars_spmd.streaming.executor.checkpoints.pieces import PAYOFF, PieceStore, SavedPiece
from polars_spmd.streaming.executor.checkpoints.ranges import SavedRanges, UnsavedWork
from polars_spmd.streaming.executor.checkpoints.tables import write_table
from polars_spmd.streaming.memory.tables import (
    MaterializedTable,
    RowBatches,
    RowPositions,
    with_only,
)
from polars_spmd.streaming.operators.base import Operator, columns_of
from polars_spmd.streaming.operators.rowwise import Filter, Project
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Transform

_INDEX = helper_name("row of a run")
# A function of batches starts with so few rows, and gets more while a call takes less than this.
_FIRST_BATCH, _LONGEST_BATCH = 64, 10.0
# Hashing a byte takes about this fraction of the time to write one.
_HASHING = 1 / 4


@dataclass
class StepCheckpoints:
    """What one slow step saves its work with."""

    store: PieceStore
    unsaved: UnsavedWork
    # Of earlier runs, and not yet verified.
    pieces: Sequence[SavedPiece]
    # Good for one call.
    gather: GatherValues
    # The key and attempt for its input, if another run may not get those rows in the same order.
    input_key: tuple[str, str] | None


class InputSaver:
    """Saves this rank's part of a step's input, once the step has proved slow enough."""

    def __init__(
        self,
        context: ExecutionContext,
        own: StepCheckpoints,
        rows: RowBatches,
        spans: Sequence[range],
    ) -> None:
        self._context, self._own, self._spans = context, own, spans
        self._rows: RowBatches | None = rows if own.input_key else None
        self._done, self._seconds = 0, 0.0

    def count(self, rows: int, seconds: float) -> None:
        self._done, self._seconds = self._done + rows, self._seconds + seconds
        if self._rows is None or self._own.input_key is None:
            return
        speed, share = self._own.store.speed, self._spans[-1].stop / len(self._spans)
        cost = self._own.store.seconds_for(self._rows.bytes)
        # The first few runs are mostly the start of Polars.
        is_known = self._seconds >= PAYOFF * speed.latency
        if is_known and self._seconds * share / self._done >= PAYOFF / 2 * cost:
            table, self._rows = self._rows, None
            write_table(self._context, self._own.store, *self._own.input_key, table, self._spans)


class SavedRuns(Runs):
    """For a step that may make any number of rows of one. A piece holds all its output."""

    # The columns that the step's work depends on; `None` for all.
    _read: Sequence[str] | None = None

    def __init__(
        self, context: ExecutionContext, step: Transform, own: StepCheckpoints, *, by_row: bool
    ) -> None:
        super().__init__(context, step, by_row=by_row)
        self._own, self._saved = own, SavedRanges(own.store)
        self.input_saver: InputSaver | None = None
        self._last_run = 0, math.inf

    def begin(self, table: RowBatches, spans: Sequence[range]) -> None:
        super().begin(table, spans)
        if not self.by_row:
            self.most_rows = max(1, self.most_rows // 2)
            self.next_rows = min(self.most_rows, _FIRST_BATCH)
        self.input_saver = self.input_saver or InputSaver(self.context, self._own, table, spans)
        if self._own.pieces:
            self._saved = SavedRanges(self._own.store, self._verified(table, spans))
            self._own.store.report_reuse(self.context, len(self._saved), spans[-1].stop, "rows")

    def _verified(self, table: RowBatches, spans: Sequence[range]) -> list[SavedPiece]:
        """Collective: the pieces that are sound, and were computed from the rows now in place."""
        context, store, span = self.context, self._own.store, spans[self.context.rank]
        own = {at: each for at, each in enumerate(self._own.pieces) if each.overlap(span)}
        sums, start = Counter[int](), span.start
        for batch in context.batches(table) if own else ():
            here = range(start, start := start + batch.height)
            for at, piece in own.items():
                if rows := piece.overlap(here):
                    part = batch.slice(rows.start - here.start, len(rows))
                    sums[at] += self._checksum(part, rows.start)
        starting = ((at, each) for at, each in own.items() if each.start in span)
        damaged = [at for at, each in starting if not store.is_sound(context, each)]
        cut = [at for at, each in own.items() if not self._can_stand_alone(each)]
        found = self._own.gather((dict(sums), damaged, cut))
        totals, unfit = Counter[int](), set[int]()
        for theirs, *lists in found:
            totals.update(theirs)
            unfit.update(*lists)
        if any(each[1] for each in found):
            store.report_damage(context)
        return [
            each
            for at, each in enumerate(self._own.pieces)
            if at not in unfit and each.stop <= spans[-1].stop
            if each.tag == store.tag_of(totals[at])
        ]

    def _can_stand_alone(self, piece: SavedPiece) -> bool:
        return True

    def _checksum(self, rows: pl.DataFrame, start: int) -> int:
        return checksum(rows if self._read is None else with_only(rows, self._read), start)

    def length(self, start: int, left: int) -> int:
        """No run is partly saved."""
        if piece := self._saved.at(start):
            return min(piece.stop - start, left, max(self.most_rows, _FIRST_BATCH))
        return min(super().length(start, left), self._saved.next_start(start, start + left) - start)

    def compute(self, start: int, table: MaterializedTable) -> pl.DataFrame:
        if piece := self._saved.at(start):
            self.context.recorder.reused_rows += table.height
            return self._restored(table, self._saved.read(piece), start - piece.start)
        rows, began = table.read(), time.monotonic()
        result, kept = self._computed(rows)
        self.adapt(rows.height, seconds := time.monotonic() - began)
        hashed = rows if self._read is None else with_only(rows, self._read)
        if self._own.unsaved.pays(seconds, bytes_of(kept) + _HASHING * bytes_of(hashed)):
            assert self.input_saver is not None
            self.input_saver.count(rows.height, seconds)
            span = range(start, start + rows.height)
            self._own.unsaved.add(span, checksum(hashed, start), kept, seconds)
        return result

    def adapt(self, done: int, seconds: float) -> None:
        if self.by_row or done < self.next_rows:
            return super().adapt(done, seconds)
        (rows, before), self._last_run = self._last_run, (done, seconds)
        # A call whose time hardly grows with its rows has a cost of its own, to be spread thinly.
        least = 2 if done > rows and seconds < 1.5 * before else 1
        growth = max(least, min(GROWTH, _LONGEST_BATCH / max(seconds, 1e-6)))
        self.next_rows = min(int(done * growth), self.most_rows)
        return None

    def _computed(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The step's output, and what is to be saved of it."""
        result = self.context.collect(self.step(rows.lazy()))
        return result, result

    def _restored(self, table: MaterializedTable, saved: pl.DataFrame, offset: int) -> pl.DataFrame:
        """The output for rows that start at `offset` in a piece. Here its first run gets all."""
        return saved.clear() if offset else saved


class SavedProjection(SavedRuns):
    """Saves only the columns that call a UDF. The others are computed anew, and never copied."""

    def __init__(self, context: ExecutionContext, operator: Project, own: StepCheckpoints) -> None:
        super().__init__(context, operator.apply, own, by_row=operator.is_by_row)
        udfs, schema = operator.udf_columns, operator.schema
        self._read = sorted(columns_of(udfs.values()))
        self._helpers = {name: helper_name(f"saved {at}") for at, name in enumerate(udfs)}
        saved = {helper: schema[name] for name, helper in self._helpers.items()}
        source = Operator([], operator.inputs[0].schema | saved)
        others = {name: each for name, each in operator.computed.items() if name not in udfs}
        self._rest = Project(source, schema, others, operator.renamed | self._helpers)

    def _computed(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        result = self.context.collect(self.step(rows.lazy()))
        return result, with_only(result, [*self._helpers])

    def _restored(self, table: MaterializedTable, saved: pl.DataFrame, offset: int) -> pl.DataFrame:
        columns = saved.slice(offset, table.height).rename(self._helpers)
        return self.context.collect(self._rest.apply(frame_of([*table.read(), *columns]).lazy()))


class SavedFilter(SavedRuns):
    """Saves only whether each row is kept."""

    def __init__(self, context: ExecutionContext, operator: Filter, own: StepCheckpoints) -> None:
        super().__init__(context, operator.apply, own, by_row=operator.is_by_row)
        self._read = sorted(columns_of(operator.expressions))

    def _computed(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        result = self.context.collect(self.step(rows.with_row_index(_INDEX).lazy()))
        is_kept = np.zeros(rows.height, bool)
        is_kept[result.drop_in_place(_INDEX).to_numpy()] = True
        return result, pl.DataFrame({"is_kept": is_kept})

    def _restored(self, table: MaterializedTable, saved: pl.DataFrame, offset: int) -> pl.DataFrame:
        return table.read().filter(saved.to_series().slice(offset, table.height))


class SavedGroups(SavedRuns):
    """For rows in the order of their hash buckets. A run has whole buckets, and so whole groups."""

    def __init__(
        self, context: ExecutionContext, step: Transform, own: StepCheckpoints, ends: RowPositions
    ) -> None:
        """`ends` has the position at which this rank starts, and the end of each of its buckets."""
        super().__init__(context, step, own, by_row=True)
        self._ends = ends

    def _can_stand_alone(self, piece: SavedPiece) -> bool:
        ends = self._ends
        inside = (each for each in (piece.start, piece.stop) if ends[0] < each < ends[-1])
        return all(ends[ends.searchsorted(each)] == each for each in inside)

    def length(self, start: int, left: int) -> int:
        return int(self._ends[self._ends.searchsorted(start + super().length(start, left))]) - start
