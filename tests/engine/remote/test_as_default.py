"""`engine.as_default()` on a driver, and in the functions that its workers run."""

import os

import polars as pl
from polars.testing import assert_frame_equal


def processes_that_compute(table):
    """Code that knows of no engine. Its UDF has a query of its own."""

    def process(ids):
        return ids.to_frame().lazy().select(pl.col("id") * 0 + os.getpid()).collect()["id"]

    ids = pl.col("id").map_batches(process, pl.Int64, is_elementwise=True)
    return set(table.select(ids.unique()).collect()["id"])


def test_code_that_collects_by_itself(engine, table):
    with engine.as_default() as default:
        assert default is engine
        assert os.getpid() not in processes_that_compute(table)
    assert processes_that_compute(table) == {os.getpid()}


def test_results_and_sinks(engine, table, rows, tmp_path):
    with engine.as_default():
        on_workers = table.execute().lazy()  # No other engine can read it.
        on_workers.sink_parquet(tmp_path / "out.parquet")
        results = [pl.concat(on_workers.collect_batches()), *pl.collect_all([on_workers])]
    for each in (*results, pl.read_parquet(tmp_path / "out.parquet")):
        assert_frame_equal(each, rows)


def test_eager_methods_stay_on_the_driver(engine, rows):
    before = set(engine.profiles()["query"])
    with engine.as_default():
        assert rows.describe()["id"][0] == rows.sql("select count(*) from self").item() == 30_000
    assert set(engine.profiles()["query"]) == before


def test_a_function_on_the_ranks_has_its_own_default(engine):
    def total(own):
        with own.as_default():
            return own.partitioned(pl.DataFrame({"n": [own.rank]})).sum().collect().item()

    with engine.as_default():
        assert engine.run(total) == [3, 3, 3]
