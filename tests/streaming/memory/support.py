"""Engines with little memory, or that act as if they had none."""

import contextlib
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.settings import Settings

ALWAYS_SPILL = {"always_spill": True, "spread_rows": 0}


def on_ranks(work, ranks=3, settings=None, **options):
    """The results of `work(engine)`, by rank. It must leave no memory or file in use."""

    def run(comm):
        with spmd.SPMDEngine(comm, **{"fallback": "raise", **options}) as engine:
            engine._runner.settings = replace(engine._runner.settings, **(settings or {}))
            result = work(engine)
            assert usage(engine).open_files == 0
            return result

    return spmd.run_threads(run, ranks)


def usage(engine):
    return engine._runner.pool.statistics()


def check(query, *tables, ordered=True, **options):
    """Compare with plain Polars, and return each rank's usage. A table is a list of parts."""
    expected = query(*(pl.concat(parts).lazy() for parts in tables)).collect()

    def work(engine):
        inputs = [engine.partitioned(parts[engine.rank]) for parts in tables]
        result = query(*inputs).collect(engine=engine)
        assert usage(engine).used == 0
        return result, usage(engine)

    results, usages = zip(*on_ranks(work, len(tables[0]), **options), strict=True)
    for result in results:
        assert_frame_equal(result, expected, check_row_order=ordered)
    return usages


def open_files(folder):
    """This process's descriptors of files in `folder`, as paths under /proc."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith(f"{folder}/"):
                found.append(f"/proc/self/fd/{name}")
    return found


def sales(rows, seed=0):
    """About 60 bytes a row."""
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "row": np.arange(rows),
            "key": random.integers(rows // 4, size=rows),
            "amount": random.integers(1000, size=rows),
        }
    ).with_columns(note=pl.format("a note about row {}", "row"))


def lone_context(budget, **settings):
    """For work that involves no other rank."""
    scope = SimpleNamespace(rank=0, size=1, on_failure=lambda callback: None)
    settings = Settings(**settings)
    workspace = Workspace(budget, always_spill=settings.always_spill)
    return ExecutionContext(scope, settings, pl.QueryOptFlags(), workspace)
