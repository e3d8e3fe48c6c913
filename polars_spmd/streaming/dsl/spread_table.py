"""A distributed table, as `engine.partitioned` and `execute` give, as a source for LazyFrames."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.errors import CollectiveMismatchError, SPMDError
from polars_spmd.streaming.storage.snapshot import InputFile

# The format of each file, by its URL, that a table's rows were read from.
SourceFiles = Mapping[str, str]


class Unaligned(NamedTuple):
    """An in-memory frame whose row order differs between ranks."""

    columns: str
    height: int


def refuse_misaligned(frames: Iterable[Unaligned], height: int) -> None:
    """A caller may put a whole result, of `height` rows, beside its own copy of the frame."""
    for frame in frames:
        if frame.height == height:
            raise CollectiveMismatchError(
                f"the in-memory frame with the columns {frame.columns} has another "
                "row order on some ranks, as after group_by, unique or join. The result has a row "
                "for each of its rows in rank 0's order, so it would not line up with the frame "
                "elsewhere. Sort the frame first, make it with maintain_order=True, or share one "
                "copy with comm.broadcast"
            )


@dataclass(eq=False)
class SpreadTable:
    """This rank's partition of a distributed table. Its `id` names the table on every rank."""

    id: Hashable
    owner: object
    rows: pl.DataFrame | pl.LazyFrame
    schema: pl.Schema
    origin: SourceFiles = field(default_factory=dict)
    # Those that lazy rows are yet to be read from, as they were when Polars listed them.
    files: Sequence[InputFile] = ()
    # Keeps the functions in their plan alive.
    references: object = None
    unaligned: Sequence[Unaligned] = ()
    # Whether it is what `engine.partitioned` gave, so that the program has chosen each rank's rows.
    is_users: bool = False

    def lazy(self) -> pl.LazyFrame:
        """A LazyFrame that `translate` recognises, and that no other engine can run."""
        return register_io_source(self, schema=self.schema)

    def own_rows(self) -> pl.LazyFrame:
        return self.rows.lazy()

    def __call__(self, *_scan_options: Any) -> Iterator[pl.DataFrame]:
        raise SPMDError(
            "this LazyFrame reads a table that is spread over several ranks, and another engine "
            "would not see all its rows; pass engine= the engine that made it"
        )

    def __reduce__(self) -> NoReturn:
        raise SPMDError(
            "a table that is spread over several ranks cannot be serialised; "
            "collect it or write it to files first"
        )
