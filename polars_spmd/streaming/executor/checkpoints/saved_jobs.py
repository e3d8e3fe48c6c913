"""The jobs in a checkpoint folder: what each has saved, whether it runs, and its removal.

A job's folder has `job.json`, an empty file in `resumes/` for each job that it has taken up, its
lease in `leases/`, a record in `queries/` for each query, and its rows in `rows-*/`. A file in
`outdated/` names a run that has succeeded in its place.
"""

import os
import re
import secrets
import time
from datetime import UTC, datetime

from polars_spmd.common.caching import cached_property
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.records import JobRecord, QueryRecord, read_record
from polars_spmd.streaming.storage.leases import Expiry, LockHolder
from polars_spmd.streaming.storage.objects import ObjectStore, in_parallel
from polars_spmd.streaming.storage.paths import RESERVED
from polars_spmd.streaming.storage.store import Store

# A token is an empty file of this name, which scans pass over.
TOKEN = f"{RESERVED}done-"

_JOB_ID = re.compile(r"job-\d{8}T\d{6}\.\d{6}-[0-9a-f]{8}")
_POLL = 0.25


def new_job_id() -> str:
    """Later ones sort later."""
    return f"job-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(4)}"


def saved_jobs(folder: CheckpointFolder) -> list["SavedJob"]:
    """The latest first."""
    names = sorted(filter(_JOB_ID.fullmatch, folder.jobs()), reverse=True)
    return [SavedJob(folder, name) for name in names]


def server_of(store: Store) -> str:
    return store.server.hex() if isinstance(store, ObjectStore) else ""


class SavedJob:
    """A view of one job's folder. Each property is read once."""

    def __init__(self, folder: CheckpointFolder, job_id: str) -> None:
        self._folder, self.id = folder, job_id

    @cached_property
    def record(self) -> JobRecord:
        found = read_record(self._folder, f"{self.id}/job.json", JobRecord)
        return found or JobRecord("", "", {}, is_fresh=False)

    @cached_property
    def resumes(self) -> list[str]:
        return self._folder.names_in(f"{self.id}/resumes")

    @cached_property
    def queries(self) -> dict[str, QueryRecord | None]:
        """By name. `None` stands for a damaged record."""
        paths = [f"{self.id}/queries/{e}" for e in self._folder.names_in(f"{self.id}/queries")]
        records = in_parallel(lambda path: read_record(self._folder, path, QueryRecord), paths)
        names = (os.path.basename(each).removesuffix(".json") for each in paths)
        return dict(zip(names, records, strict=True))

    @cached_property
    def is_outdated(self) -> bool:
        """Whether another run has since done all its work, so that it must not be resumed."""
        return bool(self._folder.names_in(f"{self.id}/outdated"))

    def mark_outdated(self, by: str) -> None:
        self._folder.write(f"{self.id}/outdated/{by}", b"", durable=True)

    @property
    def records(self) -> list[QueryRecord]:
        return list(filter(None, self.queries.values()))

    def is_running(self, *, waits: bool) -> bool:
        """A process on another host is taken to run, unless it `waits` for a sign of life."""
        store, expiry, first_seen = self._folder.store, Expiry(), dict[str, float | None]()
        while True:
            names = self._folder.names_in(f"{self.id}/leases")
            leases = {self._folder.full_path(f"{self.id}/leases/{e}"): e for e in names}
            holders = {at: holder for at, e in leases.items() if (holder := LockHolder.parse(e))}
            if any(holder.is_running for holder in holders.values()):
                return True
            live = [
                at for at, holder in holders.items() if not expiry.has_passed(store, at, holder)
            ]
            renewed = {at: store.renewed(at) for at in live}
            has_moved = any(first_seen.setdefault(at, now) != now for at, now in renewed.items())
            if not live or not waits or has_moved:
                return bool(live)
            time.sleep(_POLL)
