"""Runs a step on each key's rows: on the rank that has them, and within the memory limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_spmd.streaming import movement
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.key_ranges import SortKey
from polars_spmd.streaming.memory import anchors, pieces
from polars_spmd.streaming.memory.tables import table_behind
from polars_spmd.streaming.movement import POSITION, sorted_by_position
from polars_spmd.streaming.operators.base import Operator, listed
from polars_spmd.streaming.range_shuffle import RangeShuffle
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.schemas import row_bytes, schema_of
from polars_spmd.streaming.share import Share

_ENTRY_BYTES = 48
# Up to this fraction of the limit, a step reserves for the worst case instead of finding out.
_RESERVED_UNSEEN = 1 / 3


@dataclass(frozen=True)
class KeyedStep:
    """A step in which rows with different keys have nothing to do together."""

    # With `True`, it gets a `POSITION` column and must return one.
    apply: Callable[[pl.LazyFrame, bool], pl.LazyFrame]
    # How many copies of its input Polars holds while it runs.
    copies: float = 3
    # It keeps one row for each key, so a key may have any number of rows.
    reduces: bool = False


def is_held(share: Share) -> bool:
    return share.rows is not None or table_behind(share.frame) is not None


def size_here(runtime: Runtime, share: Share, width: int) -> tuple[float, float]:
    """This rank's rows and their bytes: exact if the share is held, and else a guess."""
    if is_held(share):
        table = runtime.table(share)
        return table.height, table.bytes
    rows = share.estimated_rows * (runtime.is_root if share.on_root else 1 / runtime.size)
    return rows, rows * width


def state_bytes(runtime: Runtime, share: Share, width: int, copies: float) -> tuple[Share, float]:
    """The most that Polars will hold for a step. Where that is in doubt, it computes the share."""

    def needed(share: Share) -> float:
        rows, size = size_here(runtime, share, width)
        return copies * size + min(copies, 1) * _ENTRY_BYTES * rows

    guess, limit = needed(share), runtime.workspace.limit
    if is_held(share) or not copies:
        return share, guess
    most = math.inf if share.is_unbounded else guess / share.kept
    if guess > limit / 2 or most <= max(2 * guess, limit * _RESERVED_UNSEEN):
        return share, most
    share = runtime.hold(share)
    return share, needed(share)


def in_row_order(
    runtime: Runtime,
    step: Callable[..., pl.LazyFrame],
    shares: Sequence[Share],
    keys: Sequence[pieces.Keys],
    copies: float,
) -> pl.LazyFrame:
    """On held shares, a step by key that keeps the rows and columns of the first."""
    state = sum(state_bytes(runtime, share, 0, copies)[1] for share in shares)
    if lease := runtime.workspace.reserve(state):
        return anchors.anchored(step(*(share.frame for share in shares)), lease)
    numbered = [movement.with_positions(runtime, shares[0]), *shares[1:]]
    frame = pieces.by_key(runtime, step, numbered, keys, math.inf, streams_hot_keys=False)
    return sorted_by_position(runtime, shares[0].then(frame)).frame


class ByKey:
    """Brings each key's rows together, runs a step on them, and restores the order if asked."""

    def __init__(
        self,
        operator: Operator,
        keys: Sequence[str],
        exchanges: Exchanges,
        what: str = "rows",
        *,
        positions_repeat: bool = False,
        only_in_place: bool = False,
    ) -> None:
        """With `positions_repeat`, many rows may get positions that all belong to one rank."""
        self._operator = operator
        self._keys = [(name, operator.inputs[0].schema[name]) for name in keys]
        self._in_order = operator.observes_order()[0]
        if only_in_place:
            return
        self._shuffle = exchanges.add(Kind.SHUFFLE, f"{what} by {listed(keys)}, unless in place")
        self._ranges = None
        if operator.ordered and positions_repeat:
            self._ranges = RangeShuffle([SortKey(POSITION)], {POSITION: pl.UInt64()}, exchanges)
        elif operator.ordered:
            self._restore = exchanges.add(Kind.SEND, "rows back into their order")

    def here(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        """The step on this rank's rows alone."""
        if share.on_root and not runtime.is_root:
            return share.then(self._operator.empty)
        width = row_bytes(self._operator.inputs[0].schema)
        share, state = state_bytes(runtime, share, width, step.copies)
        if lease := runtime.workspace.reserve(state):
            rows = share.frame if share.rows is not None else runtime.stoppable(share)
            return share.then(anchors.anchored(step.apply(rows, False), lease))
        if not self._operator.ordered:
            return share.then(self._in_pieces(runtime, share, step, math.inf))
        numbered = movement.with_positions(runtime, share)
        result = share.then(self._in_pieces(runtime, numbered, step, math.inf))
        return sorted_by_position(runtime, result)

    def shuffled(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        ordered = self._operator.ordered
        if ordered:
            share = movement.with_positions(runtime, share)
        share = movement.shuffle(runtime, self._shuffle, share, self._keys, in_order=self._in_order)
        if runtime.table(share).height:
            _, state = state_bytes(runtime, share, row_bytes(schema_of(share.frame)), step.copies)
            result = self._in_pieces(runtime, share, step, state)
        else:
            # Some steps, such as `map_groups`, refuse an empty table that the user never had.
            result = self._operator.empty
            result = (
                result.with_columns(pl.lit(0, pl.UInt64).alias(POSITION)) if ordered else result
            )
        rows = self._operator.estimate_rows(share.estimated_rows)
        share = replace(share.then(result), estimated_rows=rows)
        if self._ranges is not None:
            return sorted_by_position(runtime, self._ranges.run(runtime, share))
        return movement.restore_order(runtime, self._restore, share) if ordered else share

    def run(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        if not share.keeps_together([name for name, _ in self._keys]):
            return self.shuffled(runtime, share, step)
        rows = self._operator.estimate_rows(share.estimated_rows)
        return replace(self.here(runtime, share, step), estimated_rows=rows)

    def _in_pieces(
        self, runtime: Runtime, share: Share, step: KeyedStep, state: float
    ) -> pl.LazyFrame:
        return pieces.by_key(
            runtime,
            lambda rows: step.apply(rows, self._operator.ordered),
            [share],
            [self._keys],
            state,
            streams_hot_keys=step.reduces,
        )
