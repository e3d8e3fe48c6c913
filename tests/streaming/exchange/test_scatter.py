"""The rows of a source that rank 0 reads are spread as they arrive."""

import threading

import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.runtime.intake import Intake
from tests.streaming.scans.support import heights, table
from tests.support.ranks import on_ranks


def source_of(batches):
    def read(columns, _predicate, _limit, _size):
        for batch in batches():
            yield batch.select(columns or pl.all())

    return register_io_source(spmd.rank_local(read), schema=table(0).schema)


@pytest.mark.parametrize("strategy", ["by size", "spill"])
@pytest.mark.parametrize(("rows", "batch_rows"), [(0, 4), (3, 4), (5, 1), (5, 4), (101, 16)])
def test_ranks_get_equal_shares_in_the_order_of_the_source(rows, batch_rows, strategy):
    source = source_of(lambda: table(rows).iter_slices(7))
    for ranks in (2, 7):
        shares = heights(
            source, ranks, strategy, settings={"batch_rows": batch_rows}, fallback="silent"
        )
        assert max(shares) - min(shares) <= 1


def test_a_small_table_stays_on_rank_0():
    assert heights(source_of(lambda: [table(1)]), 3, "unforced", fallback="silent") == [1, 0, 0]


def test_rows_leave_rank_0_before_the_source_ends(monkeypatch):
    has_arrived, deliver = threading.Event(), Intake.deliver

    def noting(self, source, batch):
        deliver(self, source, batch)
        stores.add(id(self))
        if len(stores) == 3:
            has_arrived.set()

    def batches():
        for number in range(400):
            if has_arrived.wait(30 if number == 399 else 0):
                return
            yield table(50_000)
        raise AssertionError("rank 0 has kept all rows")

    stores = set()
    monkeypatch.setattr(Intake, "deliver", noting)
    query = source_of(batches).select(pl.col("id").n_unique())
    answers = on_ranks(lambda engine: query.collect(engine=engine).item(), fallback="silent")
    assert answers == [50_000] * 3


def test_rows_move_once_if_their_order_does_not_matter():
    source = source_of(lambda: [table(90)])
    totals = source.group_by("name").agg(pl.col("id").sum())

    def work(engine):
        moves = []
        for query in (totals, source):
            assert_frame_equal(query.collect(engine=engine), query.collect(), check_row_order=False)
            steps = engine.profiles().filter(pl.col("rank") == engine.rank)
            moves.append(steps["description"].str.contains("row order").sum())
        return moves

    assert on_ranks(work, settings={"batch_rows": 10}, fallback="silent") == [[0, 1]] * 3


def test_a_table_beyond_the_memory_limit(tmp_path):
    source = source_of(lambda: (table(50_000, 50_000 * each) for each in range(20)))

    def work(engine):
        source.sink_parquet(tmp_path / "all.parquet", engine=engine)
        steps = engine.profiles().filter(pl.col("rank") == engine.rank)
        return steps.filter(pl.col("description").str.contains("as they are read")).row(
            0, named=True
        )

    for step in on_ranks(work, 2, memory_limit="16MiB", fallback="silent"):
        assert step["rows"] == pytest.approx(500_000, abs=100)
        assert step["spilled_bytes"] > 0
    assert_frame_equal(pl.read_parquet(tmp_path / "all.parquet"), table(1_000_000))
