"""`==` and `!=` where one side is a single null struct."""

import operator

import polars as pl
import pytest

from tests.support.ranks import check, cut, on_ranks

c = pl.col

STRUCTS = pl.DataFrame(
    {
        "k": [1, 2, 1, 2, 1, 3],
        "s": [None, {"p": 1}, {"p": None}, None, {"p": 1}, {"p": None}],
    }
)


def null_where_either_is(compare, left, right):
    return None if left is None or right is None else compare(left, right)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
@pytest.mark.parametrize("local_engine", ["streaming", "in-memory"])
@pytest.mark.parametrize("ranks", [1, 3])
class TestStructsComparedWithOneNull:
    """Plain Polars panics on some of these, depending on how its rows lie."""

    def run(self, query, ranks, local_engine):
        def work(engine):
            part = cut(STRUCTS, 1, 0)[engine.rank] if ranks > 1 else STRUCTS
            return query(engine.partitioned(part)).collect(engine=engine)

        return on_ranks(work, ranks, local_engine=local_engine)[0]

    @pytest.mark.parametrize("at", [0, 1, 2])
    def test_in_a_projection(self, compare, ranks, local_engine, at):
        compared = compare(c("s"), c("s").get(at))
        result = self.run(lambda rows: rows.select(compared), ranks, local_engine)
        values = STRUCTS["s"].to_list()
        assert result["s"].to_list() == [
            null_where_either_is(compare, each, values[at]) for each in values
        ]

    def test_in_groups(self, compare, ranks, local_engine):
        def query(rows):
            return rows.group_by("k").agg(compare(c("s"), c("s").first())).sort("k")

        same = compare(0, 0)
        expected = [[None] * 3, [same, None], [same]]
        assert self.run(query, ranks, local_engine)["s"].to_list() == expected

    def test_a_side_that_cannot_be_evaluated_twice(self, compare, ranks, local_engine):
        made = c("s").map_batches(lambda s: s, STRUCTS.schema["s"], is_elementwise=True)
        pair = pl.struct("s", t="s").struct
        queries = [
            lambda rows: rows.select(compare(made, c("s"))),
            lambda rows: rows.select(compare(c("s"), made.get(1))),
            lambda rows: rows.select(
                pair.with_fields(compare(pl.field("s"), pl.field("t"))).struct.field("s")
            ),
        ]
        values = STRUCTS["s"].to_list()
        for query, others in zip(queries, (values, [values[1]] * 6, values), strict=True):
            assert self.run(query, ranks, local_engine)["s"].to_list() == [
                null_where_either_is(compare, *pair) for pair in zip(values, others, strict=True)
            ]

        def grouped(rows):
            distinct = c("s").unique(maintain_order=True)
            return rows.group_by("k").agg(compare(distinct, made.first())).sort("k")

        same = compare(0, 0)
        expected = [[None] * 3, [same, None], [same]]
        assert self.run(grouped, ranks, local_engine)["s"].to_list() == expected

    @pytest.mark.parametrize("how", ["inner", "left"])
    def test_in_a_join_condition(self, compare, ranks, local_engine, how):
        def query(rows):
            condition = (c("k") > c("k_right")) | compare(c("s"), c("s_right"))
            return rows.join_where(rows, condition, how=how).select(pl.len())

        matches = [
            sum(k > j or bool(null_where_either_is(compare, s, t)) for j, t in STRUCTS.rows())
            for k, s in STRUCTS.rows()
        ]
        expected = sum(max(each, how == "left") for each in matches)
        assert self.run(query, ranks, local_engine).item() == expected

    def test_in_a_filter_on_a_constant_column(self, compare, ranks, local_engine):
        def query(rows):
            both = pl.concat([rows, rows.with_columns(t="s")], how="diagonal")
            return both.filter(compare(c("s"), c("t"))).select(pl.len())

        assert self.run(query, ranks, local_engine).item() == 4 * compare(0, 0)


def test_equal_structs_as_the_key_of_an_outer_join():
    def query(rows):
        return rows.join_where(rows, c("s") == c("s_right"), how="left")

    assert check(query, cut(STRUCTS, 1, 2), ordered=False).height == 10


def test_a_function_that_makes_the_structs_sees_each_row_once():
    seen = []

    def record(values):
        seen.append(len(values))
        return values

    made = c("s").map_batches(record, STRUCTS.schema["s"], is_elementwise=True)

    def work(engine):
        rows = engine.partitioned(cut(STRUCTS, 2, 2)[engine.rank])
        return rows.select(made == c("s")).collect(engine=engine)

    assert on_ranks(work)[0]["s"].to_list() == [None, True, True, None, True, True]
    assert sum(seen) == STRUCTS.height
