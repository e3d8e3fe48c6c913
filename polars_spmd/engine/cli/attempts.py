"""Gives a job the checkpoint options of `polars-spmd run`, and starts it again after a loss."""

import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from polars_spmd.common.errors import CommandError
from polars_spmd.common.text import escaped
from polars_spmd.engine.launcher.supervision import recording_signals
from polars_spmd.streaming.executor.checkpoints import options
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.removal import remove_finished
from polars_spmd.streaming.executor.checkpoints.saved_jobs import saved_jobs


class AttemptOutcome(NamedTuple):
    """How one start of the job has ended."""

    status: int
    has_lost_a_rank: bool


@dataclass
class Attempts:
    """The engines of the script find these options in their environment."""

    checkpoint_dir: str | None
    resume: bool
    retries: int

    def run(self, start: Callable[[Mapping[str, str], list[int]], AttemptOutcome]) -> int:
        """`start` gets environment variables, and the list of stopping signals so far."""
        job, variables = secrets.token_hex(8), {options.RESUME: "1"} if self.resume else {}
        folder = None
        if self.checkpoint_dir is not None:
            folder = checkpoint_folder(self.checkpoint_dir)
            variables[options.FOLDER] = options.absolute(self.checkpoint_dir)
        with recording_signals() as received:
            for attempt in range(self.retries + 1):
                status, is_lost = start(variables | {options.ATTEMPT: f"{job} {attempt}"}, received)
                if not status or not is_lost or attempt == self.retries or received:
                    break
                retry = f"retry {attempt + 1} of {self.retries}"
                _say(f"the job has lost a rank, and is started again ({retry})")
        if not status and folder is not None:
            _remove_checkpoints(folder, f"run {job}")
        return status


def checkpoint_folder(location: str) -> CheckpointFolder:
    if not location:
        raise CommandError("the name of the checkpoint folder is empty")
    try:
        return CheckpointFolder(options.absolute(location))
    except ValueError as error:
        raise CommandError(str(error)) from None


def _remove_checkpoints(folder: CheckpointFolder, run: str) -> None:
    """Those of the engines that the script has not closed, such as the one of `--driver`."""
    try:
        ids = [each.id for each in saved_jobs(folder) if run in each.record.restarts]
        left = []
        for job_id in ids:  # The latest first, which takes those that it has resumed with it.
            for job in (each for each in saved_jobs(folder) if each.id == job_id):
                left += remove_finished(folder, job, {})
    except OSError as error:
        left = [f"{folder} ({error})"]
    for place in left:
        _say(f"the job is done, but its files at {place} could not be removed")


def _say(text: str) -> None:
    print(f"polars-spmd: {escaped(text)}", file=sys.stderr)
