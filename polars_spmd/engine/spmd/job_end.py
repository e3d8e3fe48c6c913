"""Decides when a job has succeeded, so that its checkpoints and tokens may go."""

import functools
import os
import sys
from collections.abc import Callable

from polars_spmd.collectives.bootstrap import launched_job
from polars_spmd.collectives.bootstrap.launchers import first_count
from polars_spmd.collectives.bootstrap.uncaught import call_when_uncaught
from polars_spmd.common.at_exit import after_the_job
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.checkpoints.options import ATTEMPT, FOLDER

# Those that a clean exit of this process ends.
_due_at_exit: set["JobEnd"] = set()


@functools.cache
def _watch_exit() -> None:
    def end_all() -> None:
        for each in () if launched_job.has_other_rank_crashed() else _due_at_exit.copy():
            each.at_exit()

    call_when_uncaught(lambda _: _due_at_exit.clear())
    after_the_job(end_all)
    launched_job.outlast_others_if(lambda: bool(_due_at_exit))


class JobEnd:
    """On rank 0, or on a driver. An engine that is never closed ends with its program."""

    def __init__(self, job: CheckpointJob, ledger: Ledger) -> None:
        self._job, self._ledger, self._pid = job, ledger, os.getpid()
        self._is_closed = False
        if job.spec.location != os.environ.get(FOLDER):  # Or else `polars-spmd run` sees to it.
            self._wait_for_exit()

    def _wait_for_exit(self) -> None:
        _watch_exit()
        _due_at_exit.add(self)

    def at_exit(self) -> None:
        if os.getpid() == self._pid and (self._is_closed or not self._ledger.has_failure):
            self._job.finish()

    def keep(self) -> None:
        """Unless it has been closed: the engine has ended with an error."""
        if not self._is_closed:
            _due_at_exit.discard(self)

    def close(self, finish: Callable[[], None]) -> None:
        """All ranks have closed the engine, perhaps in a `finally` after an error."""
        self.keep()
        if self._is_closed or sys.exception() is not None:
            return
        self._is_closed = True
        if ATTEMPT not in os.environ and not first_count(os.environ, "TORCHELASTIC_MAX_RESTARTS"):
            finish()
        else:  # If the script is started again, it must still find its tokens.
            self._job = CheckpointJob(self._job.spec, self._job.token_stores)
            self._job.open()
            self._wait_for_exit()
