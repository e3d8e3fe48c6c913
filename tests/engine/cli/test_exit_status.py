"""`polars-spmd run` returns 0 only if every rank has finished."""

import io
import os
import re
import signal
import socket
from contextlib import closing

import pytest

from polars_spmd.engine.launcher import rank_main, supervision
from polars_spmd.engine.launcher.reports import RankReports
from tests.collectives.support import eventually
from tests.engine.cli.support import write_program, write_ranked_script, write_script

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(60)]

JOIN = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
LEFT = "exited with status 0 before its script had finished"


def messages(capfd):
    return re.findall(r"polars-spmd.*", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("source", "message", "as_on_several_hosts"),
    [
        (f"{JOIN}\nif rank == 1: os._exit(0)\n{JOIN}", f"rank 1 {LEFT}", False),
        (f"{JOIN}\nif rank == 1: os._exit(0)\n{JOIN}", f"rank 1 {LEFT}", True),
        (f"import ctypes; {JOIN}\nif rank == 2: ctypes.CDLL(None).exit(0)\n{JOIN}", LEFT, False),
        (f"if rank == 1: os.execlp('true', 'true')\n{JOIN}", f"rank 1 {LEFT}", False),
        ("os._exit(0)", LEFT, False),
        (f"if rank == 1: sys.exit(0)\n{JOIN}", "rank 1 ended without joining", False),
        (f"{JOIN}\nif rank == 1: MPI.COMM_WORLD.Abort(0)\n{JOIN}", f"ranks finished|{LEFT}", True),
    ],
    ids=["_exit", "_exit, hosts", "C exit", "exec", "all", "sys.exit first", "Abort(0), hosts"],
)
def test_a_rank_that_leaves_with_status_0_fails_the_job(
    source, message, as_on_several_hosts, run_here, tmp_path, capfd
):
    script = write_ranked_script(tmp_path, source)
    assert run_here(script, as_on_several_hosts=as_on_several_hosts) == 1
    [line] = messages(capfd)
    assert re.search(message, line)


# As Polars does, which cannot be made to stop at the right moment.
READ_A_CSV_THAT_IS_CUT_SHORT = """
    import mmap, pathlib
    (path := pathlib.Path(__file__).with_suffix(".csv")).write_text("a\\n" * 100_000)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as rows:
        file.truncate(0)
        rows[-1]
"""


@pytest.mark.parametrize(
    ("death", "number", "cause", "as_on_several_hosts"),
    [
        ("os.kill(os.getpid(), 9)", signal.SIGKILL, "memory_limit", False),
        ("os.kill(os.getpid(), 9)", signal.SIGKILL, "memory_limit", True),
        (READ_A_CSV_THAT_IS_CUT_SHORT, signal.SIGBUS, "cut short", False),
    ],
    ids=["SIGKILL", "SIGKILL, hosts", "SIGBUS"],
)
def test_a_rank_that_is_killed_fails_the_job_and_is_named(
    death, number, cause, as_on_several_hosts, run_here, tmp_path, capfd
):
    script = write_ranked_script(tmp_path, f"{JOIN}\nif rank == 1: {death}\n{JOIN}")
    assert run_here(script, as_on_several_hosts=as_on_several_hosts) == 128 + number
    [line] = messages(capfd)
    assert f"rank 1 on {socket.gethostname()} was killed by {number.name}" in line
    assert cause in line


def test_an_error_before_the_package_is_imported_is_printed_once(run_here, tmp_path, capfd):
    source = f"{JOIN}\nif rank == 1: raise KeyError('mine')\nimport no_such_module"
    assert run_here(write_ranked_script(tmp_path, source)) == 1
    errors = capfd.readouterr().err
    assert errors.count("ModuleNotFoundError") == 1
    assert "KeyError: 'mine'\nRaised on rank 1" in errors


@pytest.mark.parametrize("label", [False, True])
def test_forks_and_sys_exit_succeed_and_reports_stay_out_of_the_output(
    label, run_here, tmp_path, capfd
):
    source = """
        for leave in (os._exit, sys.exit):
            if os.fork() == 0:
                leave(0)
            os.wait()
        print("out", rank)
        print("error", rank, file=sys.stderr)
        sys.exit(0)
    """
    script, outputs = write_ranked_script(tmp_path, source), []
    for as_on_several_hosts in (False, True):
        assert run_here(script, label=label, as_on_several_hosts=as_on_several_hosts) == 0
        outputs.append([sorted(text.splitlines(keepends=True)) for text in capfd.readouterr()])
    assert outputs[0] == outputs[1]
    assert [len(lines) for lines in outputs[0]] == [3, 3]


def test_a_launcher_that_hangs_after_a_failure_is_ended(tmp_path, monkeypatch):
    stuck = write_program(tmp_path / "mpiexec", '"$@"; exec sleep 100')
    monkeypatch.setattr(supervision, "_GRACE_AFTER_FAILURE", 0.1)
    with closing(RankReports(1, is_on_this_host=True)) as reports:
        script = write_script(tmp_path, "raise SystemExit(7)")
        command = [stuck, *rank_main.command([str(script)], False, reports.address)]
        assert supervision.supervise(command, os.environ, "Open MPI", reports, []) == 7


def test_a_child_that_finishes_does_not_stand_for_its_rank(run_here, tmp_path, capfd):
    source = "if os.fork(): os.wait(); os._exit(0)"
    assert run_here(write_ranked_script(tmp_path, source)) == 1
    assert LEFT in messages(capfd)[0]


def test_a_label_that_arrives_ahead_of_its_report_goes_with_it(capfd):
    reports = RankReports(1, is_on_this_host=False, is_labelled=True)
    source, sink = os.pipe()
    with reports.relaying(io.FileIO(source), lambda: False), io.FileIO(sink, "w") as launcher:
        launcher.write(f"[0] {reports.address} 0 STARTED 0\n[0] no newline[0] ".encode())
        eventually(reports.states)
        launcher.write(f"{reports.address} 0 FINISHED 0\n".encode())
    assert capfd.readouterr().err == "[0] no newline"
    assert reports.shortfall() is None
