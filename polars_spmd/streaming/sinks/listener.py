"""Callbacks that report a sink's progress to a driver, which decides what to do if a rank dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from polars_spmd.streaming.storage.staging import Staging


class CommitListener(Protocol):
    """Each method returns once the news would survive this rank."""

    def on_staging(self, staging: Staging) -> None:
        """The query has begun to stage files here."""

    def on_commit(self) -> None:
        """From now on a recovery may finish the commit."""

    def on_abort(self) -> None:
        """From now on a recovery undoes it."""

    def on_lasting_output(self) -> None:
        """Output follows that a second run would repeat."""

    def on_success(self) -> None:
        """All ranks have succeeded, and the means to undo the output are about to go."""


_current: ContextVar[CommitListener | None] = ContextVar("polars_spmd_listener", default=None)
current_listener = _current.get


@contextmanager
def reporting_to(listener: CommitListener) -> Iterator[None]:
    """For the queries that are started in the block."""
    token = _current.set(listener)
    try:
        yield
    finally:
        _current.reset(token)
