"""Lists the known launchers and their variables, and finds the one that started a process."""

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

Environment = Mapping[str, str]


class LauncherKind(enum.Enum):
    """How a launcher relates to MPI."""

    # An MPI library's own. Inside a batch job its ranks inherit the scheduler's variables.
    MPIRUN = enum.auto()
    # Starts any program, and may offer MPI a way to connect the copies.
    SCHEDULER = enum.auto()
    WITHOUT_MPI = enum.auto()


@dataclass(frozen=True)
class Launcher:
    """A launcher's environment variables. Of several in a field, the first that is set counts."""

    name: str
    kind: LauncherKind
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    # Set by this launcher alone. By default, any of `rank` and `size`.
    mark: str = ""
    first_rank: int = 0

    def is_in(self, environment: Environment) -> bool:
        return any(map(environment.get, (self.mark or f"{self.rank} {self.size}").split()))

    def read(self, environment: Environment) -> "Launch":
        rank, size, local_rank, local_size = (
            first_count(environment, names)
            for names in (self.rank, self.size, self.local_rank, self.local_size)
        )
        if self is SRUN:
            local_size = _slurm_tasks_on_this_node(environment)
        elif self is FLUX and size is not None:  # It does not say, but spreads tasks evenly.
            nodes = first_count(environment, "FLUX_JOB_NNODES") or 1
            local_size = max(-(-size // nodes), (local_rank or 0) + 1)
        rank = None if rank is None else max(0, rank - self.first_rank)
        return Launch(self, rank, size, local_rank, local_size)


@dataclass(frozen=True)
class Launch:
    """What a launcher says about a process. `None` for what it leaves out."""

    launcher: Launcher
    rank: int | None
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None

    @property
    def least_size(self) -> int:
        return self.size or max((self.rank or 0) + 1, self.local_size or 1)

    @property
    def is_mpi(self) -> bool:
        return self.launcher.kind is not LauncherKind.WITHOUT_MPI

    @property
    def can_join(self) -> bool:
        return self.is_mpi or self.launcher is TORCHRUN

    @property
    def may_have_peers(self) -> bool:
        """Only MPI can tell if the launcher gives no size."""
        return self.least_size > 1 or (self.size is None and self.is_mpi)


# `SLURM_NTASKS` and `SLURM_PROCID` are no mark, since a batch script has them too.
SRUN = Launcher(
    "Slurm's srun",
    LauncherKind.SCHEDULER,
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    mark="SLURM_STEP_NUM_TASKS",
)
FLUX = Launcher(
    "Flux", LauncherKind.SCHEDULER, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"
)
_PALS = Launcher(
    "Cray PALS", LauncherKind.SCHEDULER, "PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
)
_PMI = Launcher(
    "a PMI launcher",
    LauncherKind.SCHEDULER,
    "PMI_RANK PMI_ID",
    "PMI_SIZE",
    "PMI_LOCAL_RANK",
    "PMI_LOCAL_SIZE",
)
PMIX = Launcher("a PMIx launcher", LauncherKind.SCHEDULER, "PMIX_RANK")
_TORCH = ("RANK LOCAL_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE LOCAL_SIZE")
TORCHRUN = Launcher("torchrun", LauncherKind.WITHOUT_MPI, *_TORCH, mark="TORCHELASTIC_RUN_ID")
# DeepSpeed's, for one. MPI programs also set these themselves, for `torch.distributed`.
_LIKE_TORCHRUN = Launcher(
    "a launcher that sets RANK and WORLD_SIZE",
    LauncherKind.WITHOUT_MPI,
    *_TORCH,
    mark="RANK LOCAL_RANK",
)


def _standard(name: str, kind: LauncherKind, prefix: str) -> Launcher:
    names = (f"{prefix}_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return Launcher(name, kind, next(names), next(names), next(names), next(names))


# Of two that say the same, the earlier one is named.
_LAUNCHERS = (
    _standard("Open MPI's mpirun", LauncherKind.MPIRUN, "OMPI_COMM_WORLD"),
    _standard("MVAPICH's mpirun_rsh", LauncherKind.MPIRUN, "MV2_COMM_WORLD"),
    Launcher(
        "the mpiexec of MPICH or Intel MPI",
        LauncherKind.MPIRUN,
        "PMI_RANK PMI_ID PMIX_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        mark="MPI_LOCALNRANKS",
    ),
    _standard("LSF's jsrun", LauncherKind.SCHEDULER, "JSM_NAMESPACE"),
    FLUX,
    SRUN,
    _PALS,
    Launcher("Cray's aprun", LauncherKind.SCHEDULER, "ALPS_APP_PE"),
    _PMI,
    PMIX,
    TORCHRUN,
    Launcher("rapidsmpf's rrun", LauncherKind.WITHOUT_MPI, "RRUN_RANK", "RRUN_NRANKS"),
    _standard("horovodrun", LauncherKind.WITHOUT_MPI, "HOROVOD"),
    _LIKE_TORCHRUN,
    Launcher("PBS's pbsdsh", LauncherKind.WITHOUT_MPI, "PBS_VNODENUM PBS_NODENUM"),
    Launcher("LSF's blaunch", LauncherKind.WITHOUT_MPI, "LSF_PM_TASKID", first_rank=1),
)
# torchrun's ID is often "none", but the path of its error file is new for every rank.
_JOB_IDS = (
    "PMI_FD PMI_PORT PMIX_NAMESPACE SLURM_STEP_ID FLUX_JOB_ID PALS_APID "
    "TORCHELASTIC_RUN_ID TORCHELASTIC_ERROR_FILE"
)
_INTERACTIVE_STEP = str(0xFFFFFFFA)
# A shell or an interpreter that was given options at most, and no command.
_PROMPT = re.compile(r"(.*/)?-?(\w*sh|tmux|screen|i?python[\d.]*)\0(-(-[\w-]+|[abd-z]+)\0)*")


def find_launch(environment: Environment, *, only_mpi: bool = False) -> Launch | None:
    """The innermost launcher's, since a process also inherits the variables of those around it.

    The variables do not show that an MPI launcher runs inside torchrun: `only_mpi` has to say so.
    """
    found = [each for each in _launches(environment) if each.launcher.is_in(environment)]
    of_kind = {
        kind: [each for each in found if each.launcher.kind is kind] for kind in LauncherKind
    }
    mpi = max(
        of_kind[LauncherKind.MPIRUN] or of_kind[LauncherKind.SCHEDULER],
        key=lambda each: (each.least_size, each.size is not None),
        default=None,
    )
    others = [] if only_mpi else of_kind[LauncherKind.WITHOUT_MPI]
    for other in others:
        if other.may_have_peers and (mpi is None or _is_inside(other, mpi)):
            return other
    return next((each for each in others if each.launcher is TORCHRUN), mpi)


def _is_inside(other: Launch, mpi: Launch) -> bool:
    """Equal sizes mean one set of processes, which MPI may be able to connect."""
    if other.launcher is TORCHRUN:
        return True
    if other.launcher is _LIKE_TORCHRUN:
        return mpi.size is not None and other.least_size > mpi.size
    return other.size is not None and other.size != mpi.size


def on_this_host(environment: Environment, *, only_mpi: bool = False) -> tuple[int | None, int]:
    """The local rank and size. Launchers often leave them to the scheduler that they run in."""
    launch = find_launch(environment, only_mpi=only_mpi)
    launches = [launch] if launch else []
    if launch is None or launch.is_mpi:
        launches += [each for each in _launches(environment) if each.is_mpi]
    rank = next((each.local_rank for each in launches if each.local_rank is not None), None)
    return rank, next((each.local_size for each in launches if each.local_size), 1)


def identity(environment: Environment) -> list[str]:
    """What tells one rank from another, and from a rank of most other jobs."""
    launch = find_launch(environment)
    is_like_torchrun = launch is not None and launch.launcher is _LIKE_TORCHRUN
    names = {
        name
        for each in _LAUNCHERS
        if is_like_torchrun or each.size != _LIKE_TORCHRUN.size
        for name in f"{each.rank} {each.size} {_JOB_IDS}".split()
    }
    return [f"{name}={environment[name]}" for name in sorted(names) if name in environment]


def first_count(environment: Environment, names: str) -> int | None:
    values = (environment.get(name, "") for name in names.split())
    return next((int(value) for value in values if value.isdecimal()), None)


def _launches(environment: Environment) -> list[Launch]:
    launches = [each.read(environment) for each in _LAUNCHERS]
    if not _is_an_interactive_step(environment):
        return launches
    # The step's MPI plugin speaks of the same tasks.
    tasks = SRUN.read(environment).size
    is_own_pmix = environment.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
    plugins = (_PALS, _PMI, PMIX) if is_own_pmix else (_PALS, _PMI)
    return [
        each
        for each in launches
        if each.launcher is not SRUN
        and not (each.launcher in plugins and not each.rank and each.size in (None, tasks))
    ]


def _is_an_interactive_step(environment: Environment) -> bool:
    """As after `srun -n 4 --pty bash`, where only task 0 has a terminal and the others exit."""
    if environment.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in environment or first_count(environment, "SLURM_PROCID"):
        return False
    # That shell's later steps inherit the port, and `srun --pty python job.py` starts ranks.
    task = first_count(environment, "SLURM_TASK_PID")
    if task is None:
        return True
    try:
        return bool(_PROMPT.fullmatch(os.fsdecode(Path(f"/proc/{task}/cmdline").read_bytes())))
    except OSError:  # A container hides the task.
        return os.isatty(0)


def _slurm_tasks_on_this_node(environment: Environment) -> int | None:
    # The format is "4(x2),3": four tasks on each of the first two nodes, three on the third.
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    node = first_count(environment, "SLURM_NODEID") or 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None
