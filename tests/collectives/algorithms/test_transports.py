"""Runs the array checks on each transport."""

import pytest

import polars_spmd as spmd
from tests.collectives.algorithms.checks import ARRAY_CHECKS
from tests.collectives.tcp_ranks import run_on_tcp
from tests.support.mpi_launch import run_script


@pytest.mark.parametrize("check", ARRAY_CHECKS)
def test_on_threads(check):
    spmd.run_threads(check, 3)


@pytest.mark.parametrize("check", ARRAY_CHECKS)
def test_on_tcp(check):
    run_on_tcp(check, 3)


def test_on_mpi():
    job = """
        import polars_spmd as spmd
        from tests.collectives.algorithms.checks import ARRAY_CHECKS

        comm = spmd.world(timeout=30)
        for check in ARRAY_CHECKS:
            check(comm)
        if comm.allreduce(1) == 3 and comm.rank == 0:
            print("passed")
    """
    assert run_script(job, 3, timeout=100).stdout == "passed\n"
