"""A few ranks on the paths that many take: a hierarchy of several levels, and small windows."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.collectives.api.test_failures import (  # noqa: F401
    test_a_query_that_meets_a_scope_is_a_mismatch,
    test_a_skipped_collective_never_pairs_with_a_later_one,
    test_a_value_that_cannot_be_sent_fails_the_collective_everywhere,
    test_an_exception_that_leaves_a_scope_fails_it_on_all_ranks,
    test_different_queries_show_their_first_difference,
    test_two_ranks_that_fail_at_once_agree_on_one_error,
)
from tests.collectives.api.test_query_scope import (  # noqa: F401
    test_an_exchange_delivers_whole_frames_in_each_sources_order,
    test_observations_and_allgathers_in_any_order,
)
from tests.collectives.support import numbers, run_query
from tests.collectives.transports.conformance import COLLECTIVE_CHECKS, RANKS
from tests.support.ranks import check, cut


@pytest.fixture(autouse=True)
def chain(tune):
    """Even three ranks then have two levels."""
    tune(fan_out=1)


@pytest.mark.parametrize("collective", COLLECTIVE_CHECKS)
def test_collectives(collective):
    spmd.run_threads(collective, RANKS)


@pytest.mark.parametrize("skippers", [{0}, {1}, {2}, {0, 1}, {1, 2}, {0, 2}])
def test_an_exchange_that_some_ranks_skip_is_a_mismatch(skippers):
    def program(comm):
        with pytest.raises(spmd.CollectiveMismatchError, match="without exchange 7"):
            run_query(comm, lambda scope: scope.rank in skippers or scope.allgather(7, None))

    spmd.run_threads(program, 3)


def test_frames_keep_their_order_whether_they_ride_or_stream(tune):
    tune(fan_out=2)
    heights = [[1, 2], [3, 100_000, 4], [], [100_000], [5], [0, 6]]

    def destinations(source, serial):
        return [rank for rank in range(len(heights)) if (source + serial + rank) % 3]

    def body(scope):
        received = [[] for _ in heights]
        exchange = scope.exchange(0, lambda rank, rows: received[rank].append(rows), 1 << 20)
        for serial, height in enumerate(heights[scope.rank]):
            exchange.send(numbers(height, scope.rank), destinations(scope.rank, serial))
        exchange.finish()
        for source, frames in enumerate(received):
            sent = [
                h for i, h in enumerate(heights[source]) if scope.rank in destinations(source, i)
            ]
            for frame, height in zip(frames, sent, strict=True):
                assert_frame_equal(frame, numbers(height, source))

    spmd.run_threads(lambda comm: run_query(comm, body), len(heights))


QUERIES = {
    "sort": lambda t: t.sort("key", maintain_order=True).with_row_index().tail(500),
    "window": lambda t: t.with_columns(pl.col("n").cum_sum().over("key"), s=pl.col("n").shift()),
    "join": lambda t: t.join(t.group_by("key").len(), on="key", maintain_order="left"),
}


@pytest.mark.parametrize("name", QUERIES)
def test_queries(tune, name):
    tune(fan_out=2, eager_bytes=100, window_bytes=1, min_window_bytes=4000)
    rows = numbers(6000).with_columns(key=pl.col("n") * 7919 % 101)
    parts = cut(rows, 2000, 0, 3, 3000, 0, 900)
    check(QUERIES[name], parts, strategies=("by size", "spill", "unforced"))
