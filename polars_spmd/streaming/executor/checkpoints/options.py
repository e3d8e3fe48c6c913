"""The options `checkpoint_dir` and `resume`, and what the environment says about this job."""

import itertools
import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

from polars_spmd.streaming.dsl.fingerprint import digest
from polars_spmd.streaming.executor.checkpoints.records import JobRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import new_job_id
from polars_spmd.streaming.storage.paths import local_path

# `polars-spmd run` sets these. The last has its ID for the job, and the number of the attempt.
FOLDER, RESUME = "POLARS_SPMD_CHECKPOINT_DIR", "POLARS_SPMD_RESUME"
ATTEMPT = "POLARS_SPMD_ATTEMPT"

# Two engines of one program are two jobs.
_engines = itertools.count()


@dataclass(frozen=True)
class JobSpec:
    """All that ranks need to know of a job that has checkpoints."""

    location: str
    resume: bool
    id: str
    record: JobRecord


class CheckpointOptions(NamedTuple):
    """As the user gave them to an engine."""

    checkpoint_dir: object
    resume: object


def absolute(location: str) -> str:
    path = local_path(location)
    return location if path is None else os.path.abspath(path)


def job_spec(checkpoint_dir: object, resume: object, *, is_root: bool = True) -> JobSpec | None:
    """`None` without a folder, from either the option or `polars-spmd run`."""
    if not isinstance(resume, bool):
        raise TypeError(f"resume must be True or False, not {resume!r}")
    if not isinstance(checkpoint_dir, str | os.PathLike | None):
        raise TypeError(f"checkpoint_dir must be a path or a URL, not {checkpoint_dir!r}")
    if checkpoint_dir == "":
        raise ValueError("checkpoint_dir is empty; name a folder, or give None")
    resume = resume or RESUME in os.environ
    if not (location := checkpoint_dir or os.environ.get(FOLDER)):
        if resume:
            raise ValueError(
                "there is no folder to resume from; give the checkpoint_dir of the earlier run"
            )
        return None
    location = absolute(os.fsdecode(location))
    script, *arguments = sys.argv or [""]
    engine = next(_engines) if is_root else 0  # Ranks may be threads of one process.
    # A script may have a flag of its own for this option.
    arguments = [each for each in arguments if each.lstrip("-") != "resume"]
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    command = digest(ascii([os.path.abspath(script), arguments, task]))
    name, restarts = ascii(os.path.basename(script))[1:-1], _restarts()
    is_fresh = not (resume or any(restarts.values()))
    return JobSpec(
        location, resume, new_job_id(), JobRecord(name, command, restarts, is_fresh, engine)
    )


def _restarts() -> dict[str, int]:
    run, _, attempt = os.environ.get(ATTEMPT, "").partition(" ")
    counts = {f"run {run}": attempt}
    if slurm := os.environ.get("SLURM_JOB_ID"):
        cluster = os.environ.get("SLURM_CLUSTER_NAME", "")
        counts[f"Slurm {cluster} {slurm}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    return {name: int(count) for name, count in counts.items() if count.isdecimal()}
