"""Runs queries on one set of thread ranks, and says how their outcomes differ from Polars'."""

import contextlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from tests.differential.comparison import difference
from tests.differential.frames import ORDERED, Order
from tests.differential.query import POLARS_ERRORS
from tests.ranks import ON_FILES, cut, on_ranks

QueryFunction = Callable[..., pl.LazyFrame]
Outcome = pl.DataFrame | BaseException


@dataclass(frozen=True)
class Cluster:
    strategy: str
    local_engine: str
    # For each table, the heights of all ranks' parts but the last.
    splits: Sequence[Sequence[int]]
    # A lazy part hides its size from the planner, and is streamed as large tables are.
    lazy_parts: bool

    def files(self, tables: Sequence[pl.DataFrame]) -> list[bytes | None]:
        """For each table, the Parquet file that ranks scan in place of its parts, if any."""
        return [_as_parquet(table) if self.strategy in ON_FILES else None for table in tables]

    def run(
        self, queries: Sequence[QueryFunction], tables: Sequence[pl.DataFrame]
    ) -> list[Sequence[Outcome]]:
        """For each query, its outcome on each rank."""

        files = self.files(tables)

        def work(engine):
            pairs = zip(tables, self.splits, strict=True)
            parts = [cut(table, *heights)[engine.rank] for table, heights in pairs]
            inputs = [engine.partitioned(p.lazy() if self.lazy_parts else p) for p in parts]
            inputs = [
                spread if file is None else pl.scan_parquet(file)
                for spread, file in zip(inputs, files, strict=True)
            ]
            return [outcome(query, inputs, engine=engine) for query in queries]

        ranks = len(self.splits[0]) + 1
        by_rank = on_ranks(work, ranks, self.strategy, local_engine=self.local_engine)
        return list(zip(*by_rank, strict=True))


def _as_parquet(table: pl.DataFrame) -> bytes | None:
    """In a few row groups; or nothing, for a table that Parquet would change."""
    file = io.BytesIO()
    with contextlib.suppress(*POLARS_ERRORS):
        table.write_parquet(file, row_group_size=max(2, table.height // 6))
        if not difference(pl.read_parquet(file.getvalue()), table, ORDERED):
            return file.getvalue()
    return None


def outcome(query: QueryFunction, inputs: Sequence[pl.LazyFrame], **options) -> Outcome:
    try:
        return query(*inputs).collect(**options)
    except POLARS_ERRORS as error:
        return error


def fault(outcomes: Sequence[Outcome], expected: Outcome, order: Order) -> str | None:
    """The first must be as expected, and the others must be the same as the first."""
    for rank, actual in enumerate(outcomes):
        if isinstance(expected, BaseException):
            if type(actual) is not type(expected):
                return f"rank {rank} does not raise {expected!r}, but gives {actual!r}"
        elif isinstance(actual, BaseException):
            return f"rank {rank} raises {actual!r}"
        elif rank == 0:
            if found := difference(actual, expected, order):
                return found
        elif found := difference(actual, outcomes[0], ORDERED):
            return f"rank {rank} differs from rank 0: {found}"
    return None


def check(
    query: QueryFunction, tables: Sequence[pl.DataFrame], cluster: Cluster, order: Order
) -> None:
    """What the script of a failure calls."""
    expected = outcome(query, [table.lazy() for table in tables], engine="in-memory")
    (outcomes,) = cluster.run([query], tables)
    if found := fault(outcomes, expected, order):
        cause = outcomes[0] if isinstance(outcomes[0], BaseException) else None
        raise AssertionError(f"{found}\nexpected: {expected}\nactual: {outcomes[0]}") from cause
