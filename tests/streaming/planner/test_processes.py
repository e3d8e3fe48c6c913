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


def test_functions_that_compare_a_categoricals_codes_give_all_ranks_one_answer():
    script = """
        import polars as pl
        import polars_spmd as spmd

        with spmd.SPMDEngine(fallback="silent") as engine:
            met = pl.Series(["a", "b"][:: 1 - 2 * engine.rank], dtype=pl.Categorical)
            row = pl.DataFrame({"k": 0, "s": "a", "t": "b"})
            row = row.with_columns(pl.col("s", "t").cast(pl.Categorical))
            both = pl.concat_list("s", "t").list
            across = [pl.max_horizontal("s", "t"), pl.min_horizontal("s", "t")]
            for value in [*across, both.max(), both.min()]:
                (expected,) = engine.comm.broadcast(row.select(value.cast(pl.String))).row(0)
                small, large = (pl.concat([row] * n).lazy().select("k", m=value) for n in (1, 9000))
                joined = pl.LazyFrame({"k": [0] * 9000}).join(small, on="k")
                for query, rows in [(small, 1), (large, 9000), (joined, 9000)]:
                    assert query.collect(engine=engine)["m"].to_list() == [expected] * rows
            s = pl.col("s")
            table = pl.select(i=pl.int_range(9000), k=pl.int_range(9000) % 20)
            text = (pl.col("i") // 20 % 2).replace_strict({0: "a", 1: "b"})
            table = table.with_columns(s=text.cast(pl.Categorical)).lazy()
            running = [s.cum_max(), s.cum_min()] * pl.__version__.startswith("1.")
            for value in [s.peak_max(), *running, s.max_by(s), s.min_by(s)]:
                query = table.group_by("k").agg(value).sort("k")
                expected = engine.comm.broadcast(query.collect().rows())
                assert query.collect(engine=engine).rows() == expected
    """
    assert run_script(script, ranks=2).returncode == 0
