"""The broadcast nested loop join, for conditions that are not equalities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.dtypes import holds
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.exchange.distribution import Replicated, Strategies
from polars_spmd.streaming.exchange.movement import WHOLE_ON_EVERY_RANK
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.join.local import beside_whole_side
from polars_spmd.streaming.operators.join.logical import DRIVING_SIDES, LEFT, RIGHT, SIDE_NAMES
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, SPLIT


@dataclass(eq=False, repr=False)
class JoinWithWholeSide(Operator):
    """A join on any condition, for which every rank gets all of the side that does not drive."""

    inputs: list[Operator]
    schema: Schema
    how: str
    step: Callable[[pl.LazyFrame, pl.LazyFrame], pl.LazyFrame]

    def __post_init__(self) -> None:
        super().__init__(self.inputs, self.schema)

    def describe(self) -> str:
        return f"{self.how} join on a condition"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(*frames)

    def strategies(self) -> Strategies:
        whole = 1 - DRIVING_SIDES[self.how][0]
        replicated = Replicated(f"{SIDE_NAMES[whole]} side", WHOLE_ON_EVERY_RANK)
        return {"all-gathered": [replicated if side == whole else None for side in (LEFT, RIGHT)]}

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        driving = DRIVING_SIDES[self.how][0]
        kept = inputs[driving]
        if IS_POLARS_1 and any(holds(each, pl.Array) for each in self.schema.values()):
            # It panics on taking no rows from an Array column of several chunks, which is
            # what its streaming engine would hand to this join.
            frames = (context.materialize(each).rows.rechunk().lazy() for each in inputs)
            joined = kept.then(self.apply(*frames).collect(engine="in-memory").lazy())
        else:
            joined = beside_whole_side(context, self.apply, inputs, 1 - driving)
        return joined.as_table(kept.estimated_rows, SINGLE if kept.on_root else SPLIT)

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return False
