"""A distributed table, as `engine.partitioned` and `execute` give, as a source for LazyFrames."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.dsl.alignment import Unaligned
from polars_spmd.streaming.storage.snapshot import InputFile

# The format of each file, by its URL, that a table's rows were read from.
SourceFiles = Mapping[str, str]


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

    def lazy(self) -> pl.LazyFrame:
        """A LazyFrame that `translate` recognises, and that no other engine can run."""
        return register_io_source(self, schema=self.schema)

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
