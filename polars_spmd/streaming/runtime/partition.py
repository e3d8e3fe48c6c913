"""A rank's part of a table, and what all ranks know about the whole."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.runtime.partitioning import SPLIT, Partitioning

# A scan's partitions are cut into this many portions each, for idle ranks to take.
PORTIONS_PER_RANK = 12

Transform = Callable[[pl.LazyFrame], pl.LazyFrame]


@dataclass(frozen=True)
class Partition:
    """This rank's rows of a table. In rank order, a split table's partitions make up the table.

    The fields up to `positions` are the same on all ranks, so they may steer decisions. Those after
    it describe this rank's `frame`, and `then` clears them.
    """

    frame: pl.LazyFrame
    # Of the whole table: a guess, unless the table has been measured.
    estimated_rows: float
    partitioning: Partitioning = SPLIT
    # A guess at the fraction of the source's rows that filters and joins have left.
    kept: float = 1.0
    # A step such as `explode` has made any number of rows, so that no guess is an upper bound.
    is_unbounded: bool = False
    # While an exchange has taken the rows out of their order: the columns that restore it.
    positions: tuple[str, ...] = ()
    # The result of `frame`, once it has been computed.
    table: MaterializedTable | None = None
    # While this is a scan with row-wise steps: `frame` for any portions of the whole table.
    unread: Callable[[range], pl.LazyFrame] | None = None
    # While this is a columnar scan with repeatable row-wise steps, and so may be computed twice.
    rereadable_from: Literal["disk", "network"] | None = None
    # The scans that `frame` is the concat of. A slice reaches into each, but not through a concat.
    scans: Sequence[pl.LazyFrame] = ()
    # On a GPU: the `Recipe` by which `frame` is computed in pieces.
    recipe: Any = None
    # While these are all rows that an operator has given, and so could be its checkpoint.
    is_intact: bool = False
    # For profiles alone: the fragment whose work `frame` has yet to do, if that is known.
    fragment: int | None = None

    @staticmethod
    def of(
        table: MaterializedTable, rows: float, partitioning: Partitioning = SPLIT, kept: float = 1.0
    ) -> "Partition":
        """A materialised partition of a table of about `rows` rows."""
        return Partition(table.lazy(), rows, partitioning, kept, table=table)

    @property
    def rows(self) -> pl.DataFrame | None:
        """The rows, if they are computed and in memory."""
        return None if self.table is None else self.table.rows

    @property
    def on_root(self) -> bool:
        return self.partitioning.kind == "single"

    @property
    def is_replicated(self) -> bool:
        return self.partitioning.kind == "replicated"

    @property
    def most_rows(self) -> float:
        """What the table would have if its filters, which a sample can misjudge, kept all rows."""
        return math.inf if self.is_unbounded else self.estimated_rows / self.kept

    def replace(self, **changes: Any) -> "Partition":
        """`dataclasses.replace` at a fraction of its cost, since every operator calls it."""
        copy = object.__new__(Partition)
        vars(copy).update(vars(self), **changes)
        return copy

    def then(self, rows: pl.LazyFrame | MaterializedTable) -> "Partition":
        """The partition after a step that leaves rows on their rank and keys as they are."""
        if isinstance(rows, pl.LazyFrame):
            return self.replace(
                frame=rows,
                table=None,
                unread=None,
                rereadable_from=None,
                scans=(),
                recipe=None,
                is_intact=False,
            )
        return self.then(rows.lazy()).replace(table=rows, fragment=None)

    def held_as(self, table: MaterializedTable) -> "Partition":
        """`then`, for the result of `frame`."""
        return self.then(table).replace(is_intact=self.is_intact)

    def through(self, step: Transform) -> "Partition":
        """`then`, for a step that looks at one row at a time."""
        result = self.then(step(self.frame)).replace(rereadable_from=self.rereadable_from)
        unread = self.unread
        return result if unread is None else result.replace(unread=lambda at: step(unread(at)))

    def as_table(self, rows: float, partitioning: Partitioning = SPLIT) -> "Partition":
        """These rows as part of another table, which inherits none of this one's estimates."""
        guesses = {"estimated_rows": rows, "kept": 1.0, "is_unbounded": False}
        return self.replace(**guesses, partitioning=partitioning, positions=(), fragment=None)

    def without_keys(self) -> "Partition":
        return self.with_keys_renamed({})

    def with_keys_renamed(self, sources: Mapping[str, str]) -> "Partition":
        return self.replace(partitioning=self.partitioning.renamed(sources))

    def filtered_to(self, fraction: float) -> "Partition":
        """The guesses after a filter that keeps this fraction of the rows."""
        fewer = self.replace(estimated_rows=self.estimated_rows * fraction)
        return fewer.having_kept(self.kept * fraction)

    def having_kept(self, fraction: float) -> "Partition":
        return self.replace(kept=min(1.0, max(fraction, 1e-9)))

    def counted(self, total: int) -> "Partition":
        """The partition once the table's exact row count is known."""
        correction = total / self.estimated_rows if 0 < self.estimated_rows < math.inf else 1
        # A table that no filter has touched is whole, however wrong the guess at its size was.
        kept = self.kept * correction if self.kept < 1 else 1
        return self.replace(estimated_rows=total).having_kept(kept)
