"""Runs the conformance suite on each transport."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.transports.threads import connect_threads
from tests.collectives.tcp_ranks import run_on_tcp, tcp_transports
from tests.collectives.transports.conformance import COLLECTIVE_CHECKS, RANKS, TRANSPORT_CHECKS
from tests.support.mpi_launch import run_script

# Processes are slow to start, so one job runs all checks and each test looks up its own.
MPI_JOB = """
    import os
    from mpi4py import MPI
    import polars_spmd as spmd
    from polars_spmd.collectives.transports.mpi import MPITransport
    from tests.collectives.transports.conformance import COLLECTIVE_CHECKS, TRANSPORT_CHECKS

    world = spmd.world(timeout=30)
    for check in TRANSPORT_CHECKS:
        transport = MPITransport(MPI.COMM_WORLD, 30)
        check(transport)
        transport.close()
        os.write(1, f"{check.__name__} passed\\n".encode())
    for check in COLLECTIVE_CHECKS:
        check(world.split(0))
        os.write(1, f"{check.__name__} passed\\n".encode())
"""


@pytest.mark.parametrize("connect", [connect_threads, tcp_transports])
@pytest.mark.parametrize("check", TRANSPORT_CHECKS)
def test_transport_in_one_process(check, connect):
    def run(transport):
        check(transport)
        transport.close()

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(run, connect(RANKS)))


@pytest.mark.parametrize("check", COLLECTIVE_CHECKS)
def test_collectives_on_threads(check):
    spmd.run_threads(check, RANKS)


@pytest.mark.parametrize("check", COLLECTIVE_CHECKS)
def test_collectives_on_tcp(check):
    run_on_tcp(check, RANKS)


@pytest.fixture(scope="module")
def mpi_job():
    return run_script(MPI_JOB, RANKS, timeout=100, check=False)


@pytest.mark.parametrize("check", TRANSPORT_CHECKS + COLLECTIVE_CHECKS)
def test_on_mpi(mpi_job, check):
    assert mpi_job.stdout.splitlines().count(f"{check.__name__} passed") == RANKS, mpi_job.stderr


def test_the_mpi_job_ends_cleanly(mpi_job):
    assert (mpi_job.returncode, mpi_job.stderr) == (0, "")
