"""What a table format supplies for a write. The rest is the same for all formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.lakehouse.provider import StorageArguments
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion


class CommitRejected(Exception):
    """The table is no longer at the version that a commit was made for. Nothing has changed."""


class CommitInDoubt(Exception):
    """A commit's request has failed in a way that may still let it through. See its cause."""


@dataclass(frozen=True)
class Layout:
    """How a write's rows are stored."""

    # The table's columns once the write is committed.
    schema: Schema
    # Those that must have no nulls.
    required: Collection[str]
    # Those that the files hold, with the format's field IDs.
    file_schema: Any
    # Equal for layouts whose files can stand in for each other.
    fingerprint: object
    # One for each partition field.
    keys: Sequence[pl.Expr] = ()
    sort_by: Mapping[str, Any] = field(default_factory=dict)
    # Of rows in memory.
    bytes_per_file: int = 1 << 29
    parquet_options: Mapping[str, Any] = field(default_factory=dict)
    # Whether a timestamp or float may lose precision on its way in.
    may_round: bool = False
    # The format's own description of the schema.
    native: Any = None


class WrittenFile(NamedTuple):
    """A data file that is complete, and not yet part of the table."""

    # Under the table's `folder_of`.
    name: str
    size: int
    # The values of the layout's keys.
    keys: pl.DataFrame
    footer: Any
    # Columns with a NaN, which the bounds leave out. If any, the footer is of an earlier copy.
    with_nan: Collection[str]


class TableChange(NamedTuple):
    """What one commit does."""

    write: TableWrite
    layout: Layout
    # As `TableTarget.entry` gave them.
    added: Sequence[Any]
    # Paths of the snapshot that the write has read, unless it replaces all.
    removed: Collection[str]
    token: str
    attempt: int


class TableTarget(ABC):
    """A table that is written, through its format's library.

    Only rank 0 calls the methods that take or give a `table`, the library's own object for one
    version, or `None` if there is no table. A `definition` is what all ranks are told of it.
    """

    format: ClassVar[str]
    # Whether the new rows of an overwrite must meet its predicate.
    checks_predicate: ClassVar[bool] = False
    # Without credentials: for messages, and for ranks to compare.
    shown: str
    identity: str

    @abstractmethod
    def load(self) -> Any:
        """The latest version, as a new object."""

    def stage(self, schema: Schema) -> Any:
        """A table that the commit will create, if its layout is not known without one."""
        return None

    @abstractmethod
    def version_of(self, table: Any) -> TableVersion: ...

    @abstractmethod
    def definition_of(self, table: Any) -> Any: ...

    @abstractmethod
    def snapshot_of(self, table: Any, columns: Collection[str] | None) -> TableSnapshot:
        """With the bounds of those of `columns` that it has, or of all."""

    @abstractmethod
    def committed_attempt(self, table: Any, token: str) -> int | None:
        """The attempt that has committed the write with this token, if any has."""

    @abstractmethod
    def commit(self, table: Any, change: TableChange) -> Any:
        """Make the version that follows `table`, or none. Returns what `finish` takes.

        Any error but `CommitInDoubt` says that nothing has been committed.
        """

    def is_settled_by_loading(self) -> bool:
        """Whether a commit that has failed can no longer be under way."""
        return False

    def outcome_of(self, table: Any) -> Any:
        """What `commit` would have returned for a table that has the change."""
        return None

    @abstractmethod
    def finish(self, outcome: Any) -> None:
        """In each process that has the user's objects: bring them up to date."""

    def finish_on_driver(self) -> None:
        """`finish`, where the outcome of the commit is not at hand."""
        self.finish(None)

    @abstractmethod
    def layout(self, definition: Any, write: TableWrite, schema: Schema) -> Layout:
        """For rows of `schema`. Raises if the table has a feature that the write would break."""

    @abstractmethod
    def folder_of(self, definition: Any) -> str:
        """That under which data files go, as the format's metadata spell it."""

    @abstractmethod
    def predicate(self, definition: Any, write: TableWrite, schema: Schema) -> pl.Expr:
        """True for the rows that an overwrite replaces, in a table of `schema`."""

    def partition_columns(self, definition: Any) -> list[str]:
        """Those that decide which rows a dynamic overwrite replaces."""
        raise NotImplementedError

    @abstractmethod
    def access(self, definition: Any) -> StorageArguments:
        """This rank's own."""

    def partition_folder(self, layout: Layout, keys: pl.DataFrame) -> str:
        """For the files of a partition, with a final slash. Raises if its values cannot be kept."""
        return ""

    @abstractmethod
    def entries(self, definition: Any, layout: Layout) -> Callable[[WrittenFile], Any]:
        """Gives a file's entry in the commit, with its statistics."""

    def check_removal(self, snapshot: TableSnapshot, positions: Sequence[int]) -> None:  # noqa: B027
        """Raise if one of these files cannot be taken out of the table."""

    def serve(self, request: Any) -> Any:
        """On a driver: answer a worker's copy of this target."""
        raise NotImplementedError

    def ask_through(self, ask: Callable[[Any], Any]) -> None:  # noqa: B027
        """On a worker: `ask` reaches `serve` on the driver."""
