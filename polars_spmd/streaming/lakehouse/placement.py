"""Brings the rows of each of a table's partitions together, so that it gets few files."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import bucket, evaluate
from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.out_of_core.buckets import BucketStore
from polars_spmd.streaming.out_of_core.pieces import in_groups_by
from polars_spmd.streaming.out_of_core.state import piece_cost_here
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys
from polars_spmd.streaming.sinks.partitioned import OPEN_PARTITIONS, ROW_GROUP_ROWS

_BUCKETS = 1 << 16


def by_partition(
    context: ExecutionContext, exchange: Exchange, partition: Partition, keys: TypedKeys
) -> Partition:
    """Collective. A rank that has sent a file's worth of one partition keeps the rest of it.

    So a load into a single partition is still written by all ranks.
    """
    most_rows = context.settings.partition_bytes / row_bytes(schema_of(partition.frame))
    sent = np.zeros(_BUCKETS, np.int64)
    hashed = bucket(*typed_keys(keys))
    owners = (np.arange(_BUCKETS) % context.size).astype(np.uint16)

    def ranks(batch: pl.DataFrame) -> pl.Series:
        buckets = evaluate(batch, hashed).to_numpy()
        homes = pl.Series(owners[buckets])
        np.add(sent, np.bincount(buckets, minlength=_BUCKETS), out=sent)
        owners[sent >= most_rows] = context.rank
        return homes

    cost = piece_cost_here(context, partition)
    store = BucketStore(context.workspace, context.size, keys, cost, in_order=True)
    return movement.route(context, exchange, partition, ranks, in_order=True, into=store)


def few_at_a_time(
    context: ExecutionContext, partition: Partition, keys: TypedKeys
) -> Iterator[pl.LazyFrame]:
    """Inputs for Polars' sink that have no partition in common, and make it open each only once."""
    partition = context.hold(partition)
    table, names = context.table(partition), [name for name, _ in keys]
    rows = min(table.height, OPEN_PARTITIONS * ROW_GROUP_ROWS)
    room = context.workspace.reserve(rows * (table.bytes / (table.height or 1)))
    is_whole = room and table.rows is not None
    if not is_whole:
        del room
    pieces = [[table]] if is_whole else in_groups_by(context, partition, keys)
    for (piece,) in pieces:
        frame = piece.lazy()
        if piece.rows is not None and piece.rows.select(names).n_unique() > OPEN_PARTITIONS:
            frame = frame.sort(names, maintain_order=True)
        yield frame
