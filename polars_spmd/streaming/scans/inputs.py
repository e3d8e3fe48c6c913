"""The files that a query reads: whether they have changed, and which results hold their rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.spread_table import SourceFiles
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Partitioned
from polars_spmd.streaming.storage.snapshot import Snapshot, verify


class Inputs:
    """The input files of each of a query's operators, with the versions that were listed."""

    def __init__(self, operators: Sequence[Operator], snapshot: Snapshot) -> None:
        """The operators must have observed their files."""
        self._files = {each: each.input_files(snapshot) for each in operators}

    def verify(self) -> None:
        verify(file for files in self._files.values() for file in files)

    @contextmanager
    def verified(self) -> Iterator[None]:
        """A change also explains an error, which Polars would report as a damaged file."""
        try:
            yield
        except (QueryAborted, FileNotFoundError):  # The latter names the file itself.
            raise
        except Exception:
            with suppress(OSError):
                self.verify()
            raise
        self.verify()

    def origin_of(self, result: Operator) -> SourceFiles:
        origin: dict[str, str] = {}
        for operator in inputs_first([result], lambda each: each.row_sources()):
            origin |= {file.url: file.format for file in self._files.get(operator, ())}
            if isinstance(operator, Partitioned):
                origin |= operator.table.origin
        return origin
