import threading

import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.collectives.support import PATIENCE, eventually
from tests.engine.support import assert_usable, own_numbers
from tests.support.ranks import check, cut, on_ranks

ROWS = pl.DataFrame({"n": range(10), "text": list("abcdefghij")})
N = {"n": pl.Int64}


def running_total(df, comm):
    before = comm.allgather(df["n"].sum())[: comm.rank]
    return df.select(col("n").cum_sum() + sum(before))


@pytest.mark.parametrize("parts", [cut(ROWS), cut(ROWS, 0, 7, 0), cut(ROWS.clear(), 0)])
def test_an_operator_of_ones_own_gives_what_it_gives_in_plain_polars(parts):
    def totals(t):
        return spmd.map_partitions(t, running_total, schema=N)

    queries = [
        lambda t: totals(t).filter(col("n") > 5),
        lambda t: totals(t).slice(3, 4),
        lambda t: totals(totals(t.sort("text", descending=True))),
        lambda t: pl.concat([totals(t), totals(t.filter(col("n") > 3))]),
        lambda t: totals(t.select(col("n").sum())),
        lambda t: totals(t).select(pl.len()),
    ]
    for query in queries:
        check(query, parts, strategies=["unforced", "shuffle", "spill"])
    assert_frame_equal(totals(ROWS.lazy()).collect(), ROWS.select(col("n").cum_sum()))


def test_each_rank_calls_its_own_function_once_with_all_its_rows():
    def work(engine):
        calls = []

        def note(df, comm):
            calls.append((len(calls), comm.rank, df.shape))
            return df.select("n") if df.height else pl.DataFrame()

        rows = engine.partitioned(cut(ROWS, 0, 7)[engine.rank])
        step = spmd.map_partitions(rows, note if engine.rank else lambda *a: note(*a), schema=N)
        assert "map_partitions" in engine.explain(step)
        twice = step.join(step.head(2), on="n").filter(col("n") > 0)
        assert twice.collect(engine=engine)["n"].to_list() == [1]
        return calls

    assert on_ranks(work) == [[(0, 0, (0, 2))], [(0, 1, (7, 2))], [(0, 2, (3, 2))]]


def test_the_communicator_does_all_that_others_do_and_ends_with_the_step():
    def work(engine):
        kept, channels = [], engine.comm._endpoint.progress.node.channels

        def fn(df, comm):
            kept.extend([comm, half := comm.split(comm.rank % 2)])
            comm.send(comm.rank, (comm.rank + 1) % comm.size)
            received = comm.alltoall([comm.recv((comm.rank - 1) % comm.size)] * comm.size)
            return pl.DataFrame(
                {"n": [*received, half.allreduce(comm.shuffle(df, "n").height * 0)]}
            )

        before = len(channels)
        result = spmd.map_partitions(own_numbers(engine), fn, schema=N).collect(engine=engine)
        for comm in kept:
            with pytest.raises(spmd.SPMDError, match=r"has ended with its step|is closed"):
                comm.barrier()
        eventually(lambda: len(channels) == before)
        return result["n"].to_list()

    assert on_ranks(work) == [[2, 0, 1, 0] * 3] * 3


def test_cancelling_ends_a_function_that_waits_in_a_collective():
    waiting, ended, release = threading.Event(), threading.Event(), threading.Event()

    def fn(df, comm):
        if comm.rank == 1:
            assert release.wait(PATIENCE)
            return df
        try:
            waiting.set()
            comm.barrier()
        finally:
            ended.set()

    def work(engine):
        step = spmd.map_partitions(own_numbers(engine), fn, schema=N)
        running = step.collect(engine=engine, background=True)
        assert waiting.wait(PATIENCE)
        running.cancel()
        with pytest.raises(spmd.QueryCancelledError):
            running.fetch_blocking()
        assert ended.wait(PATIENCE)
        release.set()
        assert_usable(engine)

    on_ranks(work, 2)


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        (None, TypeError, "returned NoneType"),
        (ROWS.lazy(), TypeError, "returned LazyFrame"),
        (ROWS, pl.exceptions.SchemaError, "n: Int64, text: String, but its schema has n: Int64"),
        (pl.DataFrame({"n": [0.5]}), pl.exceptions.SchemaError, "n: Float64"),
    ],
)
def test_a_wrong_result_on_one_rank(result, error, text):
    def work(engine):
        fn = lambda df, comm: result if comm.rank == 1 else df  # noqa: E731
        with pytest.raises(error, match=text):
            spmd.map_partitions(own_numbers(engine), fn, schema=N).collect(engine=engine)
        assert_usable(engine)

    on_ranks(work)


def test_an_input_that_does_not_fit_is_refused_and_a_large_output_spills():
    def work(engine):
        many = pl.DataFrame({"n": pl.int_range(500_000, eager=True)})
        grown = spmd.map_partitions(own_numbers(engine), lambda df, comm: many, schema=N)
        assert grown.select(pl.len()).collect(engine=engine).item() == 1_000_000
        with pytest.raises(spmd.SPMDError, match="input to map_partitions does not fit"):
            spmd.map_partitions(grown, running_total, schema=N).head(1).collect(engine=engine)

    on_ranks(work, 2, memory_limit="1MiB")
