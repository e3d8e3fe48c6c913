"""Brings the rows of each of a table's partitions together, so that it gets few files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import bucket, evaluate
from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.out_of_core.buckets import BucketStore
from polars_spmd.streaming.out_of_core.pieces import in_groups_by
from polars_spmd.streaming.out_of_core.state import piece_cost_here
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

_BUCKETS = 1 << 16
_SPAN = helper_name("span")
# Rows of one partition that lie together are worth a slice from this many on.
_RUN_ROWS = 256
# Polars' sink takes twice as long if it has keys, so a partition of this many rows gets its own.
_LARGE_ROWS = 1 << 14
_SINKS_AT_ONCE = 4


class SinkInput(NamedTuple):
    """Rows for one sink. No other has rows of their partitions."""

    rows: pl.DataFrame | pl.LazyFrame
    # The keys that all its rows have, if they are of one partition.
    keys: pl.DataFrame | None = None


def by_partition(
    context: ExecutionContext, exchange: Exchange, partition: Partition, keys: TypedKeys
) -> Partition:
    """Collective. A rank that has sent a file's worth of one partition keeps the rest of it.

    So a load into a single partition is still written by all ranks.
    """
    most_rows = context.settings.partition_bytes / row_bytes(schema_of(partition.frame))
    owners = (np.arange(_BUCKETS) % context.size).astype(np.uint16)
    sent, hashed = np.zeros(_BUCKETS, np.int64), bucket(*typed_keys(keys))
    cost = piece_cost_here(context, partition)
    store = BucketStore(context.workspace, context.size, keys, cost, in_order=True)
    with context.sending(exchange, store) as send:

        def send_parts(batch: pl.DataFrame) -> None:
            for rows in _single_chunks(batch):
                buckets = evaluate(rows, hashed).to_numpy()
                # Bucket by bucket, which spares the writer a second copy of the rows.
                order = np.argsort(buckets, kind="stable").astype(np.uint32)
                homes = owners[buckets[order]]
                for rank in np.flatnonzero(np.bincount(homes)).tolist():
                    send(rows[pl.Series(order[homes == rank])], [rank])
                np.add(sent, np.bincount(buckets, minlength=_BUCKETS), out=sent)
                owners[sent >= most_rows] = context.rank

        if context.is_root or not partition.on_root:
            context.stream(partition, send_parts)
    return Partition.of(store.take(like=partition.frame), partition.estimated_rows)


def _single_chunks(batch: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """A gather across chunks takes over twice as long."""
    lengths = batch.to_series().chunk_lengths()
    if len(lengths) * _LARGE_ROWS > batch.height:
        lengths = [batch.height]
    starts = itertools.accumulate(lengths, initial=0)
    return (batch.slice(at, rows).rechunk() for at, rows in zip(starts, lengths, strict=False))


def sink_inputs(
    context: ExecutionContext, partition: Partition, keys: TypedKeys
) -> Iterator[Sequence[SinkInput]]:
    """This rank's rows, for a few sinks at a time. Each partition's rows keep their order."""
    partition = context.hold(partition)
    table, names = context.table(partition), [name for name, _ in keys]
    if table.rows is not None:
        if (parts := _from_runs(table.rows, names)) is not None:
            yield from _batched(parts, names)
            return
        if room := context.workspace.reserve(table.bytes):
            yield from _batched(table.rows.partition_by(names), names)
            room.release()
            return
    for (piece,) in in_groups_by(context, partition, keys):
        if (rows := piece.rows) is None:
            yield [SinkInput(piece.lazy())]
        else:
            yield from _batched(_from_runs(rows, names) or rows.partition_by(names), names)


def _from_runs(rows: pl.DataFrame, names: Sequence[str]) -> list[pl.DataFrame] | None:
    """`partition_by` without a copy; `None` if the rows are too mixed for that."""
    changes = (pl.col(name).ne_missing(pl.col(name).shift()) for name in names)
    is_first = pl.any_horizontal(pl.int_range(pl.len()) == 0, *changes)
    starts = rows.select(names).select(is_first.arg_true()).to_series()
    if len(starts) * _RUN_ROWS > rows.height:
        return None
    spans = pl.struct(start=starts, length=starts.shift(-1, fill_value=rows.height) - starts)
    runs = rows.select(names)[starts].with_columns(spans.alias(_SPAN))
    return [
        pl.concat([rows.slice(each["start"], each["length"]) for each in own], rechunk=False)
        for own in runs.group_by(names, maintain_order=True).agg(_SPAN)[_SPAN].to_list()
    ]


def _batched(parts: Sequence[pl.DataFrame], names: Sequence[str]) -> Iterator[list[SinkInput]]:
    large = [each for each in parts if each.height >= _LARGE_ROWS]
    for start in range(0, len(large), _SINKS_AT_ONCE):
        some = large[start : start + _SINKS_AT_ONCE]
        yield [SinkInput(each, each.head(1).select(names)) for each in some]
    # One after another, so that Polars, which keeps only so many open, opens each just once.
    if small := [each for each in parts if 0 < each.height < _LARGE_ROWS]:
        yield [SinkInput(pl.concat(small, rechunk=False))]
