import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import combinations

import numpy as np
import pytest

import polars_spmd as spmd
from tests.collectives.support import (
    PATIENCE,
    eventually,
    on_another_thread,
    records_held,
    wait_for,
)
from tests.support.mpi_launch import run_script

ALL = 2**20


def lease(comm, count):
    with spmd.lease_op_ids(comm, count) as ids:
        return ids


def error_of(function, *args):
    with pytest.raises(BaseException) as caught:  # noqa: PT011
        function(*args)
    return caught.value


def are_disjoint(ranges):
    return all(a.stop <= b.start or b.stop <= a.start for a, b in combinations(ranges, 2))


@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_get_equal_ranges_that_come_back_and_wrap_around(ranks):
    def program(comm):
        with spmd.lease_op_ids(comm, np.int64(5)) as held:
            others = [lease(comm, 400_000) for _ in range(3)]
        whole = lease(comm, ALL)
        eventually(lambda: records_held(comm) == 0)
        return held, others, whole

    others = [range(5, 400_005), range(400_005, 800_005), range(5, 400_005)]
    assert spmd.run_threads(program, ranks) == [(range(5), others, range(ALL))] * ranks


def test_leases_may_end_in_any_order_and_on_any_thread():
    def program(comm):
        first, second = spmd.lease_op_ids(comm, ALL - 1), spmd.lease_op_ids(comm, 1)
        ranges = [first.__enter__(), second.__enter__()]
        on_another_thread(lambda: first.__exit__(None, None, None))
        ranges.append(lease(comm, ALL - 1))
        second.__exit__(None, None, None)
        return ranges

    assert (
        spmd.run_threads(program, 2) == [[range(ALL - 1), range(ALL - 1, ALL), range(ALL - 1)]] * 2
    )


def test_a_lease_avoids_what_any_of_its_ranks_holds_elsewhere():
    def program(comm):
        alone = comm.split(comm.rank)
        with spmd.lease_op_ids(alone, 10 * (comm.rank + 1)) as own:
            return own, lease(comm, ALL - 20), str(error_of(lease, comm, ALL - 19))

    (own0, shared0, error), (own1, shared1, _) = spmd.run_threads(program, 2)
    # Each thread is a rank with a pool of its own.
    assert (own0, own1) == (range(10), range(20))
    assert shared0 == shared1 == range(20, ALL)
    assert f"{ALL - 19} in a row are needed" in error
    assert f"at most {ALL - 20} in a row" in error


