"""With the engine as Polars' default, queries are collective and eager work is still local."""

from tests.support.mpi_launch import run_script


def test_only_lazy_queries_reach_the_default_engine(tmp_path):
    run_script(
        f"""
        import polars as pl
        import polars_spmd as spmd
        from tests.engine.support import own_numbers, table_from

        def local_query(rows):
            return rows.lazy().filter(pl.col("n") >= 0).collect()

        with spmd.SPMDEngine(timeout=20, fallback="silent") as engine:
            pl.Config.set_engine_affinity(engine)
            if engine.rank == 1:
                rows = pl.DataFrame({{"n": [3, 1, 2]}})
                assert rows.sort("n").group_by("n").len().join(rows, on="n").height == 3
                assert rows.gather_every(2)["n"].to_list() == [3, 2]
                assert rows.describe()["n"][0] == rows["n"].describe()["value"][0] == 3
                assert rows.sql("select max(n) from self").item() == 3
                for kind in ("parquet", "ipc", "csv", "ndjson"):
                    getattr(rows, f"write_{{kind}}")({str(tmp_path / "rows")!r})
                    assert getattr(pl, f"read_{{kind}}")({str(tmp_path / "rows")!r}).equals(rows)

            # Each of these makes the engine do eager work of its own.
            n = pl.col("n")
            for query in (
                lambda table: table.sort("n", descending=True),
                lambda table: table.join(table, on="n").sort("n"),
                lambda table: table.group_by(n % 7).agg(total=n.sum(), mid=n.median()).sort("n"),
                lambda table: table.select(n.cum_sum(), before=n.shift(), mean=n.rolling_mean(2)),
                lambda table: table.gather_every(3).filter(n.is_in([3, 9])),
                lambda table: table.map_batches(local_query, streamable=True),
                lambda table: table.map_batches(local_query),
                lambda table: table.select(n.map_batches(
                    lambda s: local_query(s.to_frame())["n"], pl.Int64, is_elementwise=True
                )),
            ):
                expected = query(pl.LazyFrame({{"n": range(10_000)}})).collect(engine="in-memory")
                assert query(own_numbers(engine, 5000)).collect().equals(expected)

            def batches():
                rows = local_query(pl.DataFrame({{"n": [engine.rank]}}))
                yield from (batch["n"] for batch in rows.lazy().collect_batches())

            assert table_from(engine, batches).collect()["n"].to_list() == [0, 1]
        """,
        ranks=2,
    )
