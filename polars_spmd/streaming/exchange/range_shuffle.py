"""Moves rows so that each rank holds a range of their keys."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from polars_spmd.common.schemas import Schema, only, row_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.tables import MemoryTable, Table, joined
from polars_spmd.streaming.out_of_core.key_ranges import Ranges, SortKey, rows_sampled, sample_keys
from polars_spmd.streaming.out_of_core.range_store import RangeStore
from polars_spmd.streaming.out_of_core.sorting import (
    SAMPLES_PER_PIECE,
    count_pieces,
    sort_locally,
    sort_ranges,
)
from polars_spmd.streaming.runtime.context import ROOT, Runtime, stored
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Share

__all__ = ["RangeShuffle", "SortKey"]

_SAMPLES_PER_RANK = 1024
# Bytes of a sample's position and weight.
_SAMPLE_OVERHEAD = 16
# A sort of fewer rows than this many times `spread_rows` is quicker on one rank.
_GATHERED_SORT = 12
_GATHERED_BYTES = 32 << 20


class RangeShuffle:
    """Gives each rank a range of the keys, in rank order. Equal keys stay in table order."""

    def __init__(self, keys: Sequence[SortKey], schema: Schema, exchanges: Exchanges) -> None:
        self._keys = keys
        self._schema = schema
        self._samples = exchanges.add(Kind.ALL_GATHER, "samples of the keys")
        self._ranges = exchanges.add(Kind.RANGE_SHUFFLE, f"rows by {listed(keys)}")

    def run(self, runtime: Runtime, share: Share) -> Share:
        """Equal keys meet on one rank. The result is held."""
        return self._move(runtime, share, sorts=False)[0]

    def sort(self, runtime: Runtime, share: Share, *, stable: bool) -> Share:
        """The table in order. A hot key spans several ranks, and few rows all go to rank 0."""
        share, pieces = self._move(runtime, share, sorts=True)
        if pieces:
            return sort_ranges(runtime, share, pieces, self._keys, stable=stable)
        return sort_locally(runtime, share, self._keys, stable=stable)

    def _move(self, runtime: Runtime, share: Share, *, sorts: bool) -> tuple[Share, list[Table]]:
        """The new share; and if it was divided into ranges on its way to disk, those."""
        table = runtime.table(share)
        share = stored(share, table)
        if runtime.size == 1:
            return replace(share, estimated_rows=table.height), []
        few_rows = _GATHERED_SORT * runtime.settings.spread_rows if sorts else 0
        few_bytes = min(_GATHERED_BYTES, runtime.settings.gather_bytes) // runtime.size
        is_small = table.height * runtime.size < few_rows and table.bytes < few_bytes
        samples, offered = self._swap_samples(runtime, table, offers_rows=is_small)
        sample = pl.concat(samples)
        total = rows_sampled(sample)
        share = replace(share, estimated_rows=total)
        if not total:
            return share, []
        if offered is not None:
            rows = joined([each for each in offered if each.height] or [table.read().clear()])
            return movement.received(MemoryTable(rows), total, on_root=True, kept=share.kept), []
        if total < few_rows:
            return replace(movement.gather(runtime, self._ranges, share), kept=share.kept), []

        def pieces_of_all_ranks() -> Ranges:
            height = total // runtime.size
            width = table.bytes // table.height if table.height else row_bytes(self._schema)
            count = runtime.size * count_pieces(runtime, height, height * width)
            return Ranges(sample, self._keys, count, splits_ties=False)

        store = RangeStore(runtime.workspace, runtime.size, pieces_of_all_ranks) if sorts else None
        start = runtime.rank * movement.RANK_STRIDE
        ranks_of = Ranges(sample, self._keys, runtime.size, splits_ties=sorts, start=start)
        share = movement.scatter(runtime, self._ranges, share, ranks_of, in_order=True, into=store)
        return share, store.pieces if store else []

    def _count_samples(self, runtime: Runtime, table: Table) -> int:
        wanted = SAMPLES_PER_PIECE * count_pieces(runtime, table.height, table.bytes)
        # Every rank holds the samples of all.
        width = _SAMPLE_OVERHEAD + row_bytes(only(self._schema, [key.name for key in self._keys]))
        affordable = runtime.settings.gather_bytes // runtime.size // width
        return max(SAMPLES_PER_PIECE, min(max(wanted, _SAMPLES_PER_RANK), affordable))

    def _swap_samples(
        self, runtime: Runtime, table: Table, *, offers_rows: bool
    ) -> tuple[list[pl.DataFrame], list[pl.DataFrame] | None]:
        """All ranks' samples; and if every rank has offered its rows, those that came here.

        Rows go to rank 0 right behind the sample, which spares a small sort a round trip.
        """
        start = runtime.rank * movement.RANK_STRIDE
        sample = sample_keys(table, self._keys, self._count_samples(runtime, table), start)
        received: list[list[pl.DataFrame]] = [[] for _ in range(runtime.size)]
        with runtime.sending(
            self._samples, lambda rank, rows: received[rank].append(rows), may_wait=True
        ) as send:
            send(sample, range(runtime.size))
            if offers_rows:
                send(table.read(), [ROOT])
                send(sample.clear(), range(1, runtime.size))
        offered = [frames[1] for frames in received if len(frames) > 1]
        samples = [frames[0] for frames in received]
        filled = [each for each in samples if each.height] or samples[:1]
        return filled, offered if len(offered) == runtime.size else None
