"""The files that a query reads: whether they have changed, and which results hold their rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.spread_table import SourceFiles
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Partitioned
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import INPUTS_CHECKED, INPUTS_READ
from polars_spmd.streaming.scans.metadata_cache import forget_objects
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot, changed, changed_error


class Inputs:
    """The input files of each of a query's operators, with the versions that were listed."""

    def __init__(
        self, operators: Sequence[Operator], snapshot: Snapshot, *, is_shared: bool
    ) -> None:
        """The operators must have observed their files.

        `is_shared` says, alike on all ranks, whether rank 0 may check some for the others.
        """
        self._files = {each: each.input_files(snapshot) for each in operators}
        self._is_shared = is_shared

    @property
    def _all_files(self) -> list[InputFile]:
        return [file for files in self._files.values() for file in files]

    def verify(self) -> None:
        if change := changed(self._all_files):
            raise changed_error(change.url)

    @contextmanager
    def verified(self, context: ExecutionContext) -> Iterator[None]:
        """Collective. A change also explains an error, which Polars would report as damage."""
        try:
            yield
            if self._is_shared:
                context.allgather(INPUTS_READ, None)
        except Exception as error:
            if any(isinstance(file.store, ObjectStore) for file in self._all_files):
                forget_objects()
            # The error for a missing file names it.
            if not isinstance(error, QueryAborted | FileNotFoundError):
                with suppress(OSError):
                    self.verify()
            raise
        change = changed(file for file in self._all_files if not file.is_delegated)
        changes = [change and redacted(change.url)]
        if self._is_shared:  # So that every rank forgets what it has read of the other version.
            changes = context.allgather(INPUTS_CHECKED, changes[0])
        if url := next(filter(None, changes), None):
            forget_objects()
            raise changed_error(url)

    def origin_of(self, result: Operator) -> SourceFiles:
        origin: dict[str, str] = {}
        for operator in inputs_first([result], lambda each: each.row_sources()):
            origin |= {file.url: file.format for file in self._files.get(operator, ())}
            if isinstance(operator, Partitioned):
                origin |= operator.table.origin
        return origin
