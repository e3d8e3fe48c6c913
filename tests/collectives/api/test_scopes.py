import asyncio
import contextvars
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import polars_spmd as spmd
from tests.collectives.support import on_another_thread, run_query, wait_for


def next_id(comm):
    with spmd.reserve_op_id(comm) as op_id:
        return op_id


def test_nested_scopes_give_equal_ids_and_leave_the_outer_count_alone():
    def program(comm):
        ids = [next_id(comm)]
        with spmd.collective_id_scope(comm):
            ids.append(next_id(comm))
            with spmd.collective_id_scope(comm, "inner"):
                ids.append(next_id(comm))
                assert comm.allgather(comm.rank) == [0, 1, 2]
                for _ in range(comm.rank):
                    next_id(comm)
            ids.append(next_id(comm))
        return [*ids, next_id(comm)]

    first, *others = spmd.run_threads(program, 3)
    assert others == [first, first]
    assert [str(op_id) for op_id in first] == [
        "threads/0",
        "threads/1/0",
        "threads/1/'inner'#0/0",
        "threads/1/1",
        "threads/2",
    ]


def test_named_scopes_match_whatever_order_threads_open_them_in():
    def program(comm):
        results = {}

        def work(name, has_opened):
            with spmd.collective_id_scope(comm, name):
                has_opened.set()
                results[name] = next_id(comm), comm.allgather((name, comm.rank))

        names = [f"job {number}" for number in range(32)]
        random.Random(comm.rank).shuffle(names)
        with ThreadPoolExecutor(len(names)) as pool:
            for name in names:
                pool.submit(work, name, has_opened := threading.Event())
                wait_for(has_opened)
        return results

    first, *others = spmd.run_threads(program, 3)
    assert others == [first, first]
    assert len(first) == 32
    for name, (_, values) in first.items():
        assert values == [(name, rank) for rank in range(3)]


def test_work_on_a_second_communicator_shifts_no_id_on_the_first():
    def program(comm):
        half = comm.split(comm.rank % 2)
        with spmd.collective_id_scope(comm):
            for _ in range(5 * (comm.rank % 2)):
                with spmd.collective_id_scope(half):
                    half.barrier()
                run_query(half)
            return next_id(comm), next_id(half)

    (first_0, second_0), (first_1, second_1), rank_2, _ = spmd.run_threads(program, 4)
    assert first_0 == first_1
    assert rank_2 == (first_0, second_0)
    assert second_0.communicator != second_1.communicator


def test_no_id_is_given_twice():
    def program(comm):
        ids = []
        for _ in range(20):
            for each in (comm, comm.split(0)):
                for name in (None, "same", "", "0"):
                    with spmd.collective_id_scope(each, name):
                        ids += [next_id(each), next_id(each)]
                ids.append(next_id(each))
        return ids

    ids, same = spmd.run_threads(program, 2)
    assert ids == same
    assert len(set(ids)) == len(set(map(str, ids))) == len(ids) == 360
    assert sorted(pickle.loads(pickle.dumps(ids))) == sorted(ids)


def test_a_scope_that_only_one_rank_enters_shifts_nothing_if_it_has_a_name():
    def program(comm):
        if comm.rank == 0:
            with spmd.collective_id_scope(comm, "alone"):
                next_id(comm)
        return comm.allgather(next_id(comm))

    for first, second in spmd.run_threads(program, 2):
        assert first == second


def test_a_reserved_id_is_good_for_one_collective_on_any_thread():
    def program(comm):
        with spmd.reserve_op_id(comm) as op_id:
            values = on_another_thread(lambda: comm.allgather(comm.rank, op_id=op_id))
            with pytest.raises(spmd.ScopeError, match="already used"):
                comm.barrier(op_id=op_id)
        with spmd.collective_id_scope(comm):
            expired = next_id(comm)
        with pytest.raises(spmd.ScopeError, match="scope is closed"):
            comm.barrier(op_id=expired)
        with pytest.raises(spmd.ScopeError, match="another communicator"):
            comm.barrier(op_id=next_id(comm.split(0)))
        return values

    assert spmd.run_threads(program, 2) == [[0, 1]] * 2


def open_unnamed_scope(comm):
    with spmd.collective_id_scope(comm):
        pass


def run_in_a_task(call):
    async def main():
        call()

    asyncio.run(main())


def run_in_a_copied_context(call):
    context = contextvars.copy_context()
    on_another_thread(lambda: context.run(call))


@pytest.mark.parametrize(
    "call", [spmd.Communicator.barrier, next_id, open_unnamed_scope, run_query]
)
@pytest.mark.parametrize("elsewhere", [on_another_thread, run_in_a_task, run_in_a_copied_context])
def test_only_the_owner_takes_ids_in_order(call, elsewhere):
    def program(comm):
        with spmd.collective_id_scope(comm):
            with pytest.raises(spmd.ScopeError, match=r"collective_id_scope\(comm, name="):
                elsewhere(lambda: call(comm))
            return next_id(comm).index

    assert spmd.run_threads(program, 1) == [0]


def test_tasks_own_the_named_scopes_that_they_open():
    def program(comm):
        async def work(name):
            with spmd.collective_id_scope(comm, name):
                await asyncio.sleep(0)
                op_id = next_id(comm)
                return await asyncio.to_thread(comm.allgather, name, op_id=op_id)

        async def main():
            return await asyncio.gather(*map(work, "ab" if comm.rank else "ba"))

        return sorted(asyncio.run(main()))

    assert spmd.run_threads(program, 2) == [[["a", "a"], ["b", "b"]]] * 2


def test_one_name_cannot_be_open_twice():
    def program(comm):
        def open_again():
            with spmd.collective_id_scope(comm, "load"):
                pass

        with spmd.collective_id_scope(comm, "load"):
            with pytest.raises(spmd.ScopeError, match="'load' is already open"):
                on_another_thread(open_again)
            return next_id(comm)

    assert spmd.run_threads(program, 1)[0].scope == (("'load'", 0),)


def test_a_closed_scope_gives_no_more_ids():
    def program(comm):
        with spmd.collective_id_scope(comm):
            context = contextvars.copy_context()
        for call in (comm.barrier, lambda: comm.send(1, 0)):
            with pytest.raises(spmd.ScopeError, match="/0 is closed"):
                context.run(call)

    spmd.run_threads(program, 1)


def test_scopes_must_be_left_innermost_first():
    def program(comm):
        outer, inner = spmd.collective_id_scope(comm), spmd.collective_id_scope(comm)
        outer.__enter__()
        inner.__enter__()
        with pytest.raises(spmd.ScopeError, match="out of order"):
            outer.__exit__(None, None, None)
        inner.__exit__(None, None, None)
        return str(next_id(comm))

    assert spmd.run_threads(program, 1) == ["threads/1"]


def test_sends_stay_in_their_scope():
    def program(comm):
        received = []
        for name in "ab" if comm.rank == 0 else "ba":
            with spmd.collective_id_scope(comm, name):
                comm.send(name, 1) if comm.rank == 0 else received.append(comm.recv(0))
        return received

    assert spmd.run_threads(program, 2)[1] == ["b", "a"]
