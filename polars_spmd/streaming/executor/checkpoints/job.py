"""A running job's own checkpoints, and the earlier runs that it takes up."""

import errno
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.options import JobSpec
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord, write_record
from polars_spmd.streaming.executor.checkpoints.removal import remove_finished
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob, saved_jobs
from polars_spmd.streaming.storage.leases import LockLease
from polars_spmd.streaming.storage.store import Store

# Takes a level of `logging`, and a text.
Say = Callable[[int, str], None]

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Seconds without another try after a write has failed.
_PAUSE = 30.0


class CheckpointJob:
    """One rank's handle on a job. It writes only in its own folder, so jobs need no lock.

    Only rank 0 opens it and looks at other jobs.
    """

    def __init__(self, spec: JobSpec, token_stores: Mapping[str, Store] | None = None) -> None:
        self.spec, self.id = spec, spec.id
        self.folder = CheckpointFolder(spec.location)
        # By the URL of a token: the store that reaches it, with the sink's credentials.
        self.token_stores = dict(token_stores or {})
        self._lock = threading.Lock()
        self._lease: LockLease | None = None
        self._others: list[SavedJob] | None = None
        self._earlier: list[SavedJob] = []
        self._has_hinted = False
        self._failed_at: float | None = None

    def open(self) -> bool:
        """Make its folder. Returns whether there was room."""
        self._lease = LockLease()
        try:
            self.folder.make(self.id)
            self._renew()
            write_record(self.folder, f"{self.id}/job.json", self.spec.record, durable=True)
        except OSError as error:
            if error.errno not in _FULL:
                raise SPMDError(
                    f"checkpoints cannot be written to {self.folder}: {error}. Give a "
                    "checkpoint_dir that all ranks may write"
                ) from None
            return False
        finally:
            self._lease.keep(self._renew)
        return True

    @property
    def is_seen(self) -> bool:
        with suppress(OSError):
            return bool(self.folder.names_in(f"{self.id}/leases"))
        return False

    def _renew(self) -> None:
        if (lease := self._lease) is not None:
            self.folder.write(f"{self.id}/leases/{lease.holder}", b"")

    def release(self) -> None:
        """From now on another job may resume or remove it."""
        if (lease := self._lease) is not None:
            lease.drop(self._renew)
            self._lease = None
            lease.end()
            with suppress(OSError):
                self.folder.remove(f"{self.id}/leases/{lease.holder}")

    @property
    def is_paused(self) -> bool:
        return self._failed_at is not None and time.monotonic() < self._failed_at + _PAUSE

    def try_to(self, write: Callable[[], None], say: Say) -> bool:
        """A checkpoint is never worth a query."""
        try:
            write()
        except OSError as error:
            is_first, self._failed_at = self._failed_at is None, time.monotonic()
            if is_first:
                cause = f"a checkpoint could not be written to {self.folder} ({error})"
                say(logging.WARNING, f"{cause}. The job goes on; if it is resumed, it redoes more")
            return False
        return True

    def note(self, name: str, record: QueryRecord, say: Say, *, durable: bool = False) -> bool:
        path = f"{self.id}/queries/{name}.json"
        return self.try_to(lambda: write_record(self.folder, path, record, durable=durable), say)

    def earlier_runs(self, name: str, query: QueryRecord, say: Say) -> list[SavedJob]:
        """Those that this job resumes, the latest first. The first query that fits one decides."""

        def fits(job: SavedJob) -> bool:
            is_same_command = job.record.command == self.spec.record.command
            if name in job.queries or (is_same_command and job.record.is_fresh and not job.records):
                return True
            has_same_files = any(
                query.write == each.write or not query.inputs.keys().isdisjoint(each.outputs or ())
                for each in job.records
                if each.write
            )
            has_same_step = any(not set(query.steps).isdisjoint(e.steps) for e in job.records)
            return has_same_step or (is_same_command and has_same_files)

        with self._lock:
            if self._others is None:
                self._look_around()
            # A run that was killed before it had found its own forerunner leaves that to this one.
            is_complete = self._earlier and self._earlier[-1].record.is_fresh
            if not is_complete and not self._has_hinted:
                self._choose(fits, say)
            return self._earlier

    def _look_around(self) -> None:
        own, jobs = self.spec.record, saved_jobs(self.folder)
        # A rank that has replaced a lost one goes on with the choice of that.
        chosen = SavedJob(self.folder, self.id).resumes
        self._earlier = [each for each in jobs if each.id in chosen]
        others = (each for each in jobs if each.id != self.id and not each.is_outdated)
        self._others = sorted(
            others, key=lambda e: (e.record.command != own.command, e.record.engine != own.engine)
        )

    def _is_restart_of(self, job: SavedJob) -> bool:
        own, theirs = self.spec.record.restarts, job.record.restarts
        return any(theirs.get(name, count) < count for name, count in own.items())

    def _is_active(self, job: SavedJob, *, waits: bool) -> bool:
        return not self._is_restart_of(job) and job.is_running(waits=waits)

    def _choose(self, fits: Callable[[SavedJob], bool], say: Say) -> None:
        others = self._others or []
        may_resume = [each for each in others if self.spec.resume or self._is_restart_of(each)]
        oldest = self._earlier[-1].id if self._earlier else "z"
        for job in (each for each in may_resume if each.id < oldest and fits(each)):
            # One that was killed before its first record may have noted only some of the runs.
            later, commands = [job], (job.record.command, self.spec.record.command)
            later += (
                e for e in others if {job.id, *([] if e.queries else job.resumes)} & {*e.resumes}
            )
            # Another job that has only borrowed from it has no say.
            later = [
                e
                for e in later
                if e.record.command in commands or not self._is_active(e, waits=False)
            ]
            if not any(self._is_active(each, waits=True) for each in later):
                ids = {each for one in (*later, *self._earlier) for each in (one.id, *one.resumes)}
                self._take_up(sorted((e for e in others if e.id in ids), key=lambda e: e.id), say)
                return
        for job in () if may_resume or self.spec.resume else filter(fits, others):
            if job.queries and not self._is_active(job, waits=False):
                self._has_hinted = True
                say(
                    logging.WARNING,
                    f"{self.folder} holds saved work of an earlier run ({job.id}), and this run "
                    "starts afresh. To reuse such work, pass resume=True to the engine, or "
                    "--resume to `polars-spmd run`; `polars-spmd checkpoints DIR --remove` "
                    "removes it",
                )
                return

    def _take_up(self, jobs: Sequence[SavedJob], say: Say) -> None:
        def write() -> None:
            for each in jobs:
                self.folder.write(f"{self.id}/resumes/{each.id}", b"", durable=True)

        self._earlier = list(reversed(jobs))
        self.try_to(write, say)
        say(logging.INFO, f"resuming {jobs[-1].id} from the checkpoints in {self.folder}")

    def finish(self) -> None:
        """After its success: remove its checkpoints, and those of the runs that it completes."""
        try:
            self.release()
            own = SavedJob(self.folder, self.id)
            own.resumes.extend(each.id for each in self._earlier)
            left = remove_finished(self.folder, own, self.token_stores)
        except OSError as error:
            left = [f"{self.folder} ({error})"]
        for place in left:
            logger.warning("the job is done, but could not remove its files at %s", place)
