"""The plugin under `mpirun -n 3 pytest`. One launch runs a suite with every kind of ending."""

import json

import pytest

from tests.support.mpi_launch import run_python

CONFTEST = """
import json, pathlib
from polars_spmd.collectives.bootstrap.rank_process import launched_rank

reports = {}

def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        reports[report.head_line] = [report.outcome, report.longreprtext]

def pytest_sessionfinish():
    pathlib.Path(__file__).with_name(f"{launched_rank()}.json").write_text(json.dumps(reports))
"""

SUITE = """
import os, threading
import polars as pl, pytest
from polars_spmd.collectives.bootstrap.rank_process import launched_rank
from polars_spmd.testing import assert_matches_polars

pytestmark = pytest.mark.spmd(3)

def test_fails(spmd_comm):
    assert [1, 2] == [1, 3 if spmd_comm.rank == 1 else 2]
    spmd_comm.barrier()

@pytest.mark.spmd(3, timeout=2)
def test_hangs(spmd_comm):
    if spmd_comm.rank == 2:
        threading.Event().wait()
    spmd_comm.barrier()

@pytest.fixture
def broken_on_rank_2():
    if launched_rank() == 2:
        raise OSError("no such disk")

def test_setup(spmd_comm, broken_on_rank_2):
    spmd_comm.barrier()

@pytest.mark.skipif(launched_rank() == 1, reason="not on rank 1")
def test_skips(spmd_comm):
    spmd_comm.barrier()

@pytest.mark.spmd(ranks=[1, 2, 3, 4])
def test_passes(spmd_comm, spmd_engine):
    assert len(set(spmd_comm.allgather(os.getpid()))) == spmd_comm.size
    rows = spmd_engine.partitioned(pl.DataFrame({"a": [spmd_comm.rank, 5]}))
    assert_matches_polars(rows.sort("a"), spmd_engine)
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Each process's reports, by test."""
    folder = tmp_path_factory.mktemp("suite")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_suite.py").write_text(SUITE)
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", "--color=no", folder]
    job = run_python(arguments, 3, timeout=100, check=False)
    assert job.returncode == 1, job.stdout + job.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def test_all_processes_report_the_same_outcomes(reports):
    for by_test in reports:
        assert {name: outcome for name, (outcome, _) in by_test.items()} == {
            "test_fails[ranks3]": "failed",
            "test_hangs[ranks3]": "failed",
            "test_setup[ranks3]": "failed",
            "test_skips[ranks3]": "skipped",
            "test_passes[ranks1]": "passed",
            "test_passes[ranks2]": "passed",
            "test_passes[ranks3]": "passed",
            "test_passes[ranks4]": "skipped",
        }


@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        ("test_fails", ["At index 1 diff: 2 != 3", "Raised on rank 1"]),
        ("test_hangs", ["waiting in barrier", "rank 2 has not", "threading.Event().wait()"]),
        ("test_setup", ["OSError: no such disk", "Raised on rank 2"]),
        ("test_skips", ["not on rank 1"]),
    ],
)
def test_all_processes_report_the_cause(reports, test, phrases):
    for by_test in reports:
        _, text = by_test[f"{test}[ranks3]"]
        for phrase in phrases:
            assert phrase in text
