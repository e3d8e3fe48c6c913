"""Someone outside the ranks who outlives them, and clears up after one that dies in a sink."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol


class Witness(Protocol):
    """Each method returns once the news would survive this rank."""

    def on_staging(self, staging: Path) -> None:
        """This directory is about to be made. `journal.settle` can clear up after it."""

    def on_lasting_output(self) -> None:
        """Output follows that a second run would repeat."""

    def on_success(self) -> None:
        """All ranks have succeeded, and the means to undo the output are about to go."""


_current: ContextVar[Witness | None] = ContextVar("polars_spmd_witness", default=None)
current_witness = _current.get


@contextmanager
def witnessed_by(witness: Witness) -> Iterator[None]:
    """For the queries that are started in the block."""
    token = _current.set(witness)
    try:
        yield
    finally:
        _current.reset(token)
