"""A runtime filter: one join side's keys, which drop rows that will find no partner."""

import threading
from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.partitioning import hash_keys
from polars_spmd.common.caching import cached_property
from polars_spmd.streaming.dsl.array_joins import join_frames
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

_KEEP = helper_name("keep")
_BIT = helper_name("bit")
# With one hash function, this lets one row in sixteen through by mistake.
_BITS_PER_KEY = 16
_MOST_BITS = (1 << 32) - 1


def seen_as_filtered(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Polars 2 sends a join side's range and Bloom filter into the scan of the other side only
    if it sees a filter on it. The real one has already run; this one keeps every row.
    """
    return rows.with_columns(pl.lit(True).alias(_KEEP)).filter(_KEEP).drop(_KEEP)


class RuntimeFilter:
    """The keys of a held table. They travel once, when other ranks' keys are first needed."""

    def __init__(
        self,
        context: ExecutionContext,
        exchange: Exchange,
        table: Partition,
        keys: TypedKeys,
        *,
        values: float,
        width: float,
        nulls_equal: bool,
    ) -> None:
        """Each key comes with the type in which it is compared.

        Together they have about so many `values`, each of `width` bytes at most.
        """
        self._context = context
        self._exchange = exchange
        self._table = table
        self._names = [name for name, _ in keys]
        self._dtypes = [dtype for _, dtype in keys]
        self._values = values
        self._width = width
        self._nulls_equal = nulls_equal
        # Stages that run together may apply it. The first fetches the keys, and the others wait.
        self._fetching = threading.Lock()

    def applied_to(
        self, partition: Partition, names: Sequence[str], *, in_order: bool
    ) -> Partition:
        """Collective. Keeps every row whose `names` are among the keys, and few others."""
        context, settings = self._context, self._context.settings
        key_bytes = self._values * self._width
        ours, theirs = self._typed(self._names), self._typed(names)
        if self._table.partitioning.matches(ours, partition.partitioning, theirs):
            if key_bytes > settings.gather_bytes * self._context.size:
                return partition
            return self._matching(partition, names, self._own_keys, in_order=in_order)
        if self._values <= settings.exact_keys and key_bytes <= settings.gather_bytes:
            with self._fetching:
                keys = self._all_keys
            return self._matching(partition, names, keys, in_order=in_order)
        # It takes a byte for each bit while it is built, and cuDF cannot look bits up.
        if self._bit_count > settings.gather_bytes or context.on_gpu:
            return partition
        with self._fetching:
            bits = self._bloom_filter
        is_set = self._bit(names).map_batches(bits.gather, pl.Boolean, is_elementwise=True)
        return partition.then(partition.frame.filter(is_set))

    def _matching(
        self, partition: Partition, names: Sequence[str], keys: Partition, *, in_order: bool
    ) -> Partition:
        def step(frame: pl.LazyFrame) -> pl.LazyFrame:
            return join_frames(
                frame,
                seen_as_filtered(keys.frame),
                left_on=[column(name) for name in names],
                right_on=[column(name) for name in self._names],
                how="semi",
                nulls_equal=self._nulls_equal,
                maintain_order="left" if in_order else "none",
            )

        # Keys that would fill a GPU are left to the join, which can take some of them at a time.
        if not self._context.has_room(keys, keys):
            return partition
        return self._context.in_parts(partition, step, beside=keys)

    @property
    def _own_keys(self) -> Partition:
        keys = [*map(column, dict.fromkeys(self._names))]
        return self._context.in_parts(self._table, lambda frame: frame.select(keys))

    @cached_property
    def _all_keys(self) -> Partition:
        return self._table.then(self._replicated(self._own_keys))

    @property
    def _bit_count(self) -> int:
        return min(int(max(self._values, 1) * _BITS_PER_KEY), _MOST_BITS)

    def _bit(self, names: Sequence[str]) -> pl.Expr:
        return hash_keys(*typed_keys(self._typed(names))) % pl.lit(self._bit_count, pl.UInt32)

    def _typed(self, names: Sequence[str]) -> TypedKeys:
        return list(zip(names, self._dtypes, strict=True))

    @cached_property
    def _bloom_filter(self) -> pl.Series:
        # The positions of the set bits travel: each rank's own bits would be as long as all.
        own = self._table.frame.select(self._bit(self._names).alias(_BIT))
        positions = self._replicated(self._table.then(own))
        bits = np.zeros(self._bit_count, dtype=bool)
        for batch in self._context.batches(positions):
            bits[batch[_BIT].to_numpy()] = True
        return pl.Series(bits)

    def _replicated(self, own: Partition) -> MaterializedTable:
        if self._values * 2 < self._table.estimated_rows:
            own = self._context.in_parts(own, lambda keys: keys.unique())
        return movement.replicate(self._context, self._exchange, own)
