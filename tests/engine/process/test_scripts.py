"""Drivers that are programs of their own: how they start, and how they end."""

import os
import signal
import subprocess
import sys

import pytest

from tests.engine.cli.support import is_running, started, write_script
from tests.engine.remote.support import hidden_files, wait_until
from tests.support.cluster import why_not_possible
from tests.support.mpi_launch import environment

UNGUARDED = """
import os, polars as pl, polars_spmd as spmd
print("top level")
rows = pl.select(a=pl.int_range(12_000_000))
with spmd.ProcessEngine(2) as engine:
    assert rows.lazy().collect(engine=engine).equals(rows)
    pids = pl.col("a").map_elements(lambda _: os.getpid(), pl.Int64)
    print(rows.head(9).lazy().select(pids.n_unique()).collect(engine=engine).item())
"""


def test_a_script_from_stdin_runs_once_also_with_little_shared_memory():
    command = [sys.executable, "-"]
    if not why_not_possible():
        mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm; exec "$@"'
        command = ["unshare", "--mount", "sh", "-ec", mount, "sh", *command]
    job = subprocess.run(
        command, input=UNGUARDED, env=environment(), capture_output=True, text=True, timeout=90
    )
    assert (job.stdout, job.returncode) == ("top level\n2\n", 0), job.stderr


@pytest.mark.parametrize("activity", ["idle", "writing", "holding the interpreter lock"])
def test_ranks_end_with_a_killed_driver_and_free_their_files(tmp_path, activity):
    source = """
        import ctypes, os, sys, time, polars as pl, polars_spmd as spmd
        folder, activity = sys.argv[1:]

        def slow(value):
            open(f"{folder}/busy", "w").close()
            ctypes.PyDLL(None).sleep(1000) if "lock" in activity else time.sleep(0.01)
            return value

        engine = spmd.ProcessEngine(2, spill_dir=f"{folder}/spill")
        pids = engine.run(lambda _: os.getpid())
        if not (fork := os.fork()):  # It has copies of the driver's descriptors.
            time.sleep(100)
        print(fork, *pids, flush=True)
        query = pl.LazyFrame({"a": range(100_000)}).select(pl.col("a").map_elements(slow, pl.Int64))
        if activity == "writing":
            query.sink_parquet(pl.PartitionBy(f"{folder}/out", max_rows_per_file=9), engine=engine)
        time.sleep(100) if activity == "idle" else query.collect(engine=engine)
    """
    with started([sys.executable, write_script(tmp_path, source), tmp_path, activity]) as (
        job,
        tree,
    ):
        fork, *ranks = map(int, job.stdout.readline().split())
        wait_until(lambda: activity == "idle" or (tmp_path / "busy").exists())
        assert bool(hidden_files(tmp_path)) == (activity == "writing")
        others = tree.members() - {job.pid, fork}
        assert others >= {*ranks}
        job.kill()
        wait_until(lambda: not any(map(is_running, others)))
        assert hidden_files(tmp_path) == []


def test_ctrl_c_from_a_terminal_stops_the_query_and_spares_the_ranks(tmp_path):
    source = """
        import os, signal, sys, time, polars as pl, polars_spmd as spmd
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def slow(value):
            value or print("running")
            time.sleep(0.01)
            return value

        sys.stdout.reconfigure(line_buffering=True)
        rows = pl.LazyFrame({"a": range(100_000)})
        with spmd.ProcessEngine(2) as engine:
            pids = engine.run(lambda _: os.getpid())
            try:
                rows.select(pl.col("a").map_elements(slow, pl.Int64)).collect(engine=engine)
            except KeyboardInterrupt:
                print(rows.sum().collect(engine=engine).item())
            print(pids == engine.run(lambda _: os.getpid()))
    """
    with started([sys.executable, write_script(tmp_path, source)]) as (job, _):
        assert job.stdout.readline() == "running\n"
        os.killpg(job.pid, signal.SIGINT)
        out, err = job.communicate(timeout=60)
    assert (out, job.returncode) == ("4999950000\nTrue\n", 0), err
    assert "panic" not in err
