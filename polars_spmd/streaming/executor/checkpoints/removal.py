"""Removes jobs' checkpoints and tokens: after a success, or on request."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder, source_at
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import (
    TOKEN,
    SavedJob,
    saved_jobs,
    server_of,
)
from polars_spmd.streaming.storage.store import Store


def remove_finished(
    folder: CheckpointFolder, job: SavedJob, stores: Mapping[str, Store]
) -> list[str]:
    """A job that has succeeded, and the runs that it has resumed and completed. See `remove_jobs`.

    A stopped run that it has only repeated stays, and can no longer be resumed.
    """
    others, done = [each for each in saved_jobs(folder) if each.id != job.id], []
    running = [
        each for each in others if each.id not in job.resumes and each.is_running(waits=False)
    ]
    in_use = {name for each in running for name in each.resumes}
    for other in (each for each in others if each not in running):
        if other.id in job.resumes and _completes(job, other):
            if other.id in in_use:
                other.mark_outdated(job.id)
            else:
                done.append(other)
        elif not other.queries:
            if other.record.command == job.record.command and not other.record.is_fresh:
                done.append(other)  # A restart that was killed as it began.
        elif other.id < job.id and all(_is_repeated(job, *each) for each in other.queries.items()):
            other.mark_outdated(job.id)
    return remove_jobs(folder, [*reversed(done), job], stores)


def _is_repeated(job: SavedJob, name: str, theirs: QueryRecord | None) -> bool:
    own = job.queries.get(name)
    if own is None or theirs is None:
        return name in job.queries
    return (own.functions, own.provenance) == (theirs.functions, theirs.provenance)


def _completes(job: SavedJob, earlier: SavedJob) -> bool:
    """Whether each of its queries has a counterpart. Only the same command may have been edited."""
    is_same = earlier.record.command == job.record.command

    def are_counterparts(own: QueryRecord, theirs: QueryRecord) -> bool:
        if own.write != theirs.write:
            return False
        if is_same:
            return own.write is not None or not set(own.steps).isdisjoint(theirs.steps)
        return not set(own.keys).isdisjoint(theirs.keys)

    return all(
        (is_same and (name in job.queries or theirs is None))
        or _is_repeated(job, name, theirs)
        or (theirs and any(are_counterparts(own, theirs) for own in job.records))
        for name, theirs in earlier.queries.items()
    )


def remove_jobs(
    folder: CheckpointFolder, jobs: Sequence[SavedJob], stores: Mapping[str, Store]
) -> list[str]:
    """With their tokens, and those that `stores` has by URL. Returns the URLs of any that stay.

    A token that another job's records name is that job's too, and is kept.
    """
    tokens = {url: server for job in jobs for e in job.records for url, server in e.token_files}
    tokens |= {url: server_of(store) for url, store in stores.items()}
    if tokens:
        ids = {each.id for each in jobs}
        related = ids.union(*(each.resumes for each in jobs))
        others = (e for e in saved_jobs(folder) if e.id not in ids and related & {e.id, *e.resumes})
        for url, _ in (file for job in others for each in job.records for file in each.token_files):
            tokens.pop(url, None)
    # First, since a job that had lost only its tokens would make its commits again.
    for job in jobs:
        folder.remove_all(f"{job.id}/queries")
        folder.remove_all(job.id)
    return [
        url for url, server in tokens.items() if not _remove_token(url, server, stores.get(url))
    ]


def _remove_token(url: str, server: str, store: Store | None) -> bool:
    if store is None and (found := source_at(url)) is not None:
        store = found.store
    with suppress(OSError):
        if store and server_of(store) == server and os.path.basename(url).startswith(TOKEN):
            store.remove([url.removeprefix(store.url(""))])
            return True
    return False
