"""The interfaces between the scan operator, the user's scan and the file formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.statistics import Sample, Zone
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans.files import File


class TableProvider(Protocol):
    """The user's scan, which can be narrowed to any of its files."""

    serialised: dict[str, Any]
    schema: Schema
    # The name of the column and its first value.
    row_index: tuple[str, int] | None
    n_rows: int | None
    path_column: str | None
    # Its files may differ from it in their columns or types.
    adapts_files: bool
    # Polars skips parts of its files by the bounds that are stored in them.
    has_statistics: bool
    # For `explain`: the sources before they are expanded, without credentials.
    names: Sequence[str]

    @property
    def scan(self) -> pl.LazyFrame:
        """All rows, with the row index. It may have more columns than `schema`."""

    def files(self, conditions: Sequence[Expression] = ()) -> Sequence[File]:
        """In Polars' order, without those whose hive keys rule out the conditions."""

    def hive_values(self, name: str, files: Sequence[File]) -> pl.Series | None:
        """Each file's value of a column, if that is a hive key."""

    def of_files(self, files: Sequence[File]) -> pl.LazyFrame:
        """All rows of some files, with the types of the whole scan but no row index."""

    def without_statistics(self) -> "TableProvider":
        """The same rows, of which a filter lets Polars skip none unread."""


@dataclass(frozen=True)
class ScanRequest:
    """What one run of a scan must read. All but `context.rank` is the same on every rank."""

    context: ExecutionContext
    table: TableProvider
    # Those of the table's columns that the query reads.
    columns: Schema
    files: Sequence[File]
    # Rows that fail these are dropped later, so they need not count as work.
    conditions: Sequence[Expression]
    # Polars is expected to skip what fails these too, by the keys of a join.
    join_conditions: Sequence[Expression]
    # Only this many of the first rows are wanted.
    limit: int | None
    # Collective, and each good for one call.
    allgather: Callable[[Any], list[Any]]
    second_allgather: Callable[[Any], list[Any]]

    @property
    def splits_finely(self) -> bool:
        return self.context.settings.spread_rows == 0

    def is_worth_splitting(self, rows: float) -> bool:
        return self.context.size > 1 and rows >= self.context.settings.spread_rows


@dataclass(frozen=True)
class ScanPart:
    """Consecutive rows of a rank's partition."""

    frame: pl.LazyFrame
    # Stands in for `count` if Polars does not scan the files by itself.
    counter: Callable[[ExecutionContext, int | None], int] | None = None

    def count(self, context: ExecutionContext, limit: int | None) -> int:
        """The number of rows; counting may stop once it has reached `limit`."""
        if self.counter is not None:
            return self.counter(context, limit)
        return count_rows(self.frame if limit is None else self.frame.head(limit))


@dataclass(frozen=True)
class Split:
    """How a scan is divided among the ranks, as one rank sees it."""

    # A guess, for the whole table.
    rows: float
    # This rank's; `None` if the table is too small to be worth spreading.
    parts: Sequence[ScanPart] | None = None
    # The parts in any portions of the table, if a rank can find them without the others.
    portions: Callable[[range], Sequence[ScanPart]] | None = None


@dataclass(eq=False, repr=False)
class FileFormat(ABC):
    """Divides the files of one table among the ranks, and gives their statistics."""

    name: str
    table: TableProvider
    # For `explain`: where partitions begin and end.
    cuts_at: ClassVar[str]
    # Whether a column that is not needed costs nothing.
    is_columnar: ClassVar[bool] = False

    @abstractmethod
    def split(self, request: ScanRequest) -> Split:
        """Collective."""

    @abstractmethod
    def sample(self, files: Sequence[File], conditions: Sequence[Expression], rows: int) -> Sample:
        """From among the rows that `conditions` do not let the scan skip."""

    def zones(
        self, files: Sequence[File], conditions: Sequence[Expression], name: str
    ) -> Sequence[Zone]:
        """None at all if the format has no statistics, or they show no order."""
        return ()

    def bounds_hold(
        self,
        context: ExecutionContext,
        files: Sequence[File],
        names: Sequence[str],
        conditions: Sequence[Expression],
    ) -> bool:
        """Whether the statistics of these columns are found true, in this rank's part of the files.

        Rows that fail `conditions` need not be looked at.
        """
        return False

    def sorting_columns(self, files: Sequence[File]) -> Set[str]:
        """Those that Polars will flag as sorted, because these files say so."""
        return set()


def count_rows(frame: pl.LazyFrame) -> int:
    return int(frame.select(pl.len()).collect(engine="streaming").item())
