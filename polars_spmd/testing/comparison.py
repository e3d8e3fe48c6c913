"""Compares what the engine returns with what plain Polars returns."""

from typing import Any

import polars as pl
from polars.testing import assert_frame_equal

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.scopes import collective_id_scope
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.streaming.dsl.fingerprint import spread_table_in
from polars_spmd.streaming.dsl.references import References, referenced
from polars_spmd.streaming.translate.sources import source_key


def assert_matches_polars(lf: pl.LazyFrame, engine: SPMDEngine, **options: Any) -> None:
    """Assert that `engine` gives every rank the result that plain Polars gives.

    Every rank calls it, and it returns on all or raises on all. Plain Polars runs on rank 0, with
    all ranks' rows in place of each `partitioned` or `execute` table.

    Args:
        lf: The query.
        engine: The engine to check.
        options: As for `polars.testing.assert_frame_equal`. Order and dtypes are checked unless
            `check_row_order=False` or `check_dtypes=False` is given.
    """
    __tracebackhide__ = True
    comm = engine.comm
    # The scope carries rank 0's AssertionError to the ranks that wait at the barrier.
    with collective_id_scope(comm):
        results = comm.gather(lf.collect(engine=engine))
        expected = _plain_result(lf, comm)
        if results is not None and expected is not None:
            _compare(results, expected, options)
        comm.barrier()


def _plain_result(lf: pl.LazyFrame, comm: Communicator) -> pl.DataFrame | None:
    """Collective. Only rank 0 gets the result."""
    references = References()
    try:
        encoded = references.serialize(lf)
    except pl.exceptions.ComputeError:  # It reads an open file, say, and is run as it is.
        encoded = b""
    found = {key: spread_table_in(target) for key, target in referenced(encoded).items()}
    tables = {key: table for key, table in found.items() if table is not None}
    for key, table in tables.items():
        if parts := comm.gather(table.own_rows().collect(engine="in-memory")):
            encoded = encoded.replace(key, source_key(references, pl.concat(parts).lazy()))
    if comm.rank != 0:
        return None
    return (pl.LazyFrame.deserialize(encoded) if tables else lf).collect(engine="in-memory")


def _compare(results: list[pl.DataFrame], expected: pl.DataFrame, options: dict[str, Any]) -> None:
    __tracebackhide__ = True
    claim = "the engine's result (left) differs from that of plain Polars (right)"
    try:
        assert_frame_equal(results[0], expected, **options)
        for rank, result in enumerate(results[1:], 1):
            claim = f"the result on rank {rank} (left) differs from that on rank 0 (right)"
            assert_frame_equal(result, results[0], check_exact=True)
    except AssertionError as difference:
        raise AssertionError(f"{claim}: {difference}") from None
