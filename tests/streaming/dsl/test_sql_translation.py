"""How SQL meets the rest of a plan, and what cannot be translated."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.dsl.fingerprint import describe
from polars_spmd.streaming.dsl.steps import StepReader
from tests.support.ranks import check, cut, on_ranks

polars_2 = pytest.mark.skipif(pl.__version__.startswith("1."), reason="needs Polars 2")

TABLE = pl.DataFrame({"k": [1, 2, 1, 3, 2, 1], "x": [5, 1, 4, 2, 6, 3]})
PARTS = cut(TABLE, 1, 3)
ABOVE_AVERAGE = "SELECT * FROM self WHERE x > (SELECT AVG(x) FROM self)"


def test_sql_mixes_with_other_steps_and_more_sql():
    def query(lf):
        first = lf.with_columns(pl.col("x") * 2).sql(ABOVE_AVERAGE)
        piped = first.pipe_with_schema(lambda frame, schema: frame.select(list(schema)[::-1]))
        return piped.sql(ABOVE_AVERAGE).join(lf, on="k").sort(pl.all())

    assert check(query, PARTS).height == 2


def test_plan_does_not_depend_on_earlier_sql_of_the_process():
    def description():
        return describe([StepReader().read(TABLE.lazy().sql(ABOVE_AVERAGE))])

    assert description() == description()


def test_input_shared_with_other_steps_is_computed_once():
    seen = []

    def note(value):
        seen.append(value)
        return value

    def work(engine):
        lf = engine.partitioned(PARTS[engine.rank])
        lf = lf.with_columns(pl.col("x").map_elements(note, return_dtype=pl.Int64))
        return pl.concat([lf.sql(ABOVE_AVERAGE), lf]).collect(engine=engine)

    assert on_ranks(work)[0]["x"].to_list() == [5, 4, 6, *TABLE["x"]]
    assert sorted(seen) == sorted(TABLE["x"])


def test_query_that_names_a_file_is_distributed(tmp_path):
    path = tmp_path / "table.parquet"
    TABLE.write_parquet(path, row_group_size=2)
    text = f"""
        WITH file AS (SELECT * FROM read_parquet('{path}'))
        SELECT k, SUM(x) AS x FROM file WHERE x IN (SELECT x FROM self) GROUP BY k ORDER BY k; -- ok
    """

    assert check(lambda lf: lf.sql(text), PARTS)["x"].to_list() == [12, 7, 2]


@pytest.mark.parametrize("text", ["SELECT missing FROM self", "SELECT * FROM self, missing"])
def test_faulty_query_raises_what_plain_polars_raises(text):
    with pytest.raises(pl.exceptions.PolarsError) as plain:
        TABLE.lazy().sql(text).collect()

    with pytest.raises(plain.type, match="missing"):
        on_ranks(lambda engine: TABLE.lazy().sql(text).collect(engine=engine))


@polars_2
def test_parameters_and_views():
    def query(lf):
        context = pl.SQLContext(t=lf)
        context.execute("CREATE VIEW high AS SELECT * FROM t WHERE x > (SELECT MIN(x) FROM t)")
        return context.execute("SELECT x FROM high WHERE k = $k", params={"k": 2})

    assert check(query, PARTS)["x"].to_list() == [6]


@polars_2
@pytest.mark.parametrize("name", ["t", "sales.t", "lake.sales.t", "LAKE.t"])
def test_catalog_table_is_an_input_like_any_other(name):
    def query(lf):
        # What SQLContext does once it has loaded the table, without the need for a catalog.
        context = pl.SQLContext()._ctxt
        context.register_catalog("lake", ["sales"], True)
        scans = [(["lake", "sales", "t"], lf._ldf)]
        text = f"SELECT SUM(x) AS x FROM {name}"
        return pl.LazyFrame._from_pyldf(context.execute_with_catalog_tables(text, scans))

    assert check(query, PARTS, strategies=["shuffle"]).item() == 21


@polars_2
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("SELECT x FROM self WHERE RANDOM() < 2", "random numbers"),
        ("SELECT x FROM self WHERE CURRENT_TIMESTAMP > TIMESTAMP '2020-01-01 00:00:00'", "clock"),
        (
            """
            WITH RECURSIVE n(x) AS (SELECT x FROM self UNION ALL SELECT x + 3 FROM n WHERE x < 6)
            SELECT x FROM n ORDER BY x
            """,
            "recursive CTE",
        ),
    ],
)
def test_what_cannot_be_translated_falls_back_with_its_reason(text, reason):
    def work(engine):
        return engine.partitioned(PARTS[engine.rank]).sql(text).collect(engine=engine)

    with pytest.raises(spmd.FallbackError, match=reason):
        on_ranks(work)
    for answer in on_ranks(work, fallback="silent"):
        assert_frame_equal(answer, TABLE.lazy().sql(text).collect())
