"""Tables that stay on the ranks, and plain frames that all ranks hold."""

import pickle

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.testing import assert_matches_polars
from tests.engine.support import assert_usable, own_numbers

pytestmark = pytest.mark.spmd(ranks=[1, 3])


@pytest.mark.parametrize("form", [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_arrow])
def test_partitioned_joins_the_parts_in_rank_order(spmd_engine, form):
    rank = spmd_engine.rank
    table = spmd_engine.partitioned(form(pl.DataFrame({"n": [rank] * 3}).head(rank)))
    expected = [rank for rank in range(spmd_engine.size) for _ in range(rank)]
    assert table.collect(engine=spmd_engine)["n"].to_list() == expected


def test_partitioned_keeps_the_rows_it_was_given(spmd_engine):
    rows = pl.DataFrame({"n": [1]})
    table = spmd_engine.partitioned(rows)
    rows.extend(pl.DataFrame({"n": [5]}))
    assert table.sum().collect(engine=spmd_engine).item() == spmd_engine.size


def test_partitioned_refuses_what_is_no_table(spmd_engine):
    with pytest.raises(TypeError, match=r"wrap it in pl\.DataFrame"):
        spmd_engine.partitioned({"n": [1]})


@pytest.mark.spmd(3)
def test_parts_must_have_one_schema(spmd_engine):
    dtype = pl.Int32 if spmd_engine.rank == 1 else pl.Int64
    table = spmd_engine.partitioned(pl.DataFrame(schema={"n": dtype}))
    with pytest.raises(spmd.CollectiveMismatchError, match=r"rank 1: .*Int32"):
        table.collect(engine=spmd_engine)


@pytest.mark.spmd(3)
def test_a_query_in_place_of_partitioned_is_a_mismatch(spmd_engine):
    with pytest.raises(spmd.CollectiveMismatchError, match="partitioned"):
        pl.LazyFrame().collect(engine=spmd_engine) if spmd_engine.rank == 1 else own_numbers(
            spmd_engine
        )
    assert_usable(spmd_engine)


@pytest.mark.parametrize("is_executed", [False, True])
def test_no_other_engine_evaluates_a_spread_table(spmd_comm, spmd_engine, is_executed):
    table = own_numbers(spmd_engine)
    table = table.execute(engine=spmd_engine).lazy() if is_executed else table
    for name in ("in-memory", "streaming"):
        # Polars 1 changes the type of an error that comes from a source.
        with pytest.raises((spmd.SPMDError, pl.exceptions.ComputeError), match="pass engine="):
            table.collect(engine=name)
    with spmd.SPMDEngine(spmd_comm) as other, pytest.raises(spmd.SPMDError, match="another engine"):
        table.collect(engine=other)
    with pytest.raises(Exception, match="cannot be serialised"):
        pickle.dumps(table)


def test_execute_leaves_the_rows_in_place_and_knows_their_head_and_count(spmd_engine):
    query = own_numbers(spmd_engine, 6).filter(pl.col("n") > 2)
    result = query.execute(engine=spmd_engine)
    expected = [*range(3, 6 * spmd_engine.size)]
    if spmd_engine.rank == spmd_engine.size - 1:
        assert result.n_rows_total == len(expected)
        assert result.head["n"].to_list() == expected[:5]
    own = spmd_engine.collect_local(result.lazy())["n"].to_list()
    assert own == [n for n in expected if n // 6 == spmd_engine.rank]
    assert_matches_polars(result.lazy().join(query, on="n").sort("n"), spmd_engine)


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.sort("n", descending=True),
        lambda table: table.sum(),
        lambda table: table.filter(pl.col("n") < 0),
        lambda _: pl.LazyFrame({"n": range(10_000)}),
    ],
)
def test_local_shares_in_rank_order_make_up_the_result(spmd_engine, query):
    frame = query(own_numbers(spmd_engine, 5000))
    shares = spmd_engine.comm.allgather(spmd_engine.collect_local(frame))
    assert_frame_equal(pl.concat(shares), frame.collect(engine=spmd_engine))


def test_a_wrong_argument_on_one_rank_is_raised_on_all(spmd_engine):
    rows = pl.DataFrame({"n": [1]})
    with pytest.raises(TypeError, match=r"call \.lazy\(\)"):
        spmd_engine.collect_local(rows.lazy() if spmd_engine.rank else rows)
    assert_usable(spmd_engine)


def test_one_rank_may_explain_alone(spmd_engine):
    query = own_numbers(spmd_engine).group_by("n").len()
    if spmd_engine.rank == 0:
        assert "partitioned table" in spmd_engine.explain(query)
    assert_usable(spmd_engine)


@pytest.mark.parametrize("height", [5, 10_000])
def test_of_plain_frames_that_differ_in_order_rank_0s_is_used(spmd_engine, height):
    rows = pl.DataFrame({"n": range(height)})
    own = rows.sample(fraction=1, shuffle=True, seed=spmd_engine.rank) if spmd_engine.rank else rows
    assert_frame_equal(own.lazy().slice(1).collect(engine=spmd_engine), rows.slice(1))


@pytest.mark.spmd(3)
@pytest.mark.parametrize("other", [[1, 2, 4], [1, 2], [1, 2, 3, 3], [1, 2, None], []])
def test_plain_frames_that_differ_in_rows_are_refused(spmd_engine, other):
    rows = pl.LazyFrame({"n": other if spmd_engine.rank == 2 else [1, 2, 3]}, {"n": pl.Int64})
    with pytest.raises(spmd.CollectiveMismatchError, match=r"rank 2.*engine\.partitioned"):
        rows.collect(engine=spmd_engine)
    assert_usable(spmd_engine)
