"""Real signals to real processes."""

import os
import signal
import subprocess
import sys
import textwrap

import polars as pl
import pytest

from tests.streaming.sinks.support import contents
from tests.streaming.storage import kills
from tests.support.mpi_launch import environment, run_script
from tests.support.ranks import on_ranks

JOB = """
    import os, signal, sys, threading, time
    import polars_spmd as spmd
    import polars as pl
    from polars_spmd.streaming.storage import leases, termination
    from polars_spmd.streaming.storage.local_participant import LocalParticipant

    install = LocalParticipant.install

    def interrupted(participant, decision, positions):
        install(participant, decision, positions[:1])
        interrupt()
        install(participant, decision, positions[1:])

    def update():
        rows = pl.scan_parquet(base).with_columns(v=1)
        rows.sink_parquet(pl.PartitionBy(base, key="k"), engine=engine)

    LocalParticipant.install = interrupted
    base, engine = os.environ["BASE"], spmd.SPMDEngine()
    pids = engine.comm.allgather(os.getpid())
"""
TERMINATE = """
    def interrupt():
        for pid in pids * 2:
            os.kill(pid, signal.SIGTERM)
"""


@pytest.fixture
def base(tmp_path):
    rows = pl.LazyFrame({"k": range(6), "v": 0})
    rows.sink_parquet(pl.PartitionBy(tmp_path / "t", key="k"))
    return tmp_path / "t"


def start(base, source):
    command = [sys.executable, "-c", textwrap.dedent(JOB + source)]
    return subprocess.Popen(command, env=environment({"BASE": str(base)}), stderr=subprocess.PIPE)


def values(base):
    assert not [path for path in contents(base.parent) if ".spmd" in path]
    return pl.read_parquet(base)["v"].to_list()


def test_sigterm_lets_a_commit_finish_on_all_ranks(base):
    job = run_script(f"{JOB}{TERMINATE}\n    update()", 3, env={"BASE": str(base)}, check=False)
    assert job.returncode != 0
    assert values(base) == [1] * 6


@pytest.mark.parametrize("call", ["update()", "threading.Thread(target=update).start()"])
def test_the_users_own_handler_runs_after_it(base, call):
    source = f"""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(40 + len(os.listdir(base))))
    {call}
    time.sleep(60)
    """
    with start(base, TERMINATE + source) as job:
        assert job.wait(60) == 46
    assert values(base) == [1] * 6


def test_a_commit_that_takes_too_long_is_cut_short_and_recovered(base):
    source = """
        threading.Event().wait()
    termination.DEADLINE = 0.1
    update()
    """
    with start(base, TERMINATE + source) as job:
        assert job.wait(60) == -signal.SIGTERM
    on_ranks(lambda engine: pl.scan_parquet(base).collect(engine=engine))
    assert values(base) == [1] * 6


def test_a_stopped_writer_is_fenced_out_after_its_lease(base):
    source = """
    leases.LEASE_SECONDS = 1
    interrupt = lambda: os.kill(os.getpid(), signal.SIGSTOP)
    update()
    """
    with start(base, source) as job:
        try:
            os.waitid(os.P_PID, job.pid, os.WSTOPPED)
            query = pl.scan_parquet(base).with_columns(pl.col("v") + 1)
            on_ranks(lambda e: query.sink_parquet(pl.PartitionBy(base, key="k"), engine=e))
        finally:
            job.send_signal(signal.SIGCONT)
        assert b"another has taken over its commit" in job.communicate(timeout=60)[1]
    assert values(base) == [2] * 6


@pytest.mark.mpi
@pytest.mark.timeout(300)
def test_kills_at_random_moments(tmp_path):
    assert kills.run(tmp_path, count=3, seed=0).total() == 3
