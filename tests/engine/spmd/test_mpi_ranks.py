"""Concurrent and failing queries on real processes. The programs are in `mpi_jobs.py`."""

import json
import os

import pytest

from tests.engine.spmd import mpi_jobs
from tests.support.mpi_launch import run_python, run_script

LAUNCHES = int(os.environ.get("SPMD_TEST_LAUNCHES", 1))
QUERIES = int(os.environ.get("SPMD_TEST_QUERIES", 500))


def run_job(*arguments, timeout=100, **options):
    return run_python(
        ["-m", "tests.engine.spmd.mpi_jobs", *arguments], 3, timeout=timeout, **options
    )


@pytest.fixture(scope="module")
def cases():
    return run_job("each_case", env={"PYTHONHASHSEED": "random"}, check=False)


@pytest.mark.parametrize("case", mpi_jobs.CASES)
def test_case(cases, case):
    assert case.__name__ in cases.stdout.split(), cases.stderr


@pytest.mark.parametrize("launch", range(LAUNCHES))
@pytest.mark.parametrize("failing", [False, True])
def test_64_queries_from_64_threads_in_another_order_on_each_rank(failing, launch):
    assert run_job("sixty_four_threads", failing).stdout.count("starts in the order") == 3


@pytest.mark.parametrize("launch", range(LAUNCHES))
def test_64_queries_with_collectives_of_their_own_while_some_end_early(launch):
    assert run_job("sixty_four_steps").stdout.count("starts in the order") == 3


@pytest.mark.timeout(120 + QUERIES // 5)
def test_resources_stay_flat_over_many_queries():
    job = run_job("many_small_queries", QUERIES, timeout=100 + QUERIES // 5)
    print(job.stdout)
    for _warming_up, first, *_, last in json.loads(job.stdout):
        growth = {name: last[name] - first[name] for name in first}
        assert last["records"] <= 2  # The barrier and the next query, which others have begun.
        assert growth["files"] == 0
        # The planners' pool and Polars' own grow on demand.
        assert growth["python_threads"] <= 3
        assert growth["threads"] <= 8
        # Polars 2.2 loses one small object each time that it reads a frame from the wire.
        assert growth["python_blocks"] < 1000 + 4 * (QUERIES * 3 // 5)
        assert growth["resident_kib"] < 20_000


def test_a_short_query_does_not_wait_for_a_long_one_on_one_polars_thread():
    run_script(
        """
        import polars as pl, polars_spmd as spmd, pytest
        from tests.engine.support import Endless, assert_usable

        with spmd.SPMDEngine() as engine:
            assert pl.thread_pool_size() == 1
            endless = Endless(engine)
            running = endless.query.collect(engine=engine, background=True)
            endless.started.wait()
            assert_usable(engine)
            assert running.fetch() is None
            engine.comm.barrier()
            if engine.rank == 1:
                running.cancel()
            pytest.raises(spmd.QueryCancelledError, running.fetch_blocking)
            endless.wait_until_stopped()
        """,
        ranks=2,
        env={"POLARS_MAX_THREADS": "1"},
    )


def test_engines_on_overlapping_mpi4py_communicators():
    run_script(
        """
        import polars_spmd as spmd
        from mpi4py import MPI
        from tests.engine.support import assert_usable, own_numbers

        world = MPI.COMM_WORLD
        pair = world.Split(int(world.rank == 0), key=-world.rank)
        with spmd.SPMDEngine(world) as everyone, spmd.SPMDEngine(pair) as some:
            assert (some.rank, some.size) == (pair.rank, pair.size)
            running = own_numbers(everyone).collect(engine=everyone, background=True)
            assert_usable(some)
            assert running.fetch_blocking().height == 12
        assert world.allreduce(1) == 3 and pair.allreduce(1) == pair.size
        pair.Free()
        """,
        ranks=3,
    )


@pytest.mark.parametrize("chosen", [None, "5"])
def test_ranks_divide_the_hosts_cores_unless_the_user_chose(monkeypatch, chosen):
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    source = """
        import os, polars as pl, polars_spmd as spmd
        with spmd.SPMDEngine():
            os.write(1, b"%d " % pl.thread_pool_size())
    """
    job = run_script(source, ranks=2, env={"POLARS_MAX_THREADS": chosen} if chosen else None)
    first, second = map(int, job.stdout.split())
    assert first == second
    assert first == 5 if chosen else 1 <= first <= max(1, len(os.sched_getaffinity(0)) // 2)


def test_only_one_thread_creates_engines_on_the_launched_ranks():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import polars_spmd as spmd

        def in_a_named_scope():
            with spmd.collective_id_scope(world, "other"), spmd.SPMDEngine(world) as engine:
                return engine.size

        world = spmd.world()
        with spmd.SPMDEngine(), ThreadPoolExecutor(1) as pool:
            assert isinstance(pool.submit(spmd.SPMDEngine).exception(), spmd.ScopeError)
            assert pool.submit(in_a_named_scope).result() == 2
        spmd.SPMDEngine().close()
    """
    run_script(source, 2)
