"""What `polars-spmd run` decides before it starts anything."""

import os
import sysconfig

import pytest

from polars_spmd.common.errors import CommandError
from polars_spmd.engine.cli import main, run
from polars_spmd.engine.launcher import mpiexec
from polars_spmd.engine.launcher.mpiexec import Mpiexec, MpiLibrary, find_launcher
from polars_spmd.engine.launcher.placement import Placement, place
from tests.engine.cli.support import write_program

MPICH = "echo 'HYDRA build details:\n    Version:  4.3.1'"
OPEN_MPI = "echo 'mpiexec (Open MPI) 5.0.8'"


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "POLARS_MAX"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").touch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 2", "name the script"),
        ("-n 2 missing.py", "there is no script at /"),
        ("-n 2 .", "there is no script at /"),
        ("-n 2 python job.py", "leave out `python`"),
        ("job.py -n 2", "how many ranks to start, before the script"),
        ("--hosts a,,b job.py", "'' is not a host"),
        ("--hosts a:0 job.py", "'a:0' is not a host"),
        ("--hosts a:2,b job.py", "for each of --hosts"),
        ("-n 4 --hosts a:2,b:1 job.py", "adds up to 3 ranks, not 4"),
        ("-n 1 --hosts a,b job.py", "too few for 2 hosts"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, capsys):
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("count", ["0", "-1", "two"])
def test_the_number_of_ranks_is_positive(count, capsys):
    with pytest.raises(SystemExit):
        main(["run", "-n", count, "job.py"])
    assert "at least 1" in capsys.readouterr().err


def test_ranks_do_not_each_start_a_job(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert main(["run", "-n", "4", "job.py"]) == 2
    assert "already one of several ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ranks", "hosts", "expected"),
    [
        (None, "a,b", {"a": 1, "b": 1}),
        (8, "a, b,10.0.0.3", {"a": 3, "b": 3, "10.0.0.3": 2}),
        (None, "a:4,b:2", {"a": 4, "b": 2}),
        (None, "a,b,a", {"a": 2, "b": 1}),
    ],
)
def test_ranks_are_spread_over_the_hosts(ranks, hosts, expected):
    assert place(ranks, hosts) == Placement(sum(expected.values()), expected)


def test_in_a_slurm_job_the_allocation_decides_and_variables_are_passed_on(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "6", "MY_KEY": "secret"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(run, "find_launcher", lambda: Mpiexec("mpiexec", "Open MPI", "5.0.8"))
    monkeypatch.setattr(run, "supervise", lambda *job: job[:2])
    command, environment = main(["run", "job.py"])
    words = " ".join(command)
    assert "-n 6" in words
    assert "-x MY_KEY" in words
    assert not any(text in words for text in ("secret", "SLURM", "--host"))
    assert "POLARS_MAX_THREADS" not in environment


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a launcher into one of three folders, which are then all that PATH holds."""
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "environment"))
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    return lambda path, shell: str(write_program(tmp_path / path, shell))


@pytest.mark.parametrize(
    "path", ["library/bin/mpirun", "environment/mpiexec", "second/mpiexec.openmpi"]
)
def test_the_launcher_is_the_one_of_the_library(path, install, tmp_path):
    install("first/mpiexec", MPICH)
    install("first/mpirun", "echo 'mpirun (Open MPI) 4.1.4'")
    install("second/mpirun", "exit 1")
    expected = install(path, OPEN_MPI)
    library = MpiLibrary("Open MPI", "5.0.8", str(tmp_path / "library/lib/libmpi.so"))
    assert find_launcher(library).path == expected


def test_a_library_that_derives_from_mpich_takes_its_launcher(install):
    expected = install("first/mpiexec", MPICH)
    assert find_launcher(MpiLibrary("MVAPICH", "3.0.0", None)).path == expected


def test_the_launcher_of_another_library_is_refused(install):
    install("first/mpirun", OPEN_MPI)
    with pytest.raises(CommandError, match=r"uses MPICH 4\.3\.1.*mpirun belongs to Open MPI"):
        find_launcher(MpiLibrary("MPICH", "4.3.1", None))


def test_a_missing_library_names_the_extras(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    with pytest.raises(CommandError, match=r"cannot load MPI library.*polars-spmd\[mpich\]"):
        mpiexec.find_library()
