"""The ways in which operators move a table's rows between ranks. All are collective."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_spmd.collectives.serialization.partitioning import evaluate, split
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange.key_placement import place_by_hash
from polars_spmd.streaming.memory.batch_store import Store
from polars_spmd.streaming.memory.tables import MemoryTable, Table
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.out_of_core.sorting import sort_locally
from polars_spmd.streaming.runtime.context import ROOT, Runtime, stored
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import PlacedKey, Share

POSITION = helper_name("position")
RANK_STRIDE = 1 << 40


@dataclass(frozen=True)
class Measured:
    """A held share, with the size of every rank's."""

    share: Share
    # This rank's part, in memory or on disk.
    table: Table
    counts: list[int]
    sizes: list[int]

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes)

    @property
    def total(self) -> int:
        return sum(self.counts)

    def select(self, columns: Sequence[str]) -> "Measured":
        table = self.table.select(columns)
        return replace(self, share=stored(self.share, table), table=table)

    @property
    def spans(self) -> list[range]:
        return spans_of(self.counts)


def spans_of(counts: Sequence[int]) -> list[range]:
    """The positions in the whole table that each rank holds."""
    bounds = itertools.accumulate(counts, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def even_spans(total: int, size: int) -> list[range]:
    return [range(total * rank // size, total * (rank + 1) // size) for rank in range(size)]


def measure(runtime: Runtime, exchange: Exchange, share: Share) -> Measured:
    return measure_all(runtime, exchange, [share])[0]


def measure_all(runtime: Runtime, exchange: Exchange, shares: Sequence[Share]) -> list[Measured]:
    tables = [runtime.table(share) for share in shares]
    amounts = runtime.allgather(exchange, [(table.height, table.bytes) for table in tables])
    measured = []
    for share, table, by_rank in zip(shares, tables, zip(*amounts, strict=True), strict=True):
        counts, sizes = map(list, zip(*by_rank, strict=True))
        measured.append(Measured(stored(share, table).counted(sum(counts)), table, counts, sizes))
    return measured


def all_on_root(runtime: Runtime, rows: pl.DataFrame) -> Measured:
    """Rank 0's copy of a frame that has the same size on every rank."""
    table, others = MemoryTable(rows if runtime.is_root else rows.clear()), [0] * (runtime.size - 1)
    share = received(table, rows.height, on_root=True)
    return Measured(share, table, [rows.height, *others], [bytes_of(rows), *others])


def received(table: Table, rows: float, *, on_root: bool = False, kept: float = 1.0) -> Share:
    """A share of a table of about `rows` rows, in no known layout."""
    return Share(table.lazy(), rows, on_root=on_root, rows=table.rows, kept=kept)


def route(
    runtime: Runtime, exchange: Exchange, share: Share, rank_of_row: pl.Expr, *, in_order: bool
) -> Share:
    """Send each row to the rank that an expression gives; with `in_order`, in table order."""
    return scatter(
        runtime, exchange, share, lambda batch: evaluate(batch, rank_of_row), in_order=in_order
    )


def scatter(
    runtime: Runtime,
    exchange: Exchange,
    share: Share,
    ranks_of: Callable[[pl.DataFrame], pl.Series],
    *,
    in_order: bool,
    into: Store | None = None,
) -> Share:
    """`route` by a function, which is called for one batch after another."""
    store = into or Store(runtime.workspace)
    with runtime.sending(exchange, store) as send:

        def send_parts(batch: pl.DataFrame) -> None:
            for rank, part in split(batch, ranks_of(batch), runtime.size):
                send(part, [rank])

        if runtime.is_root or not share.on_root:
            runtime.stream(share, send_parts, in_order=in_order)
    return received(store.take(like=share.frame), share.estimated_rows, kept=share.kept)


def shuffle(
    runtime: Runtime,
    exchange: Exchange,
    share: Share,
    keys: Sequence[tuple[str, pl.DataType]],
    *,
    in_order: bool,
) -> Share:
    """Bring rows with equal keys to one rank. Each key is hashed as the type given with it."""
    rank_of_row = place_by_hash(keys, runtime.size)
    placed_by = tuple(PlacedKey(frozenset({name}), dtype) for name, dtype in keys)
    routed = route(runtime, exchange, share, rank_of_row, in_order=in_order)
    return replace(routed, placed_by=placed_by)


def gather(runtime: Runtime, exchange: Exchange, share: Share) -> Share:
    if share.on_root:
        return share
    table = _send_whole(runtime, exchange, share, [ROOT], Store(runtime.workspace))
    return received(table, share.estimated_rows, on_root=True)


def replicate(
    runtime: Runtime,
    exchange: Exchange,
    share: Share,
    what: str = "a table that every rank needs whole",
    remedy: str = "make that table smaller",
) -> pl.DataFrame:
    """The whole table, identical on every rank; or an error about `what`, if it does not fit."""
    if runtime.size == 1:
        return runtime.materialize(share, what, remedy)
    store = Store(runtime.workspace, needed_for=(what, remedy))
    return _send_whole(runtime, exchange, share, range(runtime.size), store).read()


def replicate_held(runtime: Runtime, exchange: Exchange, share: Share) -> Table:
    """`replicate`, onto the disk if need be."""
    if runtime.size == 1:
        return runtime.table(share)
    return _send_whole(runtime, exchange, share, range(runtime.size), Store(runtime.workspace))


def _send_whole(
    runtime: Runtime, exchange: Exchange, share: Share, ranks: Sequence[int], store: Store
) -> Table:
    with runtime.sending(exchange, store) as send:
        if share.on_root and runtime.is_root:
            share = runtime.hold(share)
            if share.rows is not None and share.rows.is_empty():
                send(share.rows, ranks)  # It has the exact schema.
        if runtime.is_root or not share.on_root:
            runtime.stream(share, lambda batch: send(batch, ranks))
    return store.take(like=share.frame)


def fetch(runtime: Runtime, exchange: Exchange, source: Measured, wanted: Sequence[range]) -> Table:
    """The rows at the positions `wanted[rank]` of the whole table. Ranges may overlap."""
    held = source.spans[runtime.rank]
    store = Store(runtime.workspace)
    with runtime.sending(exchange, store) as send:
        for rank, span in enumerate(wanted):
            start, stop = max(span.start, held.start), min(span.stop, held.stop)
            part = range(start - held.start, stop - held.start)
            for batch in runtime.batches(source.table.slice(part)) if part else ():
                send(batch, [rank])
    return store.take(like=source.share.frame)


def spread(runtime: Runtime, exchange: Exchange, source: Measured) -> Share:
    """The table in equal shares."""
    table = fetch(runtime, exchange, source, even_spans(source.total, runtime.size))
    return received(table, source.total, kept=source.share.kept)


def with_positions(runtime: Runtime, share: Share, name: str = POSITION) -> Share:
    """Add a column that sorts in table order and tells each row's rank, without any exchange."""
    offset = pl.lit(runtime.rank * RANK_STRIDE, pl.UInt64)
    position = pl.col(name).cast(pl.UInt64) + offset
    return runtime.labelled(share, lambda frame: frame.with_row_index(name).with_columns(position))


def restore_order(
    runtime: Runtime, exchange: Exchange, share: Share, by: Sequence[str] = (POSITION,)
) -> Share:
    """Sort by columns from `with_positions`, and drop them. Rows without a position come last."""
    home = (pl.col(by[0]) // RANK_STRIDE).fill_null(runtime.size - 1).cast(pl.UInt32)
    returned = route(runtime, exchange, share, home, in_order=True)
    return sorted_by_position(runtime, returned, by)


def sorted_by_position(runtime: Runtime, share: Share, by: Sequence[str] = (POSITION,)) -> Share:
    """The part of `restore_order` that involves no other rank."""
    keys = [SortKey(name, nulls_last=True) for name in by]
    ordered = sort_locally(runtime, share, keys, stable=True)
    return ordered.then(ordered.frame.drop(by))
