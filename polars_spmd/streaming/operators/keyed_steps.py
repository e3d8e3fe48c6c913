"""Runs a step on each key's rows: on the rank that has them, and within the memory limit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.common.text import listed
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.movement import POSITION, sorted_by_position
from polars_spmd.streaming.exchange.range_shuffle import RangeShuffle
from polars_spmd.streaming.memory import anchors
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core import pieces
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.state import state_bytes
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Share


@dataclass(frozen=True)
class KeyedStep:
    """A step in which rows with different keys have nothing to do together."""

    # With `True`, it gets a `POSITION` column and must return one.
    apply: Callable[[pl.LazyFrame, bool], pl.LazyFrame]
    # How many copies of its input Polars holds while it runs.
    copies: float = 3
    # It keeps one row for each key, so a key may have any number of rows.
    reduces: bool = False


def in_pieces(
    runtime: Runtime,
    step: Callable[..., pl.LazyFrame],
    shares: Sequence[Share],
    keys: Sequence[pieces.Keys],
    positions: Mapping[int, str],
    *,
    streams_hot_keys: bool,
) -> pl.LazyFrame:
    """A step by key for which no memory could be reserved, some keys at a time.

    The result is in the order of the inputs in `positions`. Each of them gets a column of the name
    given there, which the step must hand on.
    """
    numbered = list(shares)
    for at, name in positions.items():
        numbered[at] = movement.with_positions(runtime, shares[at], name)
    frame = pieces.by_key(
        runtime, step, numbered, keys, math.inf, streams_hot_keys=streams_hot_keys
    )
    if not positions:
        return frame
    result = Share(frame, max(share.estimated_rows for share in shares))
    return sorted_by_position(runtime, result, list(positions.values())).frame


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
    return in_pieces(runtime, step, shares, keys, {0: POSITION}, streams_hot_keys=False)


class InPlace:
    """Runs a step on the rows that this rank has. It involves no other rank."""

    def __init__(self, operator: Operator, keys: Sequence[str]) -> None:
        self._operator = operator
        self.keys = [(name, operator.inputs[0].schema[name]) for name in keys]

    def run(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        rows = self._operator.estimate_rows(share.estimated_rows)
        return replace(share.then(self._result(runtime, share, step)), estimated_rows=rows)

    def _result(self, runtime: Runtime, share: Share, step: KeyedStep) -> pl.LazyFrame:
        operator = self._operator
        if share.on_root and not runtime.is_root:
            return operator.empty
        width = row_bytes(operator.inputs[0].schema)
        share, state = state_bytes(runtime, share, width, step.copies)
        if lease := runtime.workspace.reserve(state):
            rows = share.frame if share.rows is not None else runtime.stoppable(share)
            return anchors.anchored(step.apply(rows, False), lease)
        return in_pieces(
            runtime,
            lambda rows: step.apply(rows, operator.ordered),
            [share],
            [self.keys],
            {0: POSITION} if operator.ordered else {},
            streams_hot_keys=step.reduces,
        )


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
    ) -> None:
        """With `positions_repeat`, many rows may get positions that all belong to one rank."""
        self._operator = operator
        self._names = keys
        self._in_place = InPlace(operator, keys)
        self._in_order = operator.observes_order()[0]
        self._shuffle = exchanges.add(Kind.SHUFFLE, f"{what} by {listed(keys)}, unless in place")
        self._ranges = None
        if operator.ordered and positions_repeat:
            self._ranges = RangeShuffle([SortKey(POSITION)], {POSITION: pl.UInt64()}, exchanges)
        elif operator.ordered:
            self._restore = exchanges.add(Kind.SEND, "rows back into their order")

    def run(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        if not share.keeps_together(self._names):
            return self.shuffled(runtime, share, step)
        runtime.recorder.note("in place")
        return self._in_place.run(runtime, share, step)

    def shuffled(self, runtime: Runtime, share: Share, step: KeyedStep) -> Share:
        runtime.recorder.note("shuffled")
        ordered, keys = self._operator.ordered, self._in_place.keys
        if ordered:
            share = movement.with_positions(runtime, share)
        share = movement.shuffle(runtime, self._shuffle, share, keys, in_order=self._in_order)
        if runtime.table(share).height:
            _, state = state_bytes(runtime, share, row_bytes(schema_of(share.frame)), step.copies)
            result = pieces.by_key(
                runtime,
                lambda rows: step.apply(rows, ordered),
                [share],
                [keys],
                state,
                streams_hot_keys=step.reduces,
            )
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
