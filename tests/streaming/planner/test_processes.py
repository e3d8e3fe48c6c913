"""Ranks that are processes order their sets differently, and must still plan alike."""

from tests.support.mpi_launch import run_script

SCRIPT = """
    from datetime import datetime

    import polars as pl
    from polars.testing import assert_frame_equal

    import polars_spmd as spmd
    from tests.streaming.operators.catalogue import DISTRIBUTED, TABLE
    from tests.support.ranks import forced_engine

    names = set("abcdefg")
    wide = pl.LazyFrame({name: [1.0, None, 3.0, 3.0] for name in sorted(names)}).with_row_index()
    FROM_SETS = [
        wide.cast(dict.fromkeys(names, pl.Int8)),
        wide.cast({pl.Float64: pl.Int8, pl.UInt32: pl.Int64}),
        wide.update(wide.reverse()),
        wide.update(wide.tail(2), on="index", include_nulls=True),
        wide.unique(names, maintain_order=True),
        wide.drop_nulls(names).drop_nans(names),
        wide.drop(names),
        wide.sql("SELECT * FROM self NATURAL JOIN (SELECT * FROM self) AS b ORDER BY index"),
        TABLE.lazy().select(pl.col(datetime), pl.col(int), pl.col(float)),
        TABLE.lazy().filter(pl.col("k").is_in(names)),
    ]
    examples = [query(TABLE.lazy()) for queries in DISTRIBUTED.values() for query in queries]
    with forced_engine(spmd.world()) as engine:
        for query in FROM_SETS + examples:
            assert_frame_equal(query.collect(engine=engine), query.collect())
"""


def test_every_operator_on_mpi_ranks(pytestconfig):
    environment = {"PYTHONHASHSEED": "random", "PYTHONPATH": str(pytestconfig.rootpath)}
    run_script(SCRIPT, ranks=3, env=environment, timeout=110)
