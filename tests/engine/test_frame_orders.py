"""Off the engine's thread, a plain frame is known by its rows in any order."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import polars_spmd as spmd
from tests.ranks import on_ranks

FRAME = pl.DataFrame({"a": [1, 2, 3, 4]})


def first_values(engine, frames):
    with ThreadPoolExecutor(1) as pool:
        return list(pool.map(lambda f: f.lazy().head(1).collect(engine=engine).item(), frames))


def test_rank_0s_copy_is_used_if_only_the_ranks_differ():
    def work(engine):
        return first_values(engine, [FRAME.reverse() if engine.rank else FRAME] * 2)

    assert on_ranks(work, 2) == [[1, 1], [1, 1]]


def test_two_orders_are_fine_if_the_ranks_start_them_alike():
    assert on_ranks(lambda e: first_values(e, [FRAME, FRAME.reverse()]), 2) == [[1, 4], [1, 4]]


def test_two_orders_that_change_places_are_an_error():
    def work(engine):
        with pytest.raises(spmd.ScopeError, match="row order"):
            first_values(engine, [FRAME, FRAME.reverse()][:: -1 if engine.rank else 1])

    on_ranks(work, 2)
