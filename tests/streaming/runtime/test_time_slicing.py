import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from polars_spmd.streaming.runtime import time_slicing
from polars_spmd.streaming.runtime.time_slicing import CpuShare, TimeSlicer
from tests.collectives.support import PATIENCE, eventually

ALWAYS_BUSY = time_slicing._FOR_LATENCY._replace(busy_load=0)


@pytest.fixture
def slicer(monkeypatch):
    """On cores that are always busy, and where no time is ever up."""
    for name, value in {"_IDLE_LOAD": 0, "_SLICE": 1e9, "_LONGEST_SLICE": 1e9}.items():
        monkeypatch.setattr(time_slicing, name, value)
    for name in ("_FOR_THROUGHPUT", "_FOR_LATENCY"):
        monkeypatch.setattr(time_slicing, name, ALWAYS_BUSY)
    monkeypatch.setattr(time_slicing, "_OVERDUE", 2 * PATIENCE)
    return TimeSlicer()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


def large(slicer, priority=0):
    share = CpuShare(slicer, priority)
    share.takes_turns = True
    return share


def compute(share, log):
    with share.computing():
        log.append(share)


def test_large_queries_take_turns_and_a_small_one_never_waits(slicer, pool):
    first, second, third, small, log = *(large(slicer) for _ in range(3)), CpuShare(slicer), []
    with first.computing():
        waiting = [pool.submit(compute, each, log) for each in (third, second)]
        eventually(lambda: len(slicer.paused) == 2)
        compute(small, log)
        compute(first, log)
    for each in waiting:
        each.result(PATIENCE)
    assert log == [small, first, second, third]
    assert not slicer.computing


def test_a_turn_passes_on_at_a_pause_once_its_time_is_up(slicer, pool, monkeypatch):
    first, second, log = large(slicer), large(slicer), []
    with first.computing():
        pool.submit(compute, second, log)
        eventually(lambda: slicer.paused)
        first.pause()
        assert log == []
        monkeypatch.setattr(time_slicing, "_SLICE", 0)
        first.pause()
        assert log == [second]


@pytest.mark.parametrize(
    ("name", "value"),
    [("_FOR_THROUGHPUT", ALWAYS_BUSY._replace(busy_load=math.inf)), ("_OVERDUE", 0)],
)
def test_a_query_that_is_stuck_in_its_turn_keeps_nobody_out(slicer, pool, monkeypatch, name, value):
    first, second, log = large(slicer), large(slicer), []
    with first.computing():
        waiting = pool.submit(compute, second, log)
        eventually(lambda: slicer.paused)
        monkeypatch.setattr(time_slicing, name, value)
        waiting.result(PATIENCE)
    assert log == [second]


def test_a_higher_priority_takes_the_cores_at_once_and_an_ended_query_stops_waiting(slicer, pool):
    low, ending, log = large(slicer), CpuShare(slicer), []
    with low.computing():
        compute(high := large(slicer, 1), log)
        paused, ended = pool.submit(low.pause), pool.submit(ending.pause)
        eventually(lambda: len(slicer.paused) == 2)
        ending.end()
        ended.result(PATIENCE)
        assert not paused.done()
        high.end()
        paused.result(PATIENCE)
    assert log == [high]


def test_short_queries_do_not_keep_others_paused_behind_an_idle_one(slicer, pool, monkeypatch):
    monkeypatch.setattr(time_slicing, "_IDLE_LOAD", math.inf)
    monkeypatch.setattr(time_slicing, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(time_slicing, "_LONGEST_PAUSE", 2 * PATIENCE)
    monkeypatch.setattr(time_slicing, "_RESUMED_SECONDS", PATIENCE)
    low, _idle = CpuShare(slicer), CpuShare(slicer, 1)
    paused = pool.submit(low.pause)
    eventually(lambda: CpuShare(slicer, 1).end() or paused.done())
    short = CpuShare(slicer, 1)
    assert slicer.is_outranked(low)
    short.end()
    assert not slicer.is_outranked(low)
