"""Implements `polars-spmd run`, which starts a script on MPI ranks and supervises them."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.collectives.bootstrap.mpi_leftovers import remove_leftovers
from polars_spmd.common.errors import CommandError
from polars_spmd.engine.cli.attempts import AttemptOutcome, Attempts
from polars_spmd.engine.cli.driver import run_driver
from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.host.resources import memory_settings
from polars_spmd.engine.launcher import rank_main
from polars_spmd.engine.launcher.mpiexec import find_launcher
from polars_spmd.engine.launcher.placement import place
from polars_spmd.engine.launcher.reports import RankReports
from polars_spmd.engine.launcher.supervision import supervise
from polars_spmd.engine.profiling.progress import TERMINAL_COLUMNS

# These describe this host or login, and would mislead a rank on another.
_LOCAL_VARIABLE = re.compile(r"_|HOSTNAME|DISPLAY|(OLD)?PWD|SHLVL|(SSH|SLURMD?|PMIX?)_.*")


def run_job(
    program: Sequence[str],
    *,
    is_module: bool,
    ranks: int | None,
    hosts: str | None,
    threads: int | None,
    label: bool,
    checkpoint_dir: str | None = None,
    resume: bool = False,
    retries: int = 0,
    driver: bool = False,
    **of_driver: Any,
) -> int:
    """`program` is a script or module and its arguments. Returns the job's exit status."""
    given = {name: value for name, value in of_driver.items() if value is not None}
    if given and not driver:
        flag = "--" + next(iter(given)).replace("_", "-")
        raise CommandError(f"{flag} needs --driver; without that, the script makes its own engine")
    if driver and label:
        raise CommandError("--label does not go with --driver, under which the script runs once")
    if rank_process.is_launched():
        raise CommandError(
            "this process is already one of several ranks, and each would start a job of its own. "
            "Use `polars-spmd run` without mpirun or srun, or have those start `python job.py`. "
            f"If each process is meant to start a job, set {rank_process.ALONE}=1"
        )
    program = program[1:] if "--" in program[:1] else program
    _check_program(program, is_module)
    attempts = Attempts(checkpoint_dir, resume, retries)
    if driver:
        where = {"ranks": ranks, "hosts": hosts, "threads": threads}
        return run_driver(program, {"is_module": is_module, **where, **given}, attempts)
    placement = place(ranks, hosts)
    environment = {**os.environ, **rank_process.shared_hash_seed()}
    # They are about this process, not its ranks.
    for name in (rank_process.ALONE, rank_process.NOTE):
        environment.pop(name, None)
    if "SLURM_STEP_ID" in environment:
        # The launcher calls srun, which would wait for the CPUs that this step holds.
        environment.setdefault("SLURM_OVERLAP", "1")
    if placement.is_on_this_host:
        environment |= memory_settings(placement.ranks, environment)
    if threads is None and placement.is_on_this_host and "POLARS_MAX_THREADS" not in environment:
        # Elsewhere each rank works out its own number when it imports this package.
        threads = max(1, usable_cores() // placement.ranks)
    if threads is not None:
        environment["POLARS_MAX_THREADS"] = str(threads)
        environment.setdefault("OMP_NUM_THREADS", str(threads))  # For NumPy and Arrow.
    environment.pop(TERMINAL_COLUMNS, None)
    if os.isatty(2) and not label:  # The launcher would put a label in the midst of each bar.
        environment[TERMINAL_COLUMNS] = str(os.get_terminal_size(2).columns)
    launcher = find_launcher()

    def start(variables: Mapping[str, str], received: list[int]) -> AttemptOutcome:
        is_local, own, shared = placement.is_on_this_host, {**environment, **variables}, []
        reports = RankReports(placement.ranks, is_on_this_host=is_local, is_labelled=label)
        if not is_local:
            own[rank_process.ABORT_TAG] = reports.abort_tag
            shared = [e for e in own if e.isidentifier() and not _LOCAL_VARIABLE.fullmatch(e)]
        launch = launcher.command(
            placement.ranks,
            hosts=placement.hosts,
            variables=shared,
            output="labelled" if label else "immediate",
        )
        command = [*launch, *rank_main.command(program, is_module, reports.address)]
        remove_leftovers()
        with closing(reports):
            status = supervise(command, own, launcher.dialect, reports, received)
            has_lost_a_rank = reports.has_lost_a_rank()
        remove_leftovers()
        return AttemptOutcome(status, has_lost_a_rank)

    return attempts.run(start)


def _check_program(program: Sequence[str], is_module: bool) -> None:
    """Once here, instead of on every rank."""
    if not program:
        raise CommandError("name the script to run: polars-spmd run -n 4 job.py")
    script = Path(program[0])
    if is_module or (script / "__main__.py").is_file():
        return
    if re.fullmatch(r"python[\d.]*", script.name):
        raise CommandError(f"leave out `{script}`, as in: polars-spmd run -n 4 job.py")
    if not script.is_file():
        raise CommandError(f"there is no script at {script.absolute()}")
