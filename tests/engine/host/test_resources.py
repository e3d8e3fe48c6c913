"""How the ranks on a host divide its cores and memory."""

import os
import subprocess
import sys

import psutil
import pytest

from polars_spmd.collectives.bootstrap.rank_process import shared_hash_seed
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.engine.cli import main, run
from polars_spmd.engine.host import capacity, resources
from polars_spmd.engine.host.mounts import file_system_of
from polars_spmd.engine.launcher.mpiexec import Mpiexec
from polars_spmd.engine.spmd.memory_options import MemoryOptions, agree_on_memory_pool
from tests.collectives.bootstrap.test_launchers import FLUX, HYDRA, PALS, PTY, SRUN, variables
from tests.support.mpi_launch import environment

GB = 10**9
THIRD = (
    {"POLARS_OVERRIDE_TOTAL_MEMORY": str(10 * GB)}
    if IS_POLARS_1
    else {"POLARS_OVERRIDE_TOTAL_MEMORY_MB": "10000", "POLARS_OOC_MEMORY_BUDGET_MB": "8000"}
)


@pytest.fixture
def host(monkeypatch):
    """One of 30 GB, whose variables are a plain dict that Polars does not see."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resources, "usable_bytes", lambda: 30 * GB)
    monkeypatch.setattr(capacity, "cpu_quotas", lambda: [])
    return os.environ


@pytest.mark.parametrize(
    ("text", "own", "parent", "threads"),
    [
        (f"{SRUN} SLURM_CPUS_PER_TASK=8", 8, 8, 8),
        (f"{SRUN} SLURM_CPUS_PER_TASK=8", 64, 64, 8),
        (f"{SRUN} SLURM_CPUS_PER_TASK=8", 2, 64, 2),
        (f"{SRUN} SLURM_CPUS_ON_NODE=12", 64, 64, 4),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x3) SLURM_CPUS_PER_TASK=8", 64, 64, 8),
        (f"{SRUN} {HYDRA} SLURM_CPUS_PER_TASK=24", 24, 24, 8),
        (f"{PTY} SLURM_CPUS_PER_TASK=8", 24, 24, None),
        (PALS, 24, 24, 8),
        (FLUX, 24, 24, 8),
        (f"{FLUX} _POLARS_SPMD_WORKER=1", 24, 24, None),
    ],
)
def test_threads(host, monkeypatch, text, own, parent, threads):
    host.update(variables(text))
    for module in (capacity, resources):
        monkeypatch.setattr(module, "cpus_of", lambda pid: range(parent if pid else own))
    assert resources.divide_cores() == threads
    assert host.get("POLARS_MAX_THREADS") == (threads and str(threads))


def test_the_launcher_is_found_above_a_wrapper():
    code = "from polars_spmd.collectives.bootstrap.rank_process import *; print(launcher_process())"
    wrapper = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, code]
    found = subprocess.check_output(wrapper, env=environment(variables(PALS)), timeout=60)
    assert int(found) == os.getpid()


def test_cpu_quotas_of_both_versions_and_of_parents(tmp_path):
    files = {
        "proc/self/cgroup": "6:cpuset:/other\n5:cpu,cpuacct:/job/step\n0::/job/step\n",
        "sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "150000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/cpu.max": "200000 50000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(capacity.cpu_quotas(tmp_path)) == [1.5, 4]


@pytest.mark.skipif(not psutil.LINUX, reason="the table of mounts is Linux's")
def test_the_file_system_of_a_mount_whose_name_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mounts").write_text(
        "/dev/sda / ext4 rw 0 0\nnone /no\\040such tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert file_system_of("/no such/spill") == "tmpfs"
    assert file_system_of("/no such thing") == "ext4"


def test_a_quota_is_divided(host, monkeypatch):
    host.update(variables(HYDRA))
    for module in (capacity, resources):
        monkeypatch.setattr(module, "cpus_of", lambda pid: range(64))
    monkeypatch.setattr(capacity, "cpu_quotas", lambda: [12.0, 6.0])
    assert (resources.divide_cores(), resources.usable_cores()) == (2, 6)


def test_polars_gets_a_share_of_the_memory_under_a_launcher(host):
    host.update(variables(HYDRA))
    resources.divide_cores()
    assert host.items() >= THIRD.items()


@pytest.mark.parametrize(("processes", "expected"), [([1, 2, 3], THIRD), ([1, 1, 1], {})])
def test_and_without_one_if_the_ranks_are_processes(host, processes, expected):
    agree_on_memory_pool(
        [MemoryOptions(None, "", "a", each, 30 * GB, 1, None) for each in processes], 0
    )
    assert {name: host[name] for name in host if name.startswith("POLARS_")} == expected


def test_the_users_settings_of_polars_memory_are_kept(host):
    assert resources.memory_settings(3, {"POLARS_OOC_MEMORY_BUDGET_MB": "5"}) == {}
    if not IS_POLARS_1:
        halved = resources.memory_settings(3, {"POLARS_OOC_MEMORY_BUDGET_FRACTION": "0.5"})
        assert halved["POLARS_OOC_MEMORY_BUDGET_MB"] == "5000"


@pytest.mark.skipif(IS_POLARS_1, reason="Polars 1 does not spill by default")
def test_polars_spills_above_its_share(tmp_path):
    code = """if True:
        import os, polars as pl
        from polars_spmd.engine.host import resources
        rows = pl.select(a=pl.int_range(2_000_000).hash()).lazy()
        resources.divide_memory(resources.usable_bytes() // 4_000_000)
        rows.sort("a").collect(engine="streaming")
        print(os.listdir(os.environ["POLARS_OOC_SPILL_DIR"]) == [str(os.getpid())])
    """
    spilling = environment({"POLARS_OOC_SPILL_DIR": str(tmp_path)})
    assert subprocess.check_output([sys.executable, "-c", code], env=spilling) == b"True\n"


@pytest.mark.parametrize("given", [None, "random", "0", "42"])
def test_run_gives_its_ranks_one_hash_seed_and_their_memory(host, monkeypatch, given):
    host.update({"SLURM_STEP_ID": "0"})
    host.update({"POLARS_SPMD_ALONE": "1", **({"PYTHONHASHSEED": given} if given else {})})
    monkeypatch.setattr(run, "find_launcher", lambda: Mpiexec("mpiexec", "MPICH", "5.0"))
    monkeypatch.setattr(run, "supervise", lambda *job: job[1])
    passed = main(["run", "-n", "3", __file__])
    assert passed["PYTHONHASHSEED"].isdecimal()
    assert (passed["PYTHONHASHSEED"] == given) == (given in ("0", "42"))
    assert passed.items() >= {**THIRD, **shared_hash_seed()}.items()
    assert "POLARS_SPMD_ALONE" not in passed
    assert passed["SLURM_OVERLAP"] == "1"
