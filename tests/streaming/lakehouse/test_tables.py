"""Delta and Iceberg tables get one commit, from rank 0."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.sinks.support import TABLE, failing_on, iceberg_catalog, spread
from tests.support.ranks import on_ranks

WRITES_DELTA_ITSELF = not pl.__version__.startswith("1.")


def test_iceberg(tmp_path):
    catalog = iceberg_catalog(tmp_path)

    def work(engine):
        table = catalog.load_table("space.table")
        with pytest.raises(pl.exceptions.InvalidOperationError, match="rank 2"):
            failing_on(2, engine).sink_iceberg(table, mode="append", engine=engine)
        return spread(engine).sink_iceberg(table, mode="append", engine=engine).item()

    results = on_ranks(work)
    table = catalog.load_table("space.table")
    assert results == [table.metadata_location] * 3
    assert len(table.snapshots()) == 1
    assert_frame_equal(pl.scan_iceberg(table).collect(), TABLE)


@pytest.mark.skipif(not WRITES_DELTA_ITSELF, reason="Polars 1 leaves every write to deltalake")
def test_delta(tmp_path):
    deltalake = pytest.importorskip("deltalake")

    def work(engine):
        spread(engine).sink_delta(tmp_path, engine=engine)
        with pytest.raises(pl.exceptions.InvalidOperationError, match="rank 2"):
            failing_on(2, engine).sink_delta(tmp_path, mode="overwrite", engine=engine)
        spread(engine).sink_delta(tmp_path, mode="append", engine=engine)

    on_ranks(work)
    assert deltalake.DeltaTable(tmp_path).version() == 1
    found = pl.read_delta(str(tmp_path))
    assert_frame_equal(found, pl.concat([TABLE, TABLE]), check_row_order=False)


def test_a_write_that_deltalake_would_make_on_every_rank_is_refused(tmp_path):
    pytest.importorskip("deltalake")

    def work(engine):
        TABLE.lazy().sink_delta(tmp_path, delta_write_options={"name": "table"}, engine=engine)

    with pytest.raises(spmd.SPMDError, match="write_delta on rank 0"):
        on_ranks(work)
    assert not any(tmp_path.iterdir())
    on_ranks(work, 1)
    assert_frame_equal(pl.read_delta(str(tmp_path)), TABLE, check_row_order=False)
