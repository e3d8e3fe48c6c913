import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.testing import assert_matches_polars

pytestmark = pytest.mark.spmd(ranks=[1, 3])


def own_rows(engine):
    return pl.DataFrame({"k": [1, 2], "v": [engine.rank, 10 + engine.rank]})


def spoil(engine, change):
    collect = engine.collect
    engine.collect = lambda *args, **options: change(collect(*args, **options))


def test_every_kind_of_table_is_given_to_plain_polars_whole(spmd_engine):
    eager = spmd_engine.partitioned(own_rows(spmd_engine))
    lazy = spmd_engine.partitioned(own_rows(spmd_engine).lazy().filter(pl.col("k") == 1))
    executed = eager.with_columns(pl.col("v") * 2).execute(engine=spmd_engine).lazy()
    plain = pl.LazyFrame({"k": [7], "v": [7]})
    tables = pl.concat([eager, lazy, executed, plain, eager])
    assert_matches_polars(tables.filter(pl.col("v") > 0).select("v").head(12), spmd_engine)
    assert_matches_polars(plain, spmd_engine)


@pytest.mark.parametrize(
    ("change", "opt_out"),
    [
        (pl.DataFrame.reverse, {"check_row_order": False}),
        (lambda rows: rows.cast(pl.Int32), {"check_dtypes": False}),
    ],
)
def test_order_and_dtypes_are_checked_unless_the_test_opts_out(spmd_engine, change, opt_out):
    query = spmd_engine.partitioned(own_rows(spmd_engine))
    spoil(spmd_engine, change)
    with pytest.raises(AssertionError, match="differs from that of plain Polars"):
        assert_matches_polars(query, spmd_engine)
    assert_matches_polars(query, spmd_engine, **opt_out)


@pytest.mark.spmd(3)
def test_a_result_that_differs_on_one_rank_fails_on_all(spmd_engine):
    query = spmd_engine.partitioned(own_rows(spmd_engine))
    if spmd_engine.rank == 2:
        spoil(spmd_engine, pl.DataFrame.reverse)
    with pytest.raises(AssertionError, match="the result on rank 2"):
        assert_matches_polars(query, spmd_engine, check_row_order=False)


def test_a_query_that_cannot_be_serialised_is_compared_too(spmd_comm, tmp_path):
    path = tmp_path / f"{spmd_comm.rank}.csv"
    path.write_text("a\n1\n2\n")
    with spmd.SPMDEngine(spmd_comm, fallback="silent") as engine, path.open("rb") as file:
        assert_matches_polars(pl.scan_csv(file).sum(), engine)
