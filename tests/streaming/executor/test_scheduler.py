"""The scheduler alone, on tasks that the test holds and releases."""

import threading
from functools import partial
from random import Random

import pytest

from polars_spmd.streaming.executor.scheduler import Scheduler, Task
from polars_spmd.streaming.memory.pool import MemoryPool
from tests.collectives.support import PATIENCE, wait_for
from tests.streaming.memory.support import lone_context

LIMIT = 1000


@pytest.fixture
def pool(tmp_path):
    return MemoryPool(LIMIT, str(tmp_path))


def task(run, *groups, memory=1):
    return Task(run, groups, lambda: memory)


def run_all(context, tasks):
    try:
        Scheduler(context).run(task(lambda: None, tasks))
    finally:
        for thread in context.threads:
            thread.join(PATIENCE)


def test_independent_tasks_run_together(pool):
    together = threading.Barrier(3, timeout=PATIENCE)
    context = lone_context(pool, concurrent_stages=2)
    run_all(context, [task(together.wait) for _ in range(3)])
    assert len(context.threads) == 2
    assert context.workspace.reserve_concurrent(LIMIT // 4)


@pytest.mark.parametrize("memory", [LIMIT // 4 + 1, float("inf")])
def test_a_task_without_room_waits_for_its_turn(pool, memory):
    seen = []

    def note(number):
        seen.append((number, threading.current_thread()))

    run_all(lone_context(pool), [task(partial(note, n), memory=memory) for n in range(5)])
    assert seen == [(number, threading.current_thread()) for number in range(5)]


def test_tasks_ahead_of_their_turn_take_a_quarter_of_the_limit_together(pool):
    released = threading.Event()
    context = lone_context(pool, concurrent_stages=8)

    def first():
        assert len(context.threads) == 2
        # What they may take does not stand in the way of the task whose turn it is.
        context.workspace.require(LIMIT, "a table")
        released.set()

    held = [task(partial(wait_for, released), memory=LIMIT // 10) for _ in range(6)]
    run_all(context, [task(first, memory=float("inf")), *held])


def test_a_later_group_is_asked_for_only_once_the_earlier_is_done(pool):
    events = []

    def groups():
        yield [task(partial(events.append, "first"))]
        events.append("asked")
        yield [task(partial(events.append, "second"))]

    run_all(lone_context(pool), [Task(partial(events.append, "last"), groups())])
    assert events == ["first", "asked", "second", "last"]


def test_an_error_ahead_of_its_turn_is_raised_and_ends_the_run(pool):
    has_failed, ran = threading.Event(), []

    def fail():
        has_failed.set()
        raise KeyError("ahead")

    failing = task(fail)
    after = task(partial(ran.append, "after"), [failing])
    with pytest.raises(KeyError, match="ahead"):
        run_all(lone_context(pool), [task(partial(wait_for, has_failed), memory=LIMIT), after])
    assert not ran


def test_tasks_take_their_turns_if_no_thread_can_be_started(pool, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    seen = []
    run_all(lone_context(pool), [task(partial(seen.append, number)) for number in range(5)])
    assert seen == list(range(5))


@pytest.mark.parametrize("seed", range(30))
def test_ranks_that_start_collective_tasks_in_other_orders_never_deadlock(tmp_path, seed):
    """Half of the tasks wait for all ranks, and each rank has few threads, and little memory."""
    ranks, random = 3, Random(seed)
    edges = [random.sample(range(at), min(at, random.choice([0, 0, 1, 2]))) for at in range(40)]
    meetings = [random.random() < 0.5 and threading.Barrier(ranks, timeout=PATIENCE) for _ in edges]
    orders = [[] for _ in range(ranks)]

    def work(rank):
        def run(number):
            assert set(edges[number]) <= set(orders[rank])
            if meetings[number]:
                meetings[number].wait()
            orders[rank].append(number)

        pool, own = MemoryPool(LIMIT, str(tmp_path)), Random(f"{seed} {rank}")
        context = lone_context(pool, concurrent_stages=rank, stage_order_seed=own.random())
        tasks = []
        for number, needs in enumerate(edges):
            groups = ([tasks[at]] for at in needs)
            tasks.append(task(partial(run, number), *groups, memory=own.choice([1, 200, LIMIT])))
        run_all(context, tasks[::-1])

    threads = [threading.Thread(target=work, args=[rank]) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert [sorted(order) for order in orders] == [list(range(len(edges)))] * ranks
