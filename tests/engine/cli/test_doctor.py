import dataclasses
import os
import re
import socket

import pytest

from polars_spmd.engine.cli import main
from polars_spmd.engine.cli.hosts import by_host, own_resources
from polars_spmd.engine.launcher.mpiexec import find_library
from tests.engine.cli.support import write_program
from tests.support.mpi_launch import environment, run_python

BANDWIDTH = r"Bandwidth +\d+\.\d+ GB/s within a host"


@pytest.mark.mpi
def test_alone_it_tries_a_job_and_looks_at_the_host(tmp_path, monkeypatch, capsys):
    other = "(Open MPI) 5.0.8" if find_library().dialect == "MPICH" else "HYDRA 4.3.1"
    write_program(tmp_path / "mpirun", f"echo '{other}'")
    write_program(tmp_path / "nvidia-smi", "echo Some GPU; echo Some GPU")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert re.search(BANDWIDTH, report)
    assert "not in a job" in report
    assert "Ranks" not in report
    for text in (str(find_library()), socket.gethostname(), "2 x Some GPU", "mpirun comes first"):
        assert text in report


def test_under_a_launcher_rank_0_reports_for_all():
    report = run_python(["-m", "polars_spmd", "doctor"], 2).stdout
    assert len(re.findall(BANDWIDTH, report)) == 1
    assert re.search(r"Ranks +0, 1\n", report)


def test_missing_mpi_is_no_failure(tmp_path, monkeypatch, capsys):
    (tmp_path / "mpi4py.py").write_text("raise ImportError(\"No module named 'mpi4py'\")")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["doctor"]) == 0
    assert "MPI is not installed. Install 'polars-spmd[mpich]'" in capsys.readouterr().out


@pytest.mark.mpi
def test_a_job_that_fails_is_a_problem(tmp_path, monkeypatch, capsys):
    (tmp_path / "polars.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{environment()['PYTHONPATH']}")
    assert main(["doctor"]) == 1
    assert re.search(r"(?s)Problem: a job of 2 ranks failed.*Fix:", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("ranks", "changes", "expected"),
    [
        (2, {}, None),
        (5, {"threads": 1}, "Warning: 5 ranks share 4 cores"),
        (2, {"threads": 4}, "Warning: 8 Polars threads share 4 cores"),
        (2, {"cores": 2}, "Warning: 4 Polars threads share 2 cores"),
        (1, {"cpus": frozenset({0}), "cores": 1}, "to 1 of 4 cores"),
        (2, {"spill_free": None}, "Problem: the spill folder"),
        (2, {"spill_free": 1 << 20}, "has only 1.0 MiB"),
        (2, {"spill_file_system": "tmpfs"}, "is in memory"),
    ],
)
def test_what_is_wrong_with_a_host(ranks, changes, expected, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "8")
    sound = {"cpus": frozenset(range(4)), "cores": 4, "offered_cores": 4, "threads": 2}
    sound |= {"spill_free": 1 << 40, "spill_file_system": "ext4"}
    [host] = by_host([dataclasses.replace(own_resources(), **sound | changes)] * ranks)
    findings = [str(each) for each in host.findings()]
    assert len(findings) == (expected is not None)
    assert all(expected in each and "Fix: " in each for each in findings)
