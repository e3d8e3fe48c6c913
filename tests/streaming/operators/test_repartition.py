import io

import polars as pl
import polars.selectors as cs
import pytest
from polars import col
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.operators.catalogue import TABLE
from tests.support.ranks import check, cut, on_ranks

SPLITS = [cut(TABLE), cut(TABLE, 4, 5), cut(TABLE, 0, 9, 0, 1), cut(TABLE.clear(), 0)]
STRATEGIES = ["unforced", "shuffle", "spill"]


def partitions(query, parts, strategy):
    def work(engine):
        return engine.collect_local(query(engine.partitioned(parts[engine.rank])))

    return on_ranks(work, len(parts), strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "by",
    ["k", ["k", "t"], ["k", "k"], col("row") % 3, cs.float(), "l", col("row").rank() > 4],
    ids=str,
)
def test_equal_keys_meet_in_their_order(by, strategy):
    for parts in SPLITS:
        whole = pl.concat(parts)
        keys = pl.struct([*dict.fromkeys(by)] if isinstance(by, list) else by)
        group_of = dict(whole.select("row", group=col("row").min().over(keys)).rows())
        got = partitions(lambda t: spmd.repartition(t, by), parts, strategy)
        assert_frame_equal(pl.concat(got).sort("row"), whole)
        assert all(each["row"].is_sorted() for each in got)
        groups = [{group_of[row] for row in each["row"]} for each in got]
        assert sum(map(len, groups)) == len(set(group_of.values()))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_go_to_their_ranks_and_stay_there(strategy):
    for parts in SPLITS:
        rank = (col("row") * 5 % len(parts)).cast(pl.Int8)

        def later(t):
            return t.filter(col("row") != 2).with_columns(z=col("row").map_elements(str, pl.String))

        got = partitions(lambda t, to=rank: later(spmd.repartition(t, to=to)), parts, strategy)
        for at, own in enumerate(got):
            assert_frame_equal(own, later(pl.concat(parts).filter(rank == at)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_even_parts_keep_the_order_and_a_later_filter_stays_later(strategy):
    for parts in SPLITS:
        got = partitions(spmd.repartition, parts, strategy)
        assert_frame_equal(pl.concat(got), pl.concat(parts))
        assert max(map(len, got)) - min(map(len, got)) <= 1
        few = partitions(lambda t: spmd.repartition(t).filter(col("row") < 4), parts, strategy)
        assert [*map(len, few)] == [each.filter(col("row") < 4).height for each in got]


def test_later_steps_get_polars_answer():
    def by_k(t):
        return spmd.repartition(t, "k")

    queries = [
        lambda t: by_k(t).select(pl.len()),
        lambda t: by_k(t).select("row"),
        lambda t: by_k(t).group_by("k").agg("row"),
        lambda t: by_k(t).with_columns(k=col("row") % 2).group_by("k").len(),
        lambda t: by_k(by_k(t)).select("row", col("row").cum_sum().over("k").alias("sum")),
        lambda t: by_k(t).join(t.select("k", w="row"), on="k").select("row", "w"),
        lambda t: (
            by_k(t).join(spmd.repartition(t, ["k", "row"]), on="k").select(cs.contains("row"))
        ),
        lambda t: spmd.repartition(t, to=0).group_by("k").agg(col("row").sum()),
        lambda t: spmd.repartition(t.select(pl.len()), "len"),
    ]
    for query in queries:
        check(query, SPLITS[0], ordered=False, strategies=["unforced"])
        check(query, SPLITS[2], ordered=False, strategies=["unforced", "prune", "spill"])


def test_plain_polars_sees_no_change_and_explain_sees_the_step():
    rows = TABLE.lazy()
    for arguments, shown in [({}, "evenly"), ({"by": "k"}, "by k"), ({"to": "row"}, "to row")]:
        query = spmd.repartition(rows, **arguments)
        assert_frame_equal(query.collect(), TABLE)
        stored = pl.LazyFrame.deserialize(io.BytesIO(query.serialize()))
        for lf in (query, stored, query.sql("select row from self")):
            assert (
                f"repartition {shown}" in on_ranks(lambda engine, lf=lf: engine.explain(lf), 1)[0]
            )


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"to": pl.when(col("row") != 9).then(0)}, spmd.SPMDError, "gives null"),
        ({"to": -1}, spmd.SPMDError, "gives -1"),
        ({"to": 1 << 32}, spmd.SPMDError, "gives 4294967296"),
        ({"to": col("row") / 2}, pl.exceptions.InvalidOperationError, "one integer"),
        ({"to": cs.numeric()}, pl.exceptions.InvalidOperationError, "one integer"),
        ({"to": 0, "by": "k"}, ValueError, "not both"),
        ({"to": True}, TypeError, "not bool"),
        ({"by": []}, ValueError, "is empty"),
        ({"by": 4}, TypeError, "not int"),
        ({"by": {"k", "t"}}, TypeError, "set"),
        ({"by": "missing"}, pl.exceptions.ColumnNotFoundError, "missing"),
        ({"by": cs.binary()}, pl.exceptions.ColumnNotFoundError, "selects no column"),
    ],
)
def test_bad_arguments(ranks, arguments, error, text):
    with pytest.raises(error, match=text):
        on_ranks(lambda e: spmd.repartition(TABLE.lazy(), **arguments).collect(engine=e), ranks)
