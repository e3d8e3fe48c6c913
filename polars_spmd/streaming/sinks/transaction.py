"""Makes the output of one query's sinks appear all together, or not at all."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from polars_spmd.collectives.protocol.failure import INTERRUPTIONS
from polars_spmd.common.errors import QueryAborted, RankLostError, SPMDError
from polars_spmd.common.logs import Log
from polars_spmd.streaming.storage import termination
from polars_spmd.streaming.storage.journal import Decision
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.staging import Staging
from polars_spmd.streaming.storage.store import Target
from polars_spmd.streaming.storage.writer import Choose, Writer


class CommitListener:
    """Reports a commit's progress to the driver, which finishes or undoes it if a rank dies.

    Each method returns once its report would survive this rank. These here do nothing.
    """

    def on_staging(self, staging: Staging) -> None:
        """The query has begun to stage files here."""

    def on_commit(self) -> None:
        """From now on a recovery may finish the commit."""

    def on_abort(self) -> None:
        """From now on a recovery undoes it."""

    def on_lasting_output(self) -> None:
        """Output follows that cannot be taken back, and that a second run would repeat."""

    def on_success(self) -> None:
        """All ranks have succeeded, and the means to undo the output are about to go."""


NO_LISTENER = CommitListener()
_listener = ContextVar("polars_spmd_listener", default=NO_LISTENER)


@contextlib.contextmanager
def reporting_to(listener: CommitListener) -> Iterator[None]:
    """For the queries that are started in the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Transaction:
    """One rank's side of a query's commit. Rank 0 changes the targets; the others wait for it.

    The query's worker stages and commits. The caller's thread ends the transaction, without waiting
    for a worker that may be deep in Polars, and from then on the worker can change nothing.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._is_closed = False
        self._caller = threading.get_ident()
        self._writer: Writer | None = None
        self._followed: list[Staging] = []
        self._failure_callbacks: list[Callable[[BaseException], None]] = []
        self._defers_sigterm = False
        self.listener = _listener.get()

    def _check(self) -> None:
        if self._is_closed:
            raise QueryAborted

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._lock:
            self._check()
            yield

    def stage(self, target: Target, source: ListedSource) -> Staging:
        with self._while_open():
            self._writer = self._writer or Writer(self._check, self._caller)
            staging = self._writer.stage(target, source)
        self.listener.on_staging(staging)
        return staging

    def follow(self, staging: Staging) -> None:
        """On another rank: end only once rank 0 has removed this, which it does last."""
        self._followed.append(staging)

    def on_failure(self, callback: Callable[[BaseException], None]) -> None:
        """For output that is not staged: call it before the query's error reaches the user."""
        with self._while_open():
            self._failure_callbacks.append(callback)

    def add(self, target: Target, choose: Choose) -> None:
        assert self._writer is not None
        self._writer.add(target, choose)

    def defer_sigterm(self) -> None:
        """On every rank, since a launcher kills all when one dies."""
        with self._while_open():
            if not self._defers_sigterm:
                termination.defer_sigterm()
                self._defers_sigterm = True

    def commit(self, validate: Callable[[], None], *, has_callbacks: bool) -> None:
        """Put the files in place. Until the transaction ends, they can be taken back."""
        if self._writer is None:
            return
        with self._while_open():
            self._writer.prepare(validate)
            self.listener.on_commit()
            self._check()
            self._writer.commit()
            if has_callbacks:
                self._writer.let_callbacks_read()

    @contextlib.contextmanager
    def ending(self, *, has_voted_yes: bool) -> Iterator[None]:
        """End it by the outcome of the block, which waits for the outcome of the query."""
        decision, failure = Decision.ABORT, None
        try:
            yield
            decision = Decision.COMMIT
            self.listener.on_success()
        except BaseException as error:
            failure = error
            # After Ctrl-C in the wait, the other ranks may have been told of success.
            if has_voted_yes and isinstance(error, INTERRUPTIONS):
                decision = Decision.COMMIT
            raise
        finally:
            self._is_closed = True
            try:
                self._end(decision, failure)
            finally:
                del failure  # Its traceback holds this frame.
                if self._defers_sigterm:
                    self._defers_sigterm = False
                    termination.allow_sigterm()

    def _end(self, decision: Decision, failure: BaseException | None) -> None:
        with self._lock:
            writer, self._writer = self._writer, None
            callbacks, self._failure_callbacks = self._failure_callbacks, []
        if failure is not None:
            for callback in callbacks:
                callback(failure)
        if writer is not None:
            self._finish(writer, decision, failure)
        elif not isinstance(failure, RankLostError):
            with contextlib.suppress(OSError, SPMDError):  # This rank need not see the target.
                for staging in self._followed:
                    staging.wait_until_gone()

    def _finish(self, writer: Writer, decision: Decision, failure: BaseException | None) -> None:
        """The query's own outcome must stay the one that every rank reports."""
        recorded = None
        try:
            try:
                if decision is Decision.ABORT:
                    writer.abort()
                recorded = decision
                if decision is Decision.ABORT:
                    with contextlib.suppress(SPMDError):
                        self.listener.on_abort()
            finally:
                writer.end(recorded)
        except OSError as error:
            left = {
                Decision.COMMIT: "the output is written, but temporary files are left",
                Decision.ABORT: "the earlier output is not yet as it was",
                None: "the commit could not be undone, and may yet be finished",
            }[recorded]
            text = (
                f"{left} ({error}). The next scan or sink of the target completes that, and so "
                "does `polars-spmd recover PATH`"
            )
            self._log.warning("%s", text)
            if failure is not None:
                failure.add_note(text)
