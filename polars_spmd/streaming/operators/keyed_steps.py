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
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition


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
    context: ExecutionContext,
    step: Callable[..., pl.LazyFrame],
    partitions: Sequence[Partition],
    keys: Sequence[pieces.Keys],
    positions: Mapping[int, str],
    *,
    streams_hot_keys: bool,
) -> pl.LazyFrame:
    """A step by key for which no memory could be reserved, some keys at a time.

    The result is in the order of the inputs in `positions`. Each of them gets a column of the name
    given there, which the step must hand on.
    """
    numbered = list(partitions)
    for at, name in positions.items():
        numbered[at] = movement.with_positions(context, partitions[at], name)
    frame = pieces.by_key(
        context, step, numbered, keys, math.inf, streams_hot_keys=streams_hot_keys
    )
    if not positions:
        return frame
    result = Partition(frame, max(partition.estimated_rows for partition in partitions))
    return sorted_by_position(context, result, list(positions.values())).frame


def in_row_order(
    context: ExecutionContext,
    step: Callable[..., pl.LazyFrame],
    partitions: Sequence[Partition],
    keys: Sequence[pieces.Keys],
    copies: float,
) -> pl.LazyFrame:
    """On held shares, a step by key that keeps the rows and columns of the first."""
    state = sum(state_bytes(context, partition, 0, copies)[1] for partition in partitions)
    if reservation := context.workspace.reserve(state):
        return anchors.anchored(step(*(partition.frame for partition in partitions)), reservation)
    return in_pieces(context, step, partitions, keys, {0: POSITION}, streams_hot_keys=False)


class InPlace:
    """Runs a step on the rows that this rank has. It involves no other rank."""

    def __init__(self, operator: Operator, keys: Sequence[str]) -> None:
        self._operator = operator
        self.keys = [(name, operator.inputs[0].schema[name]) for name in keys]

    def run(self, context: ExecutionContext, partition: Partition, step: KeyedStep) -> Partition:
        rows = self._operator.estimate_rows(partition.estimated_rows)
        return replace(partition.then(self._result(context, partition, step)), estimated_rows=rows)

    def _result(
        self, context: ExecutionContext, partition: Partition, step: KeyedStep
    ) -> pl.LazyFrame:
        operator = self._operator
        if partition.on_root and not context.is_root:
            return operator.empty
        width = row_bytes(operator.inputs[0].schema)
        partition, state = state_bytes(context, partition, width, step.copies)
        if reservation := context.workspace.reserve(state):
            rows = partition.frame if partition.rows is not None else context.stoppable(partition)
            return anchors.anchored(step.apply(rows, False), reservation)
        return in_pieces(
            context,
            lambda rows: step.apply(rows, operator.ordered),
            [partition],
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

    def run(self, context: ExecutionContext, partition: Partition, step: KeyedStep) -> Partition:
        if not partition.keeps_together(self._names):
            return self.shuffled(context, partition, step)
        context.recorder.note("in place")
        return self._in_place.run(context, partition, step)

    def shuffled(
        self, context: ExecutionContext, partition: Partition, step: KeyedStep
    ) -> Partition:
        context.recorder.note("shuffled")
        ordered, keys = self._operator.ordered, self._in_place.keys
        if ordered:
            partition = movement.with_positions(context, partition)
        partition = movement.shuffle(
            context, self._shuffle, partition, keys, in_order=self._in_order
        )
        if context.table(partition).height:
            _, state = state_bytes(
                context, partition, row_bytes(schema_of(partition.frame)), step.copies
            )
            result = pieces.by_key(
                context,
                lambda rows: step.apply(rows, ordered),
                [partition],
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
        rows = self._operator.estimate_rows(partition.estimated_rows)
        partition = replace(partition.then(result), estimated_rows=rows)
        if self._ranges is not None:
            return sorted_by_position(context, self._ranges.run(context, partition))
        return movement.restore_order(context, self._restore, partition) if ordered else partition
