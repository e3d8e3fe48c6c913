"""Runs a query on thread ranks with each strategy forced, and compares it with plain Polars."""

import math
import os
from dataclasses import replace

import polars as pl
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.collectives.algorithms.all_to_all import ExchangeOptions

# Small data would otherwise stay on rank 0 and take none of the paths that large data takes.
_SPREAD = {"spread_rows": 0, "replicated_bytes": 0, "eager_bytes": 0}
_SAMPLED = {
    **_SPREAD,
    "sampling_bytes": 0,
    "sample_rows": 8,
    "partial_aggregation_rows": 0,
    "reordering_gain": math.inf,
}
# Two hosts, a slow link between them, and the paths of large frames and of many ranks.
_NETWORK = ExchangeOptions((0, 1) * 128, direct_ranks=0, large_bytes=0, compression="always")
STRATEGIES = {
    "shuffle": {**_SPREAD, "join_strategy": "shuffle", "batch_rows": 1, "top_k_rows": 0},
    "all-gather": {**_SPREAD, "join_strategy": "all-gather"},
    "prune": {**_SPREAD, "join_strategy": "prune"},
    "bloom filter": {**_SAMPLED, "join_strategy": "prune", "exact_keys": 0},
    "hot keys": {**_SPREAD, "join_strategy": "shuffle", "hot_key_rows": 2, "batch_rows": 4},
    "sampled": _SAMPLED,
    "by range": {**_SAMPLED, "placement_slack": math.inf},
    "stealing": {**_SPREAD, "stealing_rows": 0},
    "probed": {**_SAMPLED, "stealing_rows": 0},
    "few groups": {**_SAMPLED, "window_totals_fraction": 1e9, "spread_groups_fraction": 1e9},
    "spill": {**_SPREAD, "always_spill": True},
    "by size": _SPREAD,
    # Some ranks' parts are small enough, and others not.
    "eager": {**_SAMPLED, "spread_rows": 2, "eager_bytes": 1 << 10},
    "shared scans": {**_SAMPLED, "sharing_gain": 0, "replicated_bytes": 1 << 22},
    "listed keys": {**_SAMPLED, "join_strategy": "prune", "eager_bytes": 1 << 21},
    "statistics": {**_SPREAD, "selection_rows": 1, "drawn_rows": 0, "stacked_reductions": 1},
    "network": {**_SPREAD, "exchanges": _NETWORK},
    "unforced": {},
    # The generated queries then give their second table as a plain frame.
    "replicated": {},
}
RANDOM_ORDER = {"stage_order_seed": 0, "concurrent_stages": 6, "concurrent_rows": 0}
# For a long check: every test's ranks start their ready stages in orders of their own.
_ALWAYS = RANDOM_ORDER if os.environ.get("SPMD_TEST_RANDOM_ORDER") else {}


# These show only on files.
ON_FILES = ("by range", "stealing", "probed", "shared scans", "listed keys", "few groups")


def forced_engine(comm, strategy="by size", settings=None, **options):
    engine = spmd.SPMDEngine(comm, **{"fallback": "raise", **options})
    engine._runner.settings = replace(
        engine._runner.settings, **_ALWAYS | STRATEGIES[strategy] | (settings or {})
    )
    return engine


def on_ranks(work, ranks=3, strategy="by size", settings=None, **options):
    """The results of `work(engine)`, by rank."""

    def run(comm):
        with forced_engine(comm, strategy, settings, **options) as engine:
            return work(engine)

    return spmd.run_threads(run, ranks)


def check(query, *tables, ordered=True, strategies=("shuffle", "all-gather"), **options):
    """Compare `query(*lazy_tables)` with plain Polars. A table is a list of each rank's rows."""
    expected = query(*(pl.concat(parts).lazy() for parts in tables)).collect()

    def work(engine):
        inputs = [engine.partitioned(parts[engine.rank]) for parts in tables]
        return query(*inputs).collect(engine=engine)

    for strategy in strategies:
        first, *others = on_ranks(work, len(tables[0]) if tables else 3, strategy, **options)
        assert_frame_equal(first, expected, check_row_order=ordered)
        for other in others:
            assert_frame_equal(other, first, check_exact=True)
    return expected


def cut(frame, *heights):
    """Parts of `frame` with these heights, and one more with the rest."""
    starts = [sum(heights[:rank]) for rank in range(len(heights) + 1)]
    return [frame.slice(at, n) for at, n in zip(starts, [*heights, None], strict=True)]
