"""What the sinks of `pl.PartitionBy` share: who writes which rows, and Polars' names for parts."""

from collections.abc import Iterator, Sequence

import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination
from polars_spmd.common.schemas import empty_frame, row_bytes, schema_of
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Distribution
from polars_spmd.streaming.out_of_core.pieces import in_groups
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.base import rows_of
from polars_spmd.streaming.sinks.targets import PartsTarget

# Polars keeps this many partitions open, and holds up to a row group of each.
_OPEN_PARTITIONS = 128
_ROW_GROUP_ROWS = 1 << 17


def part_name(index: int, extension: str) -> str:
    return f"{index:08x}.{extension}"


class ByOutputPartition(Distribution):
    """Each output partition is on one rank, in order, and is cut into files as in plain Polars."""

    def __init__(self, keys: Sequence[pl.Expr]) -> None:
        super().__init__("rows by partition key")
        self._keys = keys

    def is_met_by(self, partition: Partition) -> bool:
        return partition.on_root

    def _move(self, context: ExecutionContext, partition: Partition) -> Partition:
        if context.size == 1:
            return partition
        dtypes = partition.frame.select(self._keys).collect_schema().dtypes()
        rank_of_row = destination(self._keys, dtypes, context.size)
        return movement.route(context, self._exchange, partition, rank_of_row, in_order=True)


def few_partitions_at_a_time(
    context: ExecutionContext, partition: Partition, target: PartsTarget
) -> Iterator[pl.LazyFrame]:
    """The inputs of one or more runs of the sink, which have no partition in common."""
    rows = partition.estimated_rows / (1 if partition.on_root else context.size)
    held = min(rows, _OPEN_PARTITIONS * _ROW_GROUP_ROWS) * row_bytes(schema_of(partition.frame))
    room = context.workspace.reserve(held) if target.keys else None
    if room or not target.keys:
        yield rows_of(context, partition)
        return
    is_empty = True
    for (table,) in in_groups(context, [partition], [target.keys], streams_hot_keys=True):
        is_empty = False
        yield table.lazy()
    if is_empty:
        yield empty_frame(schema_of(partition.frame)).lazy()
