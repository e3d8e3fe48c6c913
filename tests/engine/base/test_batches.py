"""`collect_batches`: every rank gets every batch, at its own pace."""

import threading

import polars as pl
import pyarrow
import pytest

from tests.collectives.support import wait_for
from tests.engine.support import assert_usable, fails_on, own_numbers, table_from

pytestmark = pytest.mark.spmd(ranks=[1, 3])


@pytest.mark.parametrize("chunk_size", [1, 3, 5, 100])
def test_chunks_have_the_size_asked_for_across_ranks(spmd_engine, chunk_size):
    reader = own_numbers(spmd_engine).collect_batches(engine=spmd_engine, chunk_size=chunk_size)
    numbers = [*range(4 * spmd_engine.size)]
    expected = [numbers[at : at + chunk_size] for at in numbers[::chunk_size]]
    assert [batch["n"].to_list() for batch in reader] == expected


def test_no_rows_give_no_batches(spmd_engine):
    query = own_numbers(spmd_engine).filter(pl.col("n") < 0)
    assert [*query.collect_batches(engine=spmd_engine)] == []


def test_batches_are_an_arrow_stream(spmd_engine):
    reader = own_numbers(spmd_engine).collect_batches(engine=spmd_engine, chunk_size=3)
    assert pyarrow.table(reader)["n"].to_pylist() == [*range(4 * spmd_engine.size)]


@pytest.mark.spmd(3)
@pytest.mark.parametrize("quitter", [0, 2])
@pytest.mark.parametrize("drops_the_reader", [False, True])
def test_a_rank_that_stops_reading_detaches_only_itself(spmd_engine, quitter, drops_the_reader):
    has_quit = threading.Event()

    def batches():
        wait_for(has_quit)
        yield from [range(100_000)] * 10

    reader = table_from(spmd_engine, batches).collect_batches(engine=spmd_engine, lazy=True)
    if spmd_engine.rank == quitter and drops_the_reader:
        del reader
    spmd_engine.comm.barrier()
    has_quit.set()
    if spmd_engine.rank != quitter:
        assert sum(batch.height for batch in reader) == 3_000_000
    assert_usable(spmd_engine)


def test_the_first_batch_arrives_before_the_query_ends(spmd_engine):
    has_read = threading.Event()

    def batches():
        while spmd_engine.rank == 0 and not has_read.is_set():
            yield range(100_000)
        yield [-1]

    reader = table_from(spmd_engine, batches).collect_batches(engine=spmd_engine)
    assert next(reader)["n"][0] == 0
    has_read.set()
    assert pl.concat(reader)["n"].tail(spmd_engine.size).to_list() == [-1] * spmd_engine.size


def test_an_error_on_one_rank_ends_every_ranks_reading(spmd_engine):
    reader = fails_on(spmd_engine, spmd_engine.size - 1).collect_batches(engine=spmd_engine)
    with pytest.raises(pl.exceptions.InvalidOperationError, match=f"rank {spmd_engine.size - 1}"):
        list(reader)
    assert_usable(spmd_engine)


def test_a_wrong_chunk_size_on_one_rank_is_raised_on_all(spmd_engine):
    query = own_numbers(spmd_engine)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        [*query.collect_batches(engine=spmd_engine, chunk_size=spmd_engine.rank)]
    assert_usable(spmd_engine)
