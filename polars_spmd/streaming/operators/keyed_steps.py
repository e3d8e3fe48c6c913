"""Runs a step on each key's rows: on the rank that has them, and within the memory limit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.schemas import row_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Clustered, HashPartitioned, Strategies
from polars_spmd.streaming.exchange.movement import POSITION
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core import pieces
from polars_spmd.streaming.out_of_core.state import state_bytes
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys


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
    keys: Sequence[TypedKeys],
    positions: Mapping[int, str],
    *,
    streams_hot_keys: bool,
) -> pl.LazyFrame | MaterializedTable:
    """A step by key for which no memory could be reserved, some keys at a time.

    The result is in the order of the inputs in `positions`. Each of them gets a column of the name
    given there, which the step must hand on.
    """
    numbered = list(partitions)
    for at, name in positions.items():
        numbered[at] = movement.with_positions(context, partitions[at], name)
    rows = pieces.by_key(context, step, numbered, keys, math.inf, streams_hot_keys=streams_hot_keys)
    if not positions:
        return rows
    result = numbered[0].then(rows)
    return movement.sorted_by_position(context, result, list(positions.values())).frame


def in_row_order(
    context: ExecutionContext,
    step: Callable[..., pl.LazyFrame],
    partitions: Sequence[Partition],
    keys: Sequence[TypedKeys],
    copies: float,
) -> Partition:
    """On held partitions, a step by key that keeps the rows and columns of the first."""
    state = sum(state_bytes(context, each, 0, copies)[1] for each in partitions)
    if reservation := context.workspace.reserve(state):
        return partitions[0].then(reservation.attach(step(*(each.frame for each in partitions))))
    rows = pieces.in_bucket_order(context, step, partitions, keys)
    if rows is None:
        rows = in_pieces(context, step, partitions, keys, {0: POSITION}, streams_hot_keys=False)
    return partitions[0].then(rows)


class KeyedOperator(Operator):
    """An operator that needs each key's rows on one rank. It shuffles them unless they are."""

    keys: Sequence[str]
    _is_shuffled = False
    # Whether the step is sure to be light, so that rank 0 may as well do it for a few rows.
    _is_light = True

    @property
    def typed_keys(self) -> TypedKeys:
        return [(name, self.inputs[0].schema[name]) for name in self.keys]

    def _shuffling(self, what: str) -> Strategies:
        purpose = f"{what} by {listed(self.keys)}, unless in place"
        order = {"in_order": self.observes_order()[0], "keeps_order": self.ordered}
        shuffle = HashPartitioned(purpose, self.typed_keys, **order)
        if self._is_light:
            shuffle = Clustered(purpose, self.typed_keys, row_bytes(self.schema), **order)
        return {"in place": [None], "shuffled": [shuffle]}

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        self._is_shuffled = not self._is_in_place(inputs[0])
        return "shuffled" if self._is_shuffled else "in place"

    def _is_in_place(self, partition: Partition) -> bool:
        return partition.partitioning.keeps_together(self.keys)

    def run_step(
        self, context: ExecutionContext, partition: Partition, step: KeyedStep
    ) -> Partition:
        """The step on the rows that this rank has. It involves no other rank."""
        rows = self.estimate_rows(partition.estimated_rows)
        return partition.then(self._result(context, partition, step)).replace(estimated_rows=rows)

    def _result(
        self, context: ExecutionContext, partition: Partition, step: KeyedStep
    ) -> pl.LazyFrame | MaterializedTable:
        is_numbered = bool(partition.positions)
        is_elsewhere = partition.on_root and not context.is_root
        # Some steps, such as `map_groups`, refuse an empty table that the user never had.
        if is_elsewhere or (self._is_shuffled and not context.table(partition).height):
            position = pl.lit(0, pl.UInt64).alias(POSITION)
            return self.empty.with_columns(position) if is_numbered else self.empty
        width = row_bytes(self.inputs[0].schema)
        partition, state = state_bytes(context, partition, width, step.copies)
        if reservation := context.workspace.reserve(state):
            rows = (context.pausable if partition.table else context.stoppable)(partition)
            return reservation.attach(step.apply(rows, is_numbered))
        return in_pieces(
            context,
            lambda rows: step.apply(rows, self.ordered),
            [partition],
            [self.typed_keys],
            {0: POSITION} if self.ordered and not is_numbered else {},
            streams_hot_keys=step.reduces,
        )
