"""Plans and profiles speak of the query as its author wrote it."""

import polars as pl
import pytest

from tests.support.ranks import on_ranks

c = pl.col
FACTS = pl.select(v=pl.int_range(600)).with_columns(k=c("v") % 60).lazy()
NAMES = pl.select(k=pl.int_range(60)).with_columns(v=c("k") % 7).lazy()
UDF = c("v").map_batches(lambda values: values, pl.Int64, is_elementwise=True)
WIDE = FACTS.with_columns(c("v").alias(f"copy_{n}") for n in range(20))


def shown(query, strategy):
    def work(engine):
        query.collect(engine=engine)
        return engine.explain(query), engine.show_graph(query, raw_output=True), engine.profiles()

    return on_ranks(work, 2, strategy)[0]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (FACTS.join(NAMES, on="k"), "select k, v_right = v"),
        (FACTS.join(NAMES, on="k").join(NAMES, on="k", suffix="_2"), "inner join on k = k"),
        (
            FACTS.group_by(odd=c("k") % 2).agg(mid=c("v").median()),
            'by odd: mid = col("v").median()',
        ),
        (FACTS.select(most=c("v").max().over("k")), 'window most = col("v").max().over('),
        (FACTS.select(c("v") - c("v").min()), 'aggregate #0 = col("v").min()'),
        (WIDE.with_columns(slow=UDF), 'select slow = col("v").python_udf()'),
        (FACTS.filter(c("v").cast(pl.String) != "a.(b"), '"a.(b"'),
    ],
)
def test_columns_and_functions_have_the_user_s_names(query, expected):
    plan, graph, profile = shown(query, "sampled")
    descriptions = "\n".join(profile["description"])
    assert expected in plan
    assert expected in descriptions
    assert "__spmd" not in plan + graph + descriptions


def test_a_fragment_that_has_another_s_time_names_its_work():
    slow = c("v").cast(pl.String).str.len_chars()
    *_, profile = shown(FACTS.with_columns(slow=slow).join(NAMES, on="k"), "all-gather")
    (description,) = profile.filter(c("strategy").str.contains("includes"), rank=0)["description"]
    assert description.startswith("inner join")
    assert 'slow = col("v").strict_cast(String)' in description
