"""A query that scans an open file. Polars shows neither its steps nor the file."""

import re

import polars as pl

from polars_spmd.common.dtypes import with_strings_for_categories
from polars_spmd.common.errors import CollectiveMismatchError, SPMDError
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_REMEDY = "scan its path, or its bytes from file.read()"
_ADDS_UP = re.compile(r"(?:corr\w*|cov\w*|entropy|kurtosis|mean|prod\w*|skew|std|sum|var)\(")


class OpenFileQuery(Fallback):
    """Every rank runs it for a checksum, the only way to compare their files; rank 0's counts."""

    def __init__(self, whole: Fallback, effect: str | None) -> None:
        """`effect` is what the query has that must not run on every rank."""
        super().__init__([], whole.schema, whole.label, whole.apply, whole.reason, hides_scans=True)
        self._effect = effect

    def declare(self, exchanges: Exchanges) -> None:
        self._checksums = exchanges.add(Kind.ALL_GATHER, "a checksum of each rank's own result")
        super().declare(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        if context.size > 1:
            if self._effect is not None:
                raise _uncheckable(self._effect)
            # Sums round differently each time.
            rounds = _ADDS_UP.search(self.apply().explain(optimized=False)) is not None
            own = context.collect(checksum(self.apply(), self.schema, rounds=rounds)).row(0)
            by_rank = context.allgather(self._checksums, own)
            for rank, theirs in enumerate(by_rank):
                if theirs != by_rank[ROOT]:
                    raise _other_rows(rank)
        return super().execute(context)


def checksum(frame: pl.LazyFrame, schema: Schema, *, rounds: bool = False) -> pl.LazyFrame:
    """The count of rows and the sum of their hashes. `rounds` cuts Float64 short."""
    values = [
        column(name).cast(
            pl.Float32 if rounds and dtype == pl.Float64 else with_strings_for_categories(dtype)
        )
        for name, dtype in schema.items()
    ]
    return frame.select(pl.len(), sum=pl.struct(values).hash().sum() if values else 0)


def _uncheckable(what: str) -> SPMDError:
    return SPMDError(
        f"this query scans an open file and has {what}, so ranks cannot check that their files "
        f"are equal without running that on each; {_REMEDY}"
    )


def _other_rows(rank: int) -> CollectiveMismatchError:
    return CollectiveMismatchError(
        f"this query scans an open file, and gives other rows on rank {rank} than on rank 0. If "
        "each rank has a file of its own, use engine.partitioned(scan). If the files are equal "
        f"and the query picks rows at random or by an order that is not promised, {_REMEDY}"
    )
