"""The ways in which operators move a table's rows between ranks. All are collective."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_spmd.collectives.serialization.partitioning import evaluate, split
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, joined, with_only
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.sorting import sort_locally
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import REPLICATED, SINGLE

POSITION = helper_name("position")
RANK_STRIDE = 1 << 40
WHOLE_ON_EVERY_RANK = ("a table that every rank needs whole", "make that table smaller")


@dataclass(frozen=True)
class Measured:
    """A held partition, with the size of every rank's."""

    partition: Partition
    # This rank's part, in memory or on disk.
    table: MaterializedTable
    counts: list[int]
    total_bytes: int
    # All rows, on every rank, if they were so few that they came with the sizes.
    whole: Partition | None = None

    @property
    def total(self) -> int:
        return sum(self.counts)

    def select(self, columns: Sequence[str]) -> "Measured":
        table = self.table.select(columns)
        return replace(self, partition=self.partition.then(table), table=table, whole=None)

    @property
    def spans(self) -> list[range]:
        return spans_of(self.counts)


def spans_of(counts: Sequence[int]) -> list[range]:
    """The positions in the whole table that each rank holds."""
    bounds = itertools.accumulate(counts, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def even_spans(total: int, size: int) -> list[range]:
    return [range(total * rank // size, total * (rank + 1) // size) for rank in range(size)]


def measure(context: ExecutionContext, exchange: Exchange, partition: Partition) -> Measured:
    return measure_all(context, exchange, [partition])[0]


def measure_eagerly(
    context: ExecutionContext, exchange: Exchange, partition: Partition
) -> Measured:
    """`measure`, for a table that has to move if it proves small. That spares it a round trip."""
    table, settings = context.table(partition), context.settings
    limit = min(settings.eager_bytes, settings.gather_bytes // 4)
    limit //= 1 if partition.on_root else context.size
    is_small = table.bytes < limit and settings.device is None
    own = table.height, table.bytes, table.rows if is_small else None
    counts, sizes, parts = map(list, zip(*context.allgather(exchange, own), strict=True))
    held, whole = partition.held_as(table).counted(sum(counts)), None
    if own[-1] is not None:
        context.recorder.exchange(exchange).count_sent(table.height, table.bytes, context.size - 1)
    if all(each is not None for each in parts):
        # Computed rows have a more exact schema than an empty part.
        rows = joined([each for each in parts if each.height] or parts[:1])
        whole = held.then(MemoryTable(rows)).replace(partitioning=REPLICATED)
        context.recorder.exchange(exchange).count(rows.height, sum(sizes))
    return Measured(held, table, counts, sum(sizes), whole)


def measure_all(
    context: ExecutionContext, exchange: Exchange, partitions: Sequence[Partition]
) -> list[Measured]:
    tables = [context.table(partition) for partition in partitions]
    amounts = context.allgather(exchange, [(table.height, table.bytes) for table in tables])
    measured = []
    for at, (partition, table) in enumerate(zip(partitions, tables, strict=True)):
        counts, sizes = map(list, zip(*(each[at] for each in amounts), strict=True))
        held = partition.held_as(table).counted(sum(counts))
        measured.append(Measured(held, table, counts, sum(sizes)))
    return measured


def all_on_root(context: ExecutionContext, rows: pl.DataFrame) -> Measured:
    """Rank 0's copy of a frame that has the same size on every rank."""
    table, others = MemoryTable(rows if context.is_root else rows.clear()), [0] * (context.size - 1)
    partition = Partition.of(table, rows.height, SINGLE)
    return Measured(partition, table, [rows.height, *others], bytes_of(rows))


def route(
    context: ExecutionContext,
    exchange: Exchange,
    partition: Partition,
    ranks: pl.Expr | Callable[[pl.DataFrame], pl.Series],
    *,
    in_order: bool,
    into: BatchStore | None = None,
    columns: Sequence[str] | None = None,
) -> Partition:
    """Send each row to its rank; with `in_order`, in table order.

    `ranks` is an expression, or a function that is called for one batch after another.
    With `columns`, only those are sent.
    """
    store = into or BatchStore(context.workspace)
    with context.sending(exchange, store) as send:

        def send_parts(batch: pl.DataFrame) -> None:
            homes = evaluate(batch, ranks) if isinstance(ranks, pl.Expr) else ranks(batch)
            batch = batch if columns is None else with_only(batch, columns)
            for rank, part in split(batch, homes, context.size):
                send(part, [rank])

        if context.is_root or not partition.on_root:
            context.stream(partition, send_parts, in_order=in_order)
    like = partition.frame if columns is None else partition.frame.select(map(column, columns))
    table = store.take(like=like)
    return Partition.of(table, partition.estimated_rows, kept=partition.kept)


def gather(context: ExecutionContext, exchange: Exchange, partition: Partition) -> Partition:
    if partition.on_root:
        return partition
    table = _send_whole(context, exchange, partition, [ROOT], BatchStore(context.workspace))
    return Partition.of(table, partition.estimated_rows, SINGLE)


def replicate(
    context: ExecutionContext,
    exchange: Exchange,
    partition: Partition,
    must_fit: tuple[str, str] | None = None,
) -> MaterializedTable:
    """The whole table, identical on every rank, and on disk if need be.

    With `must_fit`, what the table is and a remedy, it is in memory or an error says those.
    """
    if context.size == 1 or partition.is_replicated:
        return context.materialize(partition, *must_fit) if must_fit else context.table(partition)
    store = BatchStore(context.workspace, needed_for=must_fit)
    return _send_whole(context, exchange, partition, range(context.size), store)


def _send_whole(
    context: ExecutionContext,
    exchange: Exchange,
    partition: Partition,
    ranks: Sequence[int],
    store: BatchStore,
) -> MaterializedTable:
    with context.sending(exchange, store, to_all=len(ranks) == context.size) as send:
        if partition.on_root and context.is_root:
            partition = context.hold(partition)
            if partition.rows is not None and not partition.rows.height:
                send(partition.rows, ranks)  # It has the exact schema.
        if context.is_root or not partition.on_root:
            context.stream(partition, lambda batch: send(batch, ranks))
    return store.take(like=partition.frame)


def fetch(
    context: ExecutionContext, exchange: Exchange, source: Measured, wanted: Sequence[range]
) -> MaterializedTable:
    """The rows at the positions `wanted[rank]` of the whole table. Ranges may overlap."""
    store = _send_spans(context, exchange, source, dict(enumerate(wanted)))
    return store.take(like=source.partition.frame)


def fetch_in_pieces(
    context: ExecutionContext, exchange: Exchange, source: Measured, wanted: Sequence[range]
) -> list[MaterializedTable]:
    """`fetch`, as tables that follow each other and have rows. Those that stay are not copied."""
    rank, like = context.rank, source.partition.frame
    others = {other: span for other, span in enumerate(wanted) if other != rank}
    store = _send_spans(context, exchange, source, others)
    before, after = store.table(like, range(rank)), store.table(like, range(rank, context.size))
    own = within(source.spans[rank], wanted[rank])
    pieces = [before, source.table.slice(own), after] if own else [before, after]
    return [each for each in pieces if each.height]


def _send_spans(
    context: ExecutionContext, exchange: Exchange, source: Measured, wanted: Mapping[int, range]
) -> BatchStore:
    held = source.spans[context.rank]
    store = BatchStore(context.workspace)
    with context.sending(exchange, store) as send:
        for rank, span in wanted.items():
            part = within(held, span)
            for batch in context.batches(source.table.slice(part)) if part else ():
                send(batch, [rank])
    return store


def within(held: range, span: range) -> range:
    """The positions of `span` that are `held`, counted from the first of those."""
    return range(max(span.start, held.start) - held.start, min(span.stop, held.stop) - held.start)


def spread(context: ExecutionContext, exchange: Exchange, source: Measured) -> Partition:
    """The table in partitions of equal size."""
    table = fetch(context, exchange, source, even_spans(source.total, context.size))
    return Partition.of(table, source.total, kept=source.partition.kept)


def with_positions(
    context: ExecutionContext, partition: Partition, name: str = POSITION
) -> Partition:
    """Add a column that sorts in table order and tells each row's rank, without any exchange."""
    offset = pl.lit(context.rank * RANK_STRIDE, pl.UInt64)
    position = pl.col(name).cast(pl.UInt64) + offset
    return context.labelled(
        partition, lambda frame: frame.with_row_index(name).with_columns(position)
    )


def restore_order(context: ExecutionContext, exchange: Exchange, partition: Partition) -> Partition:
    """Sort by the partition's `positions`, and drop them. Rows without a position come last."""
    by = partition.positions
    home = (pl.col(by[0]) // RANK_STRIDE).fill_null(context.size - 1).cast(pl.UInt32)
    returned = route(context, exchange, partition, home, in_order=True)
    return sorted_by_position(context, returned, by)


def sorted_by_position(
    context: ExecutionContext, partition: Partition, by: Sequence[str] = (POSITION,)
) -> Partition:
    """The part of `restore_order` that involves no other rank."""
    keys = [SortKey(name, nulls_last=True) for name in by]
    ordered = sort_locally(context, partition, keys, stable=True)
    return ordered.then(ordered.frame.drop(by)).replace(positions=())
