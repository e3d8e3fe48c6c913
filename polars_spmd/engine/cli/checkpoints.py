"""Implements `polars-spmd checkpoints`, which lists saved jobs and removes those that are dead."""

from polars_spmd.common.errors import CommandError
from polars_spmd.common.secrets import redacted
from polars_spmd.common.sizes import show_size
from polars_spmd.common.text import escaped
from polars_spmd.engine.cli.attempts import checkpoint_folder
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.removal import remove_jobs
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob, saved_jobs


def list_checkpoints(path: str, *, remove: bool) -> int:
    """Returns the exit status."""
    folder = checkpoint_folder(path)
    try:
        jobs = saved_jobs(folder)[::-1]
        running = {each.id for each in jobs if each.is_running(waits=remove)}
        in_use = {name for each in jobs if each.id in running for name in each.resumes}
        states = dict.fromkeys(in_use, "being resumed") | dict.fromkeys(running, "running")
        lines = [_line(folder, each, states.get(each.id), remove) for each in jobs]
        dead = [each for each in jobs if each.id not in states]
        left = remove_jobs(folder, dead, {}) if remove else []
    except OSError as error:
        raise CommandError(str(error)) from None
    lines += [f"the empty file {redacted(url)} could not be removed" for url in left]
    for line in lines or [f"there are no checkpoints in {folder}"]:
        print(escaped(line))
    return 0


def _line(folder: CheckpointFolder, job: SavedJob, state: str | None, remove: bool) -> str:
    sizes = folder.sizes_under(job.id)
    pieces = sum("/rows-" in path for path in sizes)
    contents = f"queries: {len(job.queries)}, pieces: {pieces}, {show_size(sum(sizes.values()))}"
    state = state or ("removed" if remove else "outdated" if job.is_outdated else "stopped")
    return f"{job.id}  {job.record.script or '?'}  {state}  {contents}"