def test_concurrent_leases_on_a_ring_of_communicators_fill_the_pool_exactly():
    def program(comm):
        pairs = [comm.split(0 if comm.rank != absent else None) for absent in range(3)]
        jobs = [(absent, name) for absent in range(3) if absent != comm.rank for name in "ab"]
        all_held = threading.Barrier(len(jobs), timeout=PATIENCE)

        def hold(job):
            absent, name = job
            with (
                spmd.collective_id_scope(pairs[absent], name),
                spmd.lease_op_ids(pairs[absent], ALL // 6) as ids,
            ):
                all_held.wait()
                everywhere.wait()
                return job, ids

        with ThreadPoolExecutor(len(jobs)) as pool:
            return dict(pool.map(hold, jobs[::-1] if comm.rank % 2 else jobs))

    everywhere = threading.Barrier(12, timeout=PATIENCE)
    results = spmd.run_threads(program, 3)
    merged = results[0] | results[1] | results[2]
    assert all(ids == merged[job] for result in results for job, ids in result.items())
    assert len(merged) == 6
    assert are_disjoint(merged.values())


def test_a_lease_that_waits_for_a_rank_holds_up_no_other():
    def program(comm):
        def named(name):
            with spmd.collective_id_scope(comm, name):
                return lease(comm, 3)

        if comm.rank == 1:
            wait_for(is_waiting)
            return named("quick"), named("slow")
        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(named, "slow")
            eventually(lambda: records_held(comm) >= 2)
            is_waiting.set()
            return named("quick"), slow.result()

    is_waiting = threading.Event()
    assert spmd.run_threads(program, 2) == [(range(3), range(3, 6))] * 2


@pytest.mark.parametrize(
    ("raised", "seen_by_others"), [(KeyError, KeyError), (SystemExit, spmd.QueryCancelledError)]
)
def test_a_failure_reaches_all_ranks_and_its_range_never_returns(raised, seen_by_others):
    def program(comm):
        def fail():
            with spmd.lease_op_ids(comm, 7):
                if comm.rank == 1:
                    raise raised("broken")

        error = error_of(fail)
        alone = comm.split(comm.rank)
        return type(error), type(error_of(lease, alone, ALL)), lease(comm, ALL - 7)

    rest = spmd.SPMDError, range(7, ALL)
    others = seen_by_others, *rest
    assert spmd.run_threads(program, 3) == [others, (raised, *rest), others]


def test_two_failures_at_once_give_one_error():
    def program(comm):
        def fail():
            with spmd.lease_op_ids(comm, 1):
                raise (KeyError, OSError)[comm.rank]("broken")

        return type(error_of(fail))

    assert len(set(spmd.run_threads(program, 2))) == 1


@pytest.mark.parametrize(
    ("count", "kind", "text"),
    [
        (0, ValueError, "count must be from 1 to 1048576, not 0"),
        (ALL + 1, ValueError, "count must be from 1 to 1048576"),
        (2.0, TypeError, "count must be an integer, not 2.0"),
        (True, TypeError, "count must be an integer, not True"),
        (3, spmd.CollectiveMismatchError, "rank 1: lease_op_ids(count=3)"),
    ],
)
def test_a_wrong_count_on_one_rank_raises_on_all_and_loses_nothing(count, kind, text):
    def program(comm):
        error = error_of(lease, comm, count if comm.rank else 2)
        return type(error), text in str(error), lease(comm, ALL)

    assert spmd.run_threads(program, 2) == [(kind, True, range(ALL))] * 2


def test_a_rank_that_skips_a_lease_is_named():
    def program(comm):
        with spmd.collective_id_scope(comm):
            error = error_of(lease, comm, 1) if comm.rank else None
        return error, lease(comm, ALL)

    _, (error, ids) = spmd.run_threads(program, 2)
    assert isinstance(error, spmd.CollectiveMismatchError)
    assert "rank 0 skipped" in str(error)
    assert ids == range(ALL)


def test_leases_that_end_in_opposite_orders_time_out():
    def program(comm):
        with ExitStack() as first, ExitStack() as second:
            first.enter_context(spmd.lease_op_ids(comm, 1))
            second.enter_context(spmd.lease_op_ids(comm, 2))
            (first, second)[comm.rank].close()

    with pytest.raises(spmd.CollectiveTimeoutError, match="lease_op_ids"):
        spmd.run_threads(program, 2, timeout=0.3)


def test_only_the_owner_of_a_scope_may_lease():
    def program(comm):
        with pytest.raises(spmd.ScopeError, match="lease_op_ids cannot take an ID here"):
            on_another_thread(lambda: lease(comm, 1))

    spmd.run_threads(program, 1)


def test_closing_a_generator_ends_its_lease_without_waiting():
    def program(comm):
        def holder():
            with spmd.lease_op_ids(comm, ALL) as ids:
                yield ids

        generator = holder()
        next(generator)
        if comm.rank == 1:
            wait_for(is_closed)
        generator.close()
        is_closed.set()
        comm.barrier()
        return lease(comm, ALL)

    is_closed = threading.Event()
    assert spmd.run_threads(program, 2) == [range(ALL)] * 2


def test_a_process_has_one_pool_for_all_its_mpi_communicators():
    run_script(
        """
        from mpi4py import MPI
        import polars_spmd as spmd

        world = spmd.world()
        with spmd.SPMDEngine(MPI.COMM_WORLD) as engine:
            with spmd.lease_op_ids(world, 4) as first, spmd.lease_op_ids(engine.comm, 4) as second:
                assert (first, second) == (range(4), range(4, 8))
        """,
        2,
    )
