"""Runs queries on one set of thread ranks, and says how their outcomes differ from Polars'."""

import contextlib
import io
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from tests.integration.differential.comparison import difference
from tests.integration.differential.files import Files
from tests.integration.differential.frames import ORDERED, Order
from tests.integration.differential.paths import noting_paths
from tests.integration.differential.query import POLARS_ERRORS
from tests.support.ranks import ON_FILES, cut, on_ranks

QueryFunction = Callable[..., pl.LazyFrame]
Outcome = pl.DataFrame | BaseException
# Rows for the ranks to divide, or a scan.
Input = pl.DataFrame | pl.LazyFrame


@dataclass(frozen=True)
class Run:
    """What one query did."""

    # By rank.
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    paths: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Cluster:
    strategy: str
    local_engine: str
    # For each table, the heights of all ranks' parts but the last.
    splits: Sequence[Sequence[int]]
    # A lazy part hides its size from the planner, and is streamed as large tables are.
    lazy_parts: bool
    # In place of the strategy's own.
    settings: dict | None = None
    fallback: str = "raise"

    def inputs(self, tables: Sequence[pl.DataFrame]) -> list[Input]:
        """Small tables, as scans of Parquet buffers if the strategy shows only on those."""
        if self.strategy == "replicated":
            return [tables[0], *(table.lazy() for table in tables[1:])]
        return [_as_scan(table) if self.strategy in ON_FILES else table for table in tables]

    def run(self, queries: Sequence[QueryFunction], inputs: Sequence[Input]) -> list[Run]:
        runs = [Run() for _ in queries]
        current = runs[:1]
        ranks = len(self.splits[0]) + 1
        # So that a path is not noted for the query before.
        together = threading.Barrier(ranks)

        def spread(engine, table: Input, heights: Sequence[int]) -> pl.LazyFrame:
            if isinstance(table, pl.LazyFrame):
                return table.clone()
            part = cut(table, *heights)[engine.rank]
            return engine.partitioned(part.lazy() if self.lazy_parts else part)

        def work(engine):
            tables = [spread(engine, *each) for each in zip(inputs, self.splits, strict=True)]
            for query, run in zip(queries, runs, strict=True):
                together.wait()
                current[0] = run
                with engine.as_default():
                    run.outcomes[engine.rank] = outcome(query, tables)

        options = {"local_engine": self.local_engine, "fallback": self.fallback}
        with noting_paths(lambda path: current[0].paths.add(path)):
            on_ranks(work, ranks, self.strategy, self.settings, progress=False, **options)
        return runs


def _as_scan(table: pl.DataFrame) -> Input:
    """Of a few row groups. A table that Parquet would change stays as it is."""
    file = io.BytesIO()
    with contextlib.suppress(*POLARS_ERRORS):
        table.write_parquet(file, row_group_size=max(2, table.height // 6))
        if not difference(pl.read_parquet(file.getvalue()), table, ORDERED):
            return pl.scan_parquet(file.getvalue())
    return table


def outcome(query: QueryFunction, inputs: Sequence[Input], **options) -> Outcome:
    try:
        return query(*(each.lazy() for each in inputs)).collect(**options)
    except POLARS_ERRORS as error:
        return error


def fault(outcomes: dict[int, Outcome], expected: Outcome, order: Order) -> str | None:
    """Rank 0's must be as expected, and the others must be the same as that."""
    for rank, actual in sorted(outcomes.items()):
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
    query: QueryFunction, tables: Sequence[pl.DataFrame | Files], cluster: Cluster, order: Order
) -> None:
    """What the script of a failure calls."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(tables[0], Files):
            inputs = [each.write(Path(folder, str(at))) for at, each in enumerate(tables)]
        else:
            inputs = cluster.inputs(tables)
        expected = outcome(query, inputs, engine="in-memory")
        (run,) = cluster.run([query], inputs)
    if found := fault(run.outcomes, expected, order):
        actual = run.outcomes[0]
        cause = actual if isinstance(actual, BaseException) else None
        raise AssertionError(f"{found}\nexpected: {expected}\nactual: {actual}") from cause
