"""Sources that cannot be partitioned, and that rank 0 reads alone."""

import math
import re

import polars as pl

from polars_spmd.common.dtypes import with_strings_for_categories
from polars_spmd.common.errors import CollectiveMismatchError, SPMDError
from polars_spmd.common.schemas import Schema, schema_of
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange.scatter import Scatter
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE

_REMEDY = "scan its path, or its bytes from file.read()"
_ADDS_UP = re.compile(r"(?:corr\w*|cov\w*|entropy|kurtosis|mean|prod\w*|skew|std|sum|var)\(")


class UnsplitSource(Fallback, Source):
    """A source that rank 0 reads, though only the columns and rows that the query needs.

    They are spread over the ranks as they arrive.
    """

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

    def declare(self, exchanges: Exchanges) -> None:
        if self.schema:
            self._scatter = Scatter(exchanges)
        else:
            super().declare(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        if context.size == 1 or not self.schema:
            return super().execute(context)
        whole = Partition(self.apply() if context.is_root else self.empty, math.inf, SINGLE)
        return self._scatter.run(context, whole, in_order=self.ordered)


class ArrowStream(UnsplitSource):
    """An Arrow stream. The other ranks read their own for a checksum, the only way to compare."""

    def declare(self, exchanges: Exchanges) -> None:
        super().declare(exchanges)
        self._checksums = exchanges.add(Kind.ALL_GATHER, "a checksum of each rank's own stream")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        partition = super().execute(context)
        if context.size == 1:
            return partition
        frames = [partition.frame, self.empty if context.is_root else self.apply()]
        sums = [context.collect(_checksum(each, self.schema)).item(0, "sum") for each in frames]
        partitions, streams = zip(*context.allgather(self._checksums, sums), strict=True)
        for rank, own in enumerate(streams):
            if rank != ROOT and own != sum(partitions) % 2**64:
                raise CollectiveMismatchError(
                    f"an Arrow stream has other rows on rank {rank} than on rank 0. If each "
                    "rank has rows of its own, use engine.partitioned(source)"
                )
        return partition


class OpenFileQuery(Fallback):
    """A query that scans an open file, of which Polars shows neither the steps nor the file.

    Every rank runs it for a checksum, the only way to compare their files. Rank 0's result counts.
    """

    def __init__(self, whole: Fallback, effect: str | None) -> None:
        """`effect` is what the query has that must not run on every rank."""
        super().__init__([], whole.schema, whole.label, whole.apply, whole.reason, hides_scans=True)
        self._effect = effect

    def declare(self, exchanges: Exchanges) -> None:
        self._checksums = exchanges.add(Kind.ALL_GATHER, "a checksum of each rank's own result")
        super().declare(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        if context.size == 1:
            return super().execute(context)
        if self._effect is not None:
            raise SPMDError(
                f"this query scans an open file and has {self._effect}, so ranks cannot check that "
                f"their files are equal without running that on each; {_REMEDY}"
            )
        # Sums round differently each time.
        rounds = _ADDS_UP.search(self.apply().explain(optimized=False)) is not None
        own = context.collect(_checksum(self.apply(), self.schema, rounds=rounds)).row(0)
        by_rank = context.allgather(self._checksums, own)
        for rank, theirs in enumerate(by_rank):
            if theirs != by_rank[ROOT]:
                raise CollectiveMismatchError(
                    f"this query scans an open file, and gives other rows on rank {rank} than on "
                    "rank 0. If each rank has a file of its own, use engine.partitioned(scan). If "
                    "the files are equal and the query picks rows at random or by an order that is "
                    f"not promised, {_REMEDY}"
                )
        return super().execute(context)


def _checksum(frame: pl.LazyFrame, schema: Schema, *, rounds: bool = False) -> pl.LazyFrame:
    """The count of rows and the sum of their hashes. `rounds` cuts Float64 short."""
    values = [
        column(name).cast(
            pl.Float32 if rounds and dtype == pl.Float64 else with_strings_for_categories(dtype)
        )
        for name, dtype in schema.items()
    ]
    return frame.select(pl.len(), sum=pl.struct(values).hash().sum() if values else 0)
