"""Sources that only one rank can read."""

import polars as pl

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.schemas import schema_of
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.open_files import checksum


class UnsplitSource(Fallback, Source):
    """Rank 0 reads it, though only the columns and rows that the query needs."""

    repeatable = False

    def __init__(self, source: pl.LazyFrame, label: str, reason: str) -> None:
        super().__init__([], schema_of(source), label, lambda: source, reason, hides_scans=True)

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        frame = super().apply()
        if self.row_limit is not None:
            frame = frame.head(self.row_limit)
        if self.conditions:
            frame = frame.filter(*(condition.polars for condition in self.conditions))
        return self.selected(frame)


class ArrowStream(UnsplitSource):
    """The other ranks read their own for a checksum, the only way to compare them."""

    def declare(self, exchanges: Exchanges) -> None:
        super().declare(exchanges)
        self._checksums = exchanges.add(Kind.ALL_GATHER, "a checksum of each rank's own stream")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        partition = super().execute(context)
        if context.size == 1:
            return partition
        frames = [partition.frame, self.empty if context.is_root else self.apply()]
        sums = [context.collect(checksum(each, self.schema)).item(0, "sum") for each in frames]
        partitions, streams = zip(*context.allgather(self._checksums, sums), strict=True)
        for rank, own in enumerate(streams):
            if rank != ROOT and own != sum(partitions) % 2**64:
                raise CollectiveMismatchError(
                    f"an Arrow stream has other rows on rank {rank} than on rank 0. If each "
                    "rank has rows of its own, use engine.partitioned(source)"
                )
        return partition
