"""The queries that a `RayEngine` is running, each on a thread of the driver."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import inside_query
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.host.call_site import users_frame
from polars_spmd.engine.host.threads import start_query_thread
from polars_spmd.engine.profiling.progress import Progress, ProgressOption
from polars_spmd.engine.ray.backend import import_ray, naming_shutdown
from polars_spmd.engine.remote.effects import Warn
from polars_spmd.engine.remote.messages import SLOW_SECONDS
from polars_spmd.engine.remote.query import Job
from polars_spmd.engine.remote.worker_pool import Crew
from polars_spmd.streaming.runtime.records import Profile

# What a query's thread does, and returns to the caller.
Work = Callable[[Job], Any]

# Seconds that cancelled queries get to clear up.
_CANCEL_GRACE = 5.0


class Jobs:
    def __init__(self, crew: Crew, progress: ProgressOption) -> None:
        self._crew = crew
        self._running: dict[Future[Any], Job] = {}
        self._progress = Progress(progress, partial(_slow_queries, crew, self._running))
        self.unfetched = UnfetchedSinks()
        self.is_closing = False

    def new_job(self) -> Job:
        if self.is_closing:
            raise SPMDError("this engine is closed; run queries inside its `with` block")
        return Job(self._crew, warning_at_caller())

    def run(self, work: Work) -> Any:
        return handles.BackgroundQuery(self.start(work)).fetch_blocking()

    def later(self, work: Work, gevent: bool, frames: Sequence[pl.LazyFrame]) -> Any:
        wrap = handles.gevent_result if gevent else handles.awaitable
        return wrap(lambda: self.start(work, frames=frames))

    def start(
        self, work: Work, job: Job | None = None, *, frames: Sequence[pl.LazyFrame] = ()
    ) -> handles.Running:
        """On a thread of its own, so that Ctrl-C cannot leave a query or a repair half done.

        `frames` are the plans of a query whose outcome the program might never look at.
        """
        job = job or self.new_job()
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def work_in_view() -> Any:
            self._progress.watch()
            try:
                with inside_query(), naming_shutdown(self._crew.session):
                    return work(job)
            finally:
                if (profile := job.profile) is not None:
                    self._progress.end(profile.seconds, lambda: profile)

        def complete() -> None:
            try:
                outcome.set_result(work_in_view())
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                del self._running[outcome]

        def interrupt() -> None:
            job.cancel()
            wait([outcome], _CANCEL_GRACE)

        self._running[outcome] = job
        try:
            start_query_thread(complete, job.cancel, "ray query")
        except RuntimeError:  # The system has no more threads.
            del self._running[outcome]
            raise
        running = handles.Running(outcome, job.cancel, interrupt)
        self.unfetched.watch(running, frames)
        return running

    def close(self) -> None:
        """Wait for the queries that run, then end the actors."""
        self.is_closing = True
        try:
            for outcome in self._running.copy():
                handles.wait_for(outcome)
            self.unfetched.wait()
            self.unfetched.raise_failure()
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.is_closing = True
        self.unfetched.forget()
        running = self._running.copy()
        try:
            for job in running.values():
                job.cancel()
            wait(running, _CANCEL_GRACE)
        finally:
            self._crew.close()
            self._progress.close()


def _slow_queries(crew: Crew, running: dict[Any, Job], older_than: float) -> list[Profile]:
    oldest = min((job.began for job in running.copy().values()), default=math.inf)
    ray = import_ray()
    if time.monotonic() - oldest >= max(older_than, SLOW_SECONDS) and not crew.is_closed:
        with suppress(ray.exceptions.RayError):  # Rank 0 is lost, or busy.
            return list(ray.get(crew.actors[0].running.remote(older_than), timeout=SLOW_SECONDS))
    return []


def warning_at_caller() -> Warn:
    """Warns later, and from any thread, about the line of the user's code that is running now."""
    frame = users_frame()
    return partial(
        warnings.warn_explicit,
        filename=frame.f_code.co_filename,
        lineno=frame.f_lineno,
        module=frame.f_globals.get("__name__", "<unknown>"),
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )
