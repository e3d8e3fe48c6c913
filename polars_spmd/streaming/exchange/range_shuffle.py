"""Range partitioning: each rank holds a range of the keys, chosen from a sample of them."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from polars_spmd.common.schemas import Schema, only, row_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Distribution
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, joined
from polars_spmd.streaming.out_of_core import sorting
from polars_spmd.streaming.out_of_core.key_ranges import (
    Ranges,
    SortKey,
    rows_sampled,
    sample_keys,
    thinned,
)
from polars_spmd.streaming.out_of_core.state import is_better_reread
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE

_SAMPLES_PER_RANK = 1024
# Ranks may cut their range into different numbers of pieces, so they get more bounds than they use.
_BOUNDS_PER_PIECE = 4
# Bytes of a sample's position and weight.
_SAMPLE_OVERHEAD = 16
# A sort of fewer rows than this many times `spread_rows` is quicker on one rank.
_GATHERED_SORT = 12
_GATHERED_BYTES = 32 << 20


class RangePartitioned(Distribution):
    """Each rank has a range of the keys, in rank order. Equal keys meet, in the table's order."""

    kind = Kind.RANGE_SHUFFLE
    _stable = True

    def __init__(
        self, keys: Sequence[SortKey], schema: Schema, *, keeps_order: bool = False
    ) -> None:
        super().__init__(f"rows by {listed(keys)}")
        self._keys = keys
        self._schema = schema
        self.keeps_order = keeps_order

    def declare(self, exchanges: Exchanges) -> None:
        self._samples = exchanges.add(Kind.ALL_GATHER, "samples of the keys")
        self._bounds = exchanges.add_minor("bounds", Kind.SEND)
        super().declare(exchanges)

    def _move(self, context: ExecutionContext, partition: Partition) -> Partition:
        return self._shuffle(context, partition, sorts=False)[0]

    def _shuffle(
        self, context: ExecutionContext, partition: Partition, *, sorts: bool
    ) -> tuple[Partition, list[MaterializedTable]]:
        """The new partition; and if it was divided into ranges on its way to disk, those."""
        names = list(dict.fromkeys(key.name for key in self._keys))
        rereads = is_better_reread(context, partition, names) and (sorts or context.size > 1)
        if rereads:
            table = context.table(partition.then(partition.frame.select(map(column, names))))
        else:
            table = context.table(partition)
            partition = partition.then(table)
            if context.size == 1:
                return replace(partition, estimated_rows=table.height), []
        few_rows = _GATHERED_SORT * context.settings.spread_rows if sorts else 0
        few_bytes = min(_GATHERED_BYTES, context.settings.gather_bytes) // context.size
        is_small = table.height * context.size < few_rows and table.bytes < few_bytes
        sample, offered = self._swap_samples(context, table, offers_rows=is_small and not rereads)
        total = rows_sampled(sample)
        partition = replace(partition, estimated_rows=total)
        if not total:
            return partition, []
        if offered is not None:
            rows = joined([each for each in offered if each.height] or [table.read().clear()])
            return Partition.of(MemoryTable(rows), total, SINGLE, partition.kept), []
        if total < few_rows:
            gathered = movement.gather(context, self._exchange, partition)
            return replace(gathered, kept=partition.kept), []

        del table

        def pieces_of_all_ranks(width: int) -> Ranges:
            height = total // context.size
            count = context.size * sorting.count_pieces(context, height, height * width)
            return Ranges(sample, self._keys, count, splits_ties=False)

        store = (
            sorting.RangeStore(
                context.workspace, context.size, pieces_of_all_ranks, stable=self._stable
            )
            if sorts
            else None
        )
        start = context.rank * movement.RANK_STRIDE
        ranks_of = Ranges(sample, self._keys, context.size, splits_ties=sorts, start=start)
        partition = movement.route(
            context, self._exchange, partition, ranks_of, in_order=True, into=store
        )
        return partition, list(store.parts.values()) if store else []

    def _count_samples(self, context: ExecutionContext, table: MaterializedTable) -> int:
        size = max(table.bytes, table.height * row_bytes(self._schema))  # It may be the keys alone.
        wanted = sorting.SAMPLES_PER_PIECE * sorting.count_pieces(context, table.height, size)
        # Rank 0 holds the samples of all.
        width = _SAMPLE_OVERHEAD + row_bytes(only(self._schema, [key.name for key in self._keys]))
        affordable = context.settings.gather_bytes // context.size // width
        return max(sorting.SAMPLES_PER_PIECE, min(max(wanted, _SAMPLES_PER_RANK), affordable))

    def _swap_samples(
        self, context: ExecutionContext, table: MaterializedTable, *, offers_rows: bool
    ) -> tuple[pl.DataFrame, list[pl.DataFrame] | None]:
        """A sample of all ranks' keys; and if each has offered its rows, those that came here.

        Rows go to rank 0 right behind the sample, which spares a small sort a round trip.
        """
        start = context.rank * movement.RANK_STRIDE
        sample = sample_keys(table, self._keys, self._count_samples(context, table), start)
        is_direct = context.size <= context.settings.exchanges.direct_ranks
        readers = range(context.size if is_direct else 1)
        received: list[list[pl.DataFrame]] = [[] for _ in range(context.size)]
        with context.sending(
            self._samples, lambda rank, rows: received[rank].append(rows), may_wait=True
        ) as send:
            send(sample, readers)
            if offers_rows:
                send(table.read(), [ROOT])
                send(sample.clear(), readers[1:])
        offered = [frames[1] for frames in received if len(frames) > 1]
        have_all_offered = len(offered) == context.size
        if context.rank in readers:
            samples = [frames[0] for frames in received]
            sample = pl.concat([each for each in samples if each.height] or samples[:1])
        if not is_direct:
            sample, have_all_offered = self._from_root(context, sample, have_all_offered)
        return sample, offered if have_all_offered else None

    def _from_root(
        self, context: ExecutionContext, sample: pl.DataFrame, have_all_offered: bool
    ) -> tuple[pl.DataFrame, bool]:
        """Among many ranks, only rank 0 gets all samples, and sends the others candidate bounds."""
        received: list[pl.DataFrame] = []
        with context.sending(
            self._bounds, lambda _, rows: received.append(rows), may_wait=True, to_all=True
        ) as send:
            if context.is_root:
                pieces = -(-sample.height // (context.size * sorting.SAMPLES_PER_PIECE))
                count = context.size * pieces * _BOUNDS_PER_PIECE
                send(thinned(sample, self._keys, count), range(context.size))
                if have_all_offered:
                    send(sample.clear(), range(context.size))
        return received[0], len(received) > 1


class Sorted(RangePartitioned):
    """The table is in the keys' order. A hot key spans several ranks, and few rows go to rank 0."""

    def __init__(
        self, keys: Sequence[SortKey], schema: Schema, *, stable: bool, keeps_order: bool = False
    ) -> None:
        super().__init__(keys, schema, keeps_order=keeps_order)
        self._stable = stable

    def _move(self, context: ExecutionContext, partition: Partition) -> Partition:
        partition, pieces = self._shuffle(context, partition, sorts=True)
        return sorting.sort_locally(
            context, partition, self._keys, stable=self._stable, ranges=pieces
        )


class SortedByPosition(RangePartitioned):
    """`InOriginalOrder` for rows whose positions may all belong to one rank. They stay spread."""

    def __init__(self) -> None:
        super().__init__([SortKey(movement.POSITION)], {movement.POSITION: pl.UInt64()})

    def is_met_by(self, partition: Partition) -> bool:
        return not partition.positions

    def _move(self, context: ExecutionContext, partition: Partition) -> Partition:
        return movement.sorted_by_position(context, super()._move(context, partition))
