"""How messages, bytes and buffers grow with the number of ranks, in real queries."""

import polars as pl
import pytest

from benchmarks import scale

FAN_OUT = 3


@pytest.fixture(autouse=True)
def small_fan_out(tune):
    tune(fan_out=FAN_OUT)


def test_no_rank_handles_more_messages_for_a_trivial_query_as_ranks_are_added():
    few, many = (scale.count_traffic(scale.trivial, ranks) for ranks in (13, 40))
    # With its parent and each child: four to agree, and three for each of two exchanges.
    assert max(few.messages.values()) == max(many.messages.values()) <= 10 * (FAN_OUT + 1)
    # Rank 0 must get a row from each rank, but nobody gets something for each pair.
    assert max(many.bytes.values()) < 40 / 13 * max(few.bytes.values())
    assert many.bytes.total() / 40 < 1.5 * few.bytes.total() / 13


def test_a_shuffle_adds_a_frame_and_an_end_for_each_pair_of_ranks():
    ranks = 13
    traffic = scale.count_traffic(scale.shuffle, ranks)
    along_the_hierarchy = 16 * (FAN_OUT + 1)
    assert min(traffic.messages.values()) > 2 * (ranks - 1)
    assert max(traffic.messages.values()) <= 4 * (ranks - 1) + along_the_hierarchy


def test_a_small_sort_and_its_result_travel_along_the_hierarchy():
    def check(engine, table):
        assert table.sort("x").collect(engine=engine)["x"][0] == 1 - engine.size

    sort = scale.Query(lambda engine: pl.DataFrame({"x": [-engine.rank] * 50}), check)
    few, many = (scale.count_traffic(sort, ranks) for ranks in (13, 25))
    assert max(few.messages.values()) == max(many.messages.values())


@pytest.mark.parametrize("ranks", [3, 16])
def test_buffers_behind_a_stalled_disk_stay_within_an_eighth_of_the_limit(ranks):
    limit = 16 << 20
    assert 0 < scale.count_buffers(ranks, limit, quiet_seconds=0.2) <= limit / 8 + limit / 48
