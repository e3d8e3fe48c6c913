"""The files that MPI makes on a host do not outlast a killed job for good."""

import mmap
import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from polars_spmd.collectives.bootstrap import mpi_leftovers
from polars_spmd.collectives.bootstrap.mpi_leftovers import remove_leftovers
from polars_spmd.engine.launcher.mpiexec import find_launcher
from tests.collectives.support import eventually
from tests.engine.cli.support import is_running, started, write_ranked_script
from tests.support.mpi_launch import run_script


def mapped_segments(pids):
    """Those that still have a name."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(map(Path, re.findall(r" (/dev/shm/\S+)$", maps, re.MULTILINE)))


def kill_at_once(tree):
    members = set(tree.members())
    for pid in members:  # So that none of them can tidy up.
        os.kill(pid, signal.SIGSTOP)
    tree.kill()
    eventually(lambda: not any(map(is_running, members)))


@pytest.mark.mpi
@pytest.mark.timeout(60)
def test_under_mpirun_the_next_job_removes_what_a_killed_one_left(tmp_path):
    # It never joins through this package, like a job that is killed while MPI starts.
    source = "from mpi4py import MPI; print(os.getpid(), flush=True); import time; time.sleep(100)"
    launch = find_launcher().command(3)
    command = [*launch, sys.executable, write_ranked_script(tmp_path, source)]
    with started(command, TMPDIR=str(tmp_path), PYTHONUNBUFFERED="") as (job, tree):
        ranks = [int(job.stdout.readline()) for _ in range(3)]
        files = [*mapped_segments(ranks), *tmp_path.glob("ompi.*")]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TMPDIR", str(tmp_path))
            remove_leftovers()
        assert files
        assert all(path.exists() for path in files)
        kill_at_once(tree)
    source = """
        import polars_spmd
        polars_spmd.world().barrier()
        assert not any("mpich_shm" in s and "(deleted)" not in s for s in open("/proc/self/maps"))
    """
    run_script(source, 3, env={"TMPDIR": str(tmp_path)})
    assert not any(path.exists() for path in files)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(mpi_leftovers, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def test_only_segments_that_nobody_holds_are_removed(folder):
    dead = ["mpich_shm_1f_0", "sm_segment.a.b.1000.e4a40001.2"]
    kept = ["mpich_shm_2f_0", "mpich_shm_3f_0", "mpich_shm_notes", "data"]
    for name in dead + kept:
        (folder / name).write_text("x")
    (folder / "mpich_shm_4f_0").touch()  # As while it is created.
    (folder / "mpich_shm_5f_0").symlink_to("data")
    with (folder / kept[0]).open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 1)
    with mapping, (folder / kept[1]).open():
        remove_leftovers()
    assert set(os.listdir(folder)) == {*kept, "mpich_shm_4f_0", "mpich_shm_5f_0"}


def test_the_session_folder_of_another_host_stays(folder):
    for pid, host in enumerate([socket.gethostname(), "another-host"]):
        (folder / f"ompi.{pid}").mkdir()
        for name in ("hwloc.sm", f"pmix.{host}.tool.{pid}"):
            (folder / f"ompi.{pid}" / name).write_text("x")
    remove_leftovers()
    assert os.listdir(folder) == ["ompi.1"]
