"""A rank's part of a table, and what all ranks know about the whole."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from polars_spmd.streaming.memory import anchors

# A scan's shares are cut into this many portions each, for idle ranks to take.
PORTIONS_PER_RANK = 12


@dataclass(frozen=True)
class PartitionKey:
    """A key that decided each row's rank: the columns that now hold it, and its type then."""

    names: frozenset[str]
    dtype: pl.DataType
    # Where each rank's range but the first begins, if ranges decided and not a hash.
    bounds: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Partition:
    """The shares in rank order make up the table.

    Everything but `frame`, `rows`, `fragment` and what `unread` returns is the same on all ranks,
    so it may steer decisions.
    """

    frame: pl.LazyFrame
    # Of the whole table: a guess, unless the table has been measured.
    estimated_rows: float
    # Every other rank's share is empty.
    on_root: bool = False
    # Rows with equal values of these keys are on one rank, which those values decide.
    placed_by: tuple[PartitionKey, ...] = ()
    # The result of `frame`, once it has been computed.
    rows: pl.DataFrame | None = None
    # A guess at the fraction of the source's rows that filters and joins have left.
    kept: float = 1.0
    # A step such as `explode` has made any number of rows, so that no guess is an upper bound.
    is_unbounded: bool = False
    # While this is a scan with row-wise steps: `frame` for any portions of the whole table.
    unread: Callable[[range], pl.LazyFrame] | None = None
    # For profiles alone: the fragment whose work `frame` has yet to do, if that is known.
    fragment: int | None = None

    @property
    def most_rows(self) -> float:
        """What the table would have if its filters, which a sample can misjudge, kept all rows."""
        return math.inf if self.is_unbounded else self.estimated_rows / self.kept

    def _with(self, **changes: Any) -> "Partition":
        """`replace` at a fraction of its cost, for what happens to a share at every operator."""
        copy = object.__new__(Partition)
        vars(copy).update(vars(self), **changes)
        return copy

    def of_fragment(self, fragment: int | None) -> "Partition":
        return self._with(fragment=fragment)

    def then(self, frame: pl.LazyFrame) -> "Partition":
        """The share after a step that leaves rows where they are and keys as they are."""
        return self._with(frame=frame, rows=None, unread=None)

    def through(self, step: Callable[[pl.LazyFrame], pl.LazyFrame]) -> "Partition":
        """`then`, for a step that looks at one row at a time."""
        result, unread = self.then(step(self.frame)), self.unread
        return result if unread is None else replace(result, unread=lambda at: step(unread(at)))

    def holding(self, rows: pl.DataFrame) -> "Partition":
        return self._with(frame=anchors.lazy(rows), rows=rows, unread=None, fragment=None)

    def unplaced(self) -> "Partition":
        return replace(self, placed_by=())

    def filtered_to(self, fraction: float) -> "Partition":
        """The guesses after a filter that keeps this fraction of the rows."""
        fewer = self._with(estimated_rows=self.estimated_rows * fraction)
        return fewer.having_kept(self.kept * fraction)

    def having_kept(self, fraction: float) -> "Partition":
        return self._with(kept=min(1.0, max(fraction, 1e-9)))

    def counted(self, total: int) -> "Partition":
        """The share once the table's exact row count is known."""
        correction = total / self.estimated_rows if 0 < self.estimated_rows < math.inf else 1
        # A table that no filter has touched is whole, however wrong the guess at its size was.
        kept = self.kept * correction if self.kept < 1 else 1
        return replace(self, estimated_rows=total).having_kept(kept)

    def with_keys_renamed(self, sources: Mapping[str, str]) -> "Partition":
        """`sources` gives, for each column that is a copy of an earlier one, that one's name."""
        if not self.placed_by:
            return self
        keys = tuple(
            replace(key, names=frozenset(new for new, old in sources.items() if old in key.names))
            for key in self.placed_by
        )
        return replace(self, placed_by=keys if all(key.names for key in keys) else ())

    def keeps_together(self, keys: Collection[str]) -> bool:
        """Whether rows that agree on all of `keys` are already on one rank."""
        return self.on_root or self.key_positions(list(keys)) is not None

    def key_positions(self, keys: Sequence[str]) -> list[int] | None:
        """Where in `keys` each key of `placed_by` stands, if all of them do."""
        positions = []
        for key in self.placed_by:
            position = next((at for at, name in enumerate(keys) if name in key.names), None)
            if position is None:
                return None
            positions.append(position)
        return positions or None

    def layout(self, keys: Sequence[str], dtypes: Sequence[pl.DataType]) -> "Layout | None":
        """How the rows are placed by some of `keys`, if they were placed in those types."""
        positions = self.key_positions(keys)
        if positions is None or [dtypes[at] for at in positions] != [
            key.dtype for key in self.placed_by
        ]:
            return None
        return Layout(tuple(positions), self.placed_by[0].bounds)


@dataclass(frozen=True)
class Layout:
    """Two tables with the same layout for a join's keys can be joined where they are."""

    positions: tuple[int, ...]
    bounds: tuple[Any, ...] | None = None


def are_placed_alike(
    left: Partition,
    left_keys: Sequence[str],
    right: Partition,
    right_keys: Sequence[str],
    dtypes: Sequence[pl.DataType],
) -> bool:
    if left.on_root and right.on_root:
        return True
    layout = left.layout(left_keys, dtypes)
    return layout is not None and layout == right.layout(right_keys, dtypes)
