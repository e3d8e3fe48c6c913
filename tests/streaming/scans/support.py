"""Compares scans with plain Polars, and shows how their rows are divided."""

import polars as pl
from polars.testing import assert_frame_equal

from polars_spmd.streaming.runtime.context import ExecutionContext
from tests.support.ranks import on_ranks


def table(rows, first=0):
    number = pl.int_range(first, first + rows)
    return pl.select(id=number, name=pl.format("n{}", number % 7), price=number / 4)


def shares(query, ranks=3, strategy="by size", **options):
    """Each rank's rows of `query`, after checking that together they are plain Polars' answer."""
    parts = on_ranks(lambda engine: engine.collect_local(query), ranks, strategy, **options)
    assert_frame_equal(pl.concat(parts), query.collect(), check_exact=True)
    return parts


def heights(query, ranks=3, strategy="by size", **options):
    return [part.height for part in shares(query, ranks, strategy, **options)]


def assert_spread(query, ranks=3):
    assert all(heights(query, ranks))


def fragment_of_each_rank(query, monkeypatch, ranks=2, strategy="unforced"):
    """Polars' optimised plan of the first fragment that each rank runs."""
    plans = {}
    stream = ExecutionContext.stream

    def record(context, share, *args, **options):
        plans.setdefault(context.rank, share.frame.explain(engine="streaming"))
        stream(context, share, *args, **options)

    monkeypatch.setattr(ExecutionContext, "stream", record)
    shares(query, ranks, strategy)
    return [plans[rank] for rank in range(ranks)]
