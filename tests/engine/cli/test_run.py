"""`polars-spmd run` with real ranks. Most scripts do without Polars, which is slow to import."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
import zipapp
from pathlib import Path

import pytest

from polars_spmd.engine.cli import main
from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.launcher import supervision
from tests.collectives.support import eventually
from tests.engine.cli.support import COMMAND, RANK, is_running, write_script
from tests.support.mpi_launch import environment, without_progress

pytestmark = pytest.mark.mpi

AWKWARD = ["-n", "7", "--label", "--help", ":", "", "a b", "--", "--mca", "+x", "$HOME", "é"]


def run(*arguments):
    return main(["run", *map(str, arguments)])


def test_a_query_runs_on_more_ranks_than_cores_without_an_activated_environment(tmp_path):
    source = """
        import polars as pl
        pl.Series([2, 1]).sort()  # Starts the thread pool before polars_spmd can size it.
        import polars_spmd as spmd
        with spmd.SPMDEngine() as engine:
            rows = engine.partitioned(pl.DataFrame({"n": [engine.rank]}))
            print(rows.sum().collect(engine=engine).item(), pl.thread_pool_size())
    """
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *COMMAND, "run", "-n", "3"]
    variables = environment({"PATH": "/usr/bin:/bin"})
    variables.pop("POLARS_MAX_THREADS", None)
    job = subprocess.run(
        [*command, write_script(tmp_path, source)],
        env=variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (job.returncode, job.stdout, without_progress(job.stderr)) == (0, "3 1\n" * 3, "")


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["app"], ["app.pyz"]])
def test_the_script_sees_what_python_would_show_it(program, tmp_path, monkeypatch, capfd):
    source = """
        import json, os, sys, threading

        def report(file=__file__):
            threading.main_thread().join()
            assert sys.modules["__main__"].report is report
            print(json.dumps([__name__, file, sys.argv, sys.path, "polars" in sys.modules]))

        threading.Thread(target=report).start()
    """
    script = write_script(tmp_path, source)
    monkeypatch.chdir(tmp_path)
    Path("app").mkdir()
    Path("app/__main__.py").write_text(script.read_text())
    zipapp.create_archive("app")
    plain = subprocess.check_output([sys.executable, *program, *AWKWARD], text=True)
    assert run("-n", 2, *program, *AWKWARD) == 0
    assert capfd.readouterr().out == plain * 2
    assert json.loads(plain)[2][1:] == AWKWARD


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [([], None, max(1, usable_cores() // 2)), ([], "5", 5), (["--threads", 7], "5", 7)],
)
def test_threads_and_labels(options, variable, expected, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("POLARS_MAX_THREADS", variable)
    source = "print(rank, os.environ['POLARS_MAX_THREADS'], len(os.sched_getaffinity(0)))"
    assert run("-n", 2, "--label", *options, write_script(tmp_path, RANK + source)) == 0
    lines = sorted(capfd.readouterr().out.splitlines())
    assert len(lines) == 2
    for rank, line in enumerate(lines):
        assert f"{rank}]" in line
        assert line.endswith(f"{rank} {expected} {len(os.sched_getaffinity(0))}")


@pytest.mark.parametrize(
    ("before", "failure", "status", "text"),
    [
        ("", "import missing_on_this_host", 1, "ModuleNotFoundError"),
        ("from mpi4py import MPI", "raise SystemExit(4)", 4, ""),
        ("import polars_spmd", "sys.exit(3)", 3, ""),
    ],
)
def test_a_failure_before_joining_ends_the_job_with_its_status(
    before, failure, status, text, tmp_path, capfd
):
    source = f"{before}\nif rank == 1: {failure}\nfrom mpi4py import MPI\nMPI.COMM_WORLD.Barrier()"
    assert run("-n", 2, write_script(tmp_path, RANK + source)) == status
    errors = capfd.readouterr().err
    assert text in errors
    assert "rank_main" not in errors


def test_joined_ranks_print_tables_at_full_width_and_return_their_status(tmp_path, capfd):
    source = """
        import polars as pl, polars_spmd
        comm = polars_spmd.world()
        if comm.rank == 0:
            print(pl.DataFrame({"a": ["on one line"], "b": [1]}))
        comm.barrier()
        raise SystemExit(5)
    """
    assert run("-n", 2, write_script(tmp_path, source)) == 5
    assert "on one line" in capfd.readouterr().out


SLEEPER = """
    import os, time
    print(os.getpid())  # Not flushed, yet it has to appear.
    time.sleep(100)
"""


@pytest.mark.parametrize("how", ["Ctrl-C", signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_no_process(how, tmp_path):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *COMMAND, "run", "-n", "2", write_script(tmp_path, SLEEPER)]
    with subprocess.Popen(
        ["env", "--default-signal", "--unset=PYTHONUNBUFFERED", *command],
        env=environment(),
        stdin=terminal,
        stdout=subprocess.PIPE,
    ) as job:
        try:
            pids = [int(job.stdout.readline()) for _ in range(2)]
            os.write(keyboard, b"\x03") if how == "Ctrl-C" else job.send_signal(how)
            status = job.wait(30)
            eventually(lambda: not any(map(is_running, pids)))
        finally:
            job.kill()
            os.close(keyboard)
            os.close(terminal)
    assert status == {"Ctrl-C": 130, signal.SIGTERM: 143, signal.SIGKILL: -9}[how]


def test_ranks_that_ignore_a_signal_are_killed(tmp_path, monkeypatch):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open(f"{os.getpid()}.pid", "w").close()
        time.sleep(100)
    """

    def pids():
        return [each.stem for each in tmp_path.glob("*.pid")]

    def signal_once_both_have_started():
        try:
            eventually(lambda: len(pids()) == 2)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervision, "_GRACE", 0.1)
    threading.Thread(target=signal_once_both_have_started).start()
    assert run("-n", 2, write_script(tmp_path, source)) == 143
    assert len(pids()) == 2
    eventually(lambda: not any(map(is_running, pids())))


def test_exits_are_noticed_without_wrapping_sys_exit(tmp_path, capfd):
    source = """
import threading
plain_exit = sys.exit
import polars_spmd
comm = polars_spmd.world()
assert sys.exit is plain_exit
sys.excepthook = sys.__excepthook__
if rank == 1:
    threading.Thread(target=threading.Event().wait).start()  # Holds up the exit handlers.
    raise SystemExit(3)
try:
    comm.barrier()
except polars_spmd.RankLostError:
    print("noticed")
"""
    assert run("-n", 2, write_script(tmp_path, RANK + source)) != 0
    assert "noticed" in capfd.readouterr().out
