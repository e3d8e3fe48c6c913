"""Each launcher's variables, as its documentation or source gives them."""

import os
import subprocess
import sys

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.bootstrap.launchers import find_launch, on_this_host
from tests.support.mpi_launch import environment


def variables(text):
    return dict(each.split("=") for each in text.split())


TORCH = "RANK=1 WORLD_SIZE=3 LOCAL_RANK=1"
TORCHRUN = f"{TORCH} LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none"
HYDRA = "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3"
FLUX = "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=6 FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID=1"
SRUN = "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3 SLURM_PROCID=1 SLURM_LOCALID=1"
ONE_TASK = "SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1 SLURM_PROCID=0 SLURM_LOCALID=0"
PTY = f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_PTY_PORT=4000"
PALS = "PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=3"


def four(prefix):
    return f"{prefix}_RANK=1 {prefix}_SIZE=3 {prefix}_LOCAL_RANK=1 {prefix}_LOCAL_SIZE=3"


@pytest.mark.parametrize(
    ("text", "name", "is_mpi"),
    [
        (f"{four('OMPI_COMM_WORLD')} PMIX_RANK=1", "Open MPI", True),
        (four("MV2_COMM_WORLD"), "MVAPICH", True),
        (HYDRA, "MPICH", True),
        ("PMI_ID=1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3", "MPICH", True),
        (f"{four('JSM_NAMESPACE')} PMIX_RANK=1", "jsrun", True),
        (FLUX, "Flux", True),
        (f"{FLUX} PMI_RANK=1 PMI_SIZE=6", "Flux", True),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=3", "srun", True),
        (f"{PALS} PMIX_RANK=1", "PALS", True),
        (TORCHRUN, "torchrun", False),
        (f"{TORCH} LOCAL_SIZE=3", "RANK and WORLD_SIZE", False),
        (four("HOROVOD"), "horovodrun", False),
        # One inside another.
        (f"{ONE_TASK} {HYDRA}", "MPICH", True),
        (f"{ONE_TASK} {TORCHRUN} PMIX_RANK=0", "torchrun", False),
        (f"{ONE_TASK} {TORCH} LOCAL_SIZE=3", "RANK and WORLD_SIZE", False),
        (f"PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1 {TORCHRUN}", "torchrun", False),
        (f"{SRUN} SLURM_PROCID=2 {TORCHRUN}", "torchrun", False),
        (f"PMI_RANK=0 PMI_SIZE=1 {SRUN}", "srun", True),
        (f"{PTY} {HYDRA}", "MPICH", True),
        (f"{PTY} {SRUN}", "srun", True),
        (f"{SRUN} RRUN_RANK=1 RRUN_NRANKS=3", "srun", True),
        # A wrapper has copied the launcher's variables for torch.
        (f"{HYDRA} {TORCH}", "MPICH", True),
        (f"{PALS} {TORCH} WORLD_SIZE=6", "PALS", True),
    ],
)
def test_the_second_of_three_ranks_on_a_host(text, name, is_mpi):
    found = find_launch(variables(text))
    assert name in found.launcher.name
    assert (found.is_mpi, found.may_have_peers, found.rank) == (is_mpi, True, 1)
    assert on_this_host(variables(text)) == (1, 3)


@pytest.mark.parametrize(
    "text",
    [
        "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_TASKS_PER_NODE=8",
        f"{ONE_TASK} PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1",
        PTY,
        f"{PTY} PMI_RANK=0 PMI_SIZE=3 PMI_LOCAL_SIZE=3 PALS_RANKID=0",
        f"{PTY} PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0",
        f"{SRUN} SLURM_PROCID=0 SLURM_STEP_ID=4294967290",
        "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none",
        f"{SRUN} RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none",
        "WORLD_SIZE=8",
        "RANK=captain",
        "PBS_NODENUM=0 PBS_TASKNUM=1 LSF_PM_TASKID=1 FLUX_URI=local",
    ],
)
def test_batch_scripts_shells_and_single_tasks_are_no_ranks(text):
    found = find_launch(variables(text))
    assert found is None or not found.may_have_peers
    assert on_this_host(variables(text))[1] == 1


@pytest.mark.parametrize(
    ("command", "is_rank"), [(["sh"], False), (["sh", "-s"], False), (["sh", "-c", "read x"], True)]
)
def test_task_0_with_a_terminal_is_a_rank_unless_it_is_a_shell(command, is_rank):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        while not open(f"/proc/{task.pid}/cmdline").read().startswith("sh"):  # noqa: SIM115
            os.sched_yield()
        found = find_launch(variables(f"{PTY} SLURM_TASK_PID={task.pid}"))
    assert (found is not None) == is_rank


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("RANK=0 WORLD_SIZE=3", "RANK and WORLD_SIZE"),
        ("RRUN_RANK=0 RRUN_NRANKS=3", "rrun"),
        (f"{SRUN} RRUN_RANK=2 RRUN_NRANKS=6", "rrun"),
        (four("HOROVOD"), "horovodrun"),
        ("PBS_VNODENUM=2 PBS_NODENUM=0", "pbsdsh"),
        ("LSF_PM_TASKID=2", "blaunch"),
        (f"{HYDRA} PMI_FD=9999", "closed the socket"),
    ],
)
def test_processes_that_cannot_be_joined_raise_unless_told_to_be_alone(text, name, monkeypatch):
    monkeypatch.setattr(launch, "_launched_ranks", launch._LaunchedRanks())
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    for variable, value in variables(text).items():
        monkeypatch.setenv(variable, value)
    for start in (spmd.SPMDEngine, spmd.world):
        with pytest.raises(spmd.SPMDError, match=f"{name}.*POLARS_SPMD_ALONE=1"):
            start()
    assert spmd.run_threads(lambda comm: comm.size, 3) == [3, 3, 3]
    monkeypatch.setenv("POLARS_SPMD_ALONE", "1")
    with spmd.SPMDEngine() as engine:
        assert engine.size == 1


def test_flux_without_pmi_is_an_error_on_rank_0_too():
    job = subprocess.run(
        [sys.executable, "-c", "import polars_spmd; polars_spmd.SPMDEngine()"],
        env=environment(variables(f"{FLUX} FLUX_TASK_RANK=0 FLUX_TASK_LOCAL_ID=0")),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert job.returncode != 0
    assert "started 6 ranks, but MPI sees 1. The launcher is Flux" in job.stderr
