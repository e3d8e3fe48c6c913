"""What the planner moves, shares and skips, seen in the rows that cross the wire."""

import threading
from collections import Counter

import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_frame_not_equal

import polars_spmd as spmd
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.operators.aggregations import partial_values
from polars_spmd.streaming.operators.sources import PlainFrame
from polars_spmd.streaming.translate.partials import Decomposer
from tests.support.ranks import check, cut, on_ranks

c = pl.col
FACTS = pl.DataFrame({"k": [n % 10 for n in range(90)], "x": range(90), "unused": "text"})
NAMES = pl.DataFrame({"k": range(10), "name": list("abcdefghij"), "also_unused": 1.5})


def rows_with(frames, name):
    return sum(frame.height for frame in frames if name in frame.columns)


def test_filters_and_projections_cross_a_shuffle(sent):
    def query(facts, names):
        joined = facts.join(names, on="k").rename({"x": "value"})
        return joined.filter(c("value") < 30, c("k") < 5).select(
            c("value").sum(), last=c("name").max()
        )

    check(query, cut(FACTS, 30, 30), cut(NAMES, 3, 3), strategies=["shuffle"])
    assert (rows_with(sent, "x"), rows_with(sent, "name")) == (15, 5)
    assert not any("unused" in name for frame in sent for name in frame.columns)


def test_each_side_gets_its_part_of_an_or(sent):
    def query(facts, names):
        either = ((c("x") < 2) & (c("name") == "a")) | ((c("x") > 87) & (c("name") == "j"))
        return facts.join(names, on="k").filter(either).select(pl.len())

    check(query, cut(FACTS, 30, 30), cut(NAMES, 3, 3), strategies=["shuffle"])
    assert (rows_with(sent, "x"), rows_with(sent, "name")) == (4, 2)


def test_a_filter_that_can_fail_does_not_see_rows_that_a_join_removes():
    left = cut(pl.DataFrame({"k": [1, 2, 3], "text": ["1", "oops", "3"]}), 1, 1)
    right = cut(pl.DataFrame({"k": [1, 3]}), 1, 1)
    result = check(
        lambda a, b: a.join(b, on="k").filter(c("text").cast(pl.Int8) > 1).select("k"), left, right
    )
    assert result.item() == 3


def test_rows_that_a_slice_cuts_off_are_not_computed():
    table = cut(pl.DataFrame({"text": ["1", "oops", "oops"]}), 1, 1)
    assert check(lambda t: t.select(c("text").cast(pl.Int8)).head(1), table).item() == 1


def test_aggregation_sends_partial_results_and_reuses_their_placement(sent):
    def query(facts):
        totals = facts.group_by("k").agg(total=c("x").sum())
        return totals.unique("k").join(totals.select("k", other="total"), on="k").select(pl.len())

    check(query, cut(FACTS, 30, 30), strategies=["shuffle"])
    assert rows_with(sent, "k") == 3 * 10


def test_a_small_side_is_gathered_and_the_large_one_stays(sent):
    def query(facts, names):
        return facts.join(names.head(2), on="k").select(total=c("x").sum(), last=c("name").max())

    check(query, cut(FACTS, 30, 30), cut(NAMES, 3, 3), strategies=["by size"])
    assert (rows_with(sent, "x"), rows_with(sent, "name")) == (0, 2)


def test_an_order_that_nothing_observes_moves_no_rows(sent):
    check(lambda t: pl.concat([t, t]).sort("k").select(total=c("x").sum()), cut(FACTS, 30, 30))
    assert rows_with(sent, "x") == 0


def test_a_shared_subplan_runs_once_and_keeps_its_side_effects():
    seen, lock = Counter(), threading.Lock()

    def doubled(value):
        with lock:  # Cannot be pickled.
            seen[value] += 1
        return 2 * value

    def work(engine):
        shared = FACTS.lazy().with_columns(c("x").map_elements(doubled, pl.Int64))
        queries = [shared.join(shared, on="x").select(pl.len()), shared.select(c("x").max())]
        return [frame.item() for frame in pl.collect_all(queries, engine=engine)]

    assert on_ranks(work) == [[90, 178]] * 3
    assert seen == dict.fromkeys(range(90), 1)


def test_each_reader_draws_its_own_random_rows_unless_they_are_cached():
    def halves(shuffled):
        query = pl.concat([shuffled, shuffled])
        first, *others = on_ranks(lambda engine: query.collect(engine=engine), fallback="silent")
        assert all(other.equals(first) for other in others)
        return first.head(90), first.tail(90)

    shuffled = FACTS.lazy().select(c("x").shuffle())
    assert_frame_not_equal(*halves(shuffled))
    assert_frame_equal(*halves(shuffled.cache()))


def test_explain_is_local_and_names_exchanges_and_fallbacks():
    query = FACTS.lazy().group_by("k").agg(c("x").sum()).select(c("x").rank("random", seed=1))
    text, *_ = on_ranks(lambda engine: engine.explain(query) if engine.rank == 0 else None)
    assert "fragment 0" in text
    assert "shuffle: partial results by k" in text
    assert "FALLBACK select on rank 0" in text


def test_a_fallback_warns_in_the_users_code():
    query = FACTS.lazy().select(c("x").rank("random", seed=1))
    with (
        spmd.SPMDEngine() as engine,
        pytest.warns(spmd.FallbackWarning, match="rank") as caught,
    ):
        assert_frame_equal(query.collect(engine=engine), query.collect())
    assert [warning.filename for warning in caught] == [__file__]


def test_a_refused_fallback_reads_no_data():
    calls = []
    query = FACTS.lazy().select(c("x").map_batches(calls.append, pl.Int64))
    with pytest.raises(spmd.FallbackError, match="is_elementwise"):
        on_ranks(lambda engine: query.collect(engine=engine))
    assert not calls


def test_rows_are_spread_again_after_a_fallback():
    query = FACTS.lazy().select(c("x").rank("random", seed=1))
    heights = on_ranks(lambda engine: engine.collect_local(query).height, fallback="silent")
    assert heights == [30, 30, 30]


@pytest.mark.parametrize(
    "query",
    [
        lambda t, f: t.select(f.mean(), spread=f.std()),
        lambda t, f: t.group_by("k").agg(f.std()),
        lambda t, f: t.select(f.fill_null(strategy="max")),
    ],
)
def test_a_udf_runs_once_for_each_row_of_a_statistic(query):
    calls = []
    function = c("x").map_elements(lambda value: calls.append(value) or value, pl.Int64)
    on_ranks(lambda engine: query(FACTS.lazy(), function).collect(engine=engine))
    assert sorted(calls) == list(range(90))


def test_counts_of_more_rows_than_an_index_holds_do_not_wrap():
    source = PlainFrame(FACTS)
    mean = Decomposer(source, grouped=False).aggregation(Expression.of(c("x").mean())).halves
    one_rank = pl.DataFrame({"x": [1]}).select(partial_values([mean])) * 1_500_000_000
    partials = pl.concat([one_rank.cast(FACTS.select(partial_values([mean])).schema)] * 3)
    assert partials.select(mean.combine).item() == 1


def test_one_path_on_two_servers_is_two_queries():
    def identity(port, key):
        options = {"aws_endpoint_url": f"http://127.0.0.1:{port}", "aws_access_key_id": key}
        scan = pl.scan_parquet("s3://bucket/file", storage_options=options)
        return fingerprint.describe([StepReader().read(scan)], frame_values=True)

    assert identity(1, "a") == identity(1, "b") != identity(2, "a")
