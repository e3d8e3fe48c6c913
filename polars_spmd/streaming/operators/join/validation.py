"""A join's `validate`, once equal keys have met.

Each rank cannot simply let Polars check its own rows: whether Polars counts null keys, and whether
it checks at all, depends on which side is shorter, and that differs from rank to rank.
"""

from collections.abc import Sequence

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT, LogicalJoin
from polars_spmd.streaming.out_of_core import pieces
from polars_spmd.streaming.out_of_core.state import state_bytes
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition

_COUNT = helper_name("count")


def check_keys(
    context: ExecutionContext, exchange: Exchange, join: LogicalJoin, inputs: Sequence[Partition]
) -> None:
    """Collective, for held partitions. Polars is shown one repeated key, and raises its error."""
    own = [_telling_rows(context, join, inputs[side], side) for side in (LEFT, RIGHT)]
    sides = [max(rows, key=len) for rows in zip(*context.allgather(exchange, own), strict=True)]
    if any(len(rows) > 1 for rows in sides):
        join.apply(*(rows.lazy() for rows in sides)).collect(engine="in-memory")


def _telling_rows(
    context: ExecutionContext, join: LogicalJoin, partition: Partition, side: int
) -> pl.DataFrame:
    """A key twice if it breaks the rule; or else one key, if this rank has any."""
    dtypes = dict(join.typed_keys(side))
    keys = [column(name) for name in dtypes]
    table = context.table(partition).select(list(dtypes))
    partition = Partition.of(table, table.height)

    def repeated(rows: pl.LazyFrame) -> pl.LazyFrame:
        rows = rows if join.nulls_equal else rows.filter(key.is_not_null() for key in keys)
        return rows.group_by(keys).len(_COUNT).filter(pl.col(_COUNT) > 1).drop(_COUNT).head(1)

    if table.height > 1 and join.validate.split(":")[side] == "1":
        _, state = state_bytes(context, partition, 0, copies=2)
        found = pieces.by_key(
            context, repeated, [partition], [list(dtypes.items())], state, streams_hot_keys=True
        )
        if len(key := context.collect(found.lazy().head(1))):
            return pl.concat([key, key], rechunk=True)
    return context.collect(partition.frame.head(1))
