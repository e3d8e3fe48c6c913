"""What the sinks of `pl.PartitionBy` share: who writes which rows, and Polars' names for parts."""

from collections.abc import Iterator

import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination
from polars_spmd.common.schemas import empty_frame, row_bytes, schema_of
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.out_of_core.pieces import in_groups
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Share
from polars_spmd.streaming.sinks.base import rows_of
from polars_spmd.streaming.sinks.targets import PartsTarget

# Polars keeps this many partitions open, and holds up to a row group of each.
_OPEN_PARTITIONS = 128
_ROW_GROUP_ROWS = 1 << 17


def part_name(index: int, extension: str) -> str:
    return f"{index:08x}.{extension}"


def with_keys_together(
    runtime: Runtime, exchange: Exchange, share: Share, target: PartsTarget
) -> Share:
    """Bring each partition to one rank, in order, where it is cut into files as in plain Polars."""
    if share.on_root or runtime.size == 1:
        return share
    dtypes = share.frame.select(target.keys).collect_schema().dtypes()
    rank_of_row = destination(target.keys, dtypes, runtime.size)
    return movement.route(runtime, exchange, share, rank_of_row, in_order=True)


def few_partitions_at_a_time(
    runtime: Runtime, share: Share, target: PartsTarget
) -> Iterator[pl.LazyFrame]:
    """The inputs of one or more runs of the sink, which have no partition in common."""
    rows = share.estimated_rows / (1 if share.on_root else runtime.size)
    held = min(rows, _OPEN_PARTITIONS * _ROW_GROUP_ROWS) * row_bytes(schema_of(share.frame))
    room = runtime.workspace.reserve(held) if target.keys else None
    if room or not target.keys:
        yield rows_of(runtime, share)
        return
    is_empty = True
    for (table,) in in_groups(runtime, [share], [target.keys], streams_hot_keys=True):
        is_empty = False
        yield table.lazy()
    if is_empty:
        yield empty_frame(schema_of(share.frame)).lazy()
