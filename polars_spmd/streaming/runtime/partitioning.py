"""Which rank holds which of a table's rows. All ranks agree on it, so it may steer decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import polars as pl

from polars_spmd.streaming.dsl.expression import column

# Key columns, each with the type in which it is hashed and compared.
TypedKeys = Sequence[tuple[str, pl.DataType]]


@dataclass(frozen=True)
class PartitionKey:
    """A key that decided each row's rank: the columns that now hold it, and its type then."""

    names: frozenset[str]
    dtype: pl.DataType
    # Where each rank's range but the first begins, if ranges decided and not a hash.
    bounds: tuple[Any, ...] | None = None


class KeyLayout(NamedTuple):
    """Which of a join's keys partition a table. Tables with equal layouts are co-partitioned."""

    positions: tuple[int, ...]
    bounds: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Partitioning:
    """A table is split among the ranks, on rank 0 alone ("single"), or whole on every rank."""

    kind: Literal["split", "single", "replicated"] = "split"
    # Of a split table, if known: rows with equal values of these are on one rank.
    keys: tuple[PartitionKey, ...] = ()

    @staticmethod
    def by(keys: TypedKeys, bounds: tuple[Any, ...] | None = None) -> "Partitioning":
        return Partitioning(
            "split", tuple(PartitionKey(frozenset({n}), t, bounds) for n, t in keys)
        )

    def renamed(self, sources: Mapping[str, str]) -> "Partitioning":
        """`sources` gives, for each column that is a copy of an earlier one, that one's name."""
        keys = tuple(
            replace(key, names=frozenset(new for new, old in sources.items() if old in key.names))
            for key in self.keys
        )
        return replace(self, keys=keys if all(key.names for key in keys) else ())

    def keeps_together(self, names: Sequence[str]) -> bool:
        """Whether rows that agree on all of these columns are already on one rank."""
        return self.kind == "single" or bool(self._positions(names))

    def layout(self, keys: TypedKeys) -> KeyLayout | None:
        """How the rows are partitioned by some of `keys`, if that was done in those types."""
        positions = self._positions([name for name, _ in keys])
        if not positions or [keys[at][1] for at in positions] != [key.dtype for key in self.keys]:
            return None
        return KeyLayout(tuple(positions), self.keys[0].bounds)

    def matches(self, keys: TypedKeys, other: "Partitioning", other_keys: TypedKeys) -> bool:
        """Whether the two tables can be joined on those keys where they are."""
        layout = self.layout(keys)
        return self == other == SINGLE or (
            layout is not None and layout == other.layout(other_keys)
        )

    def _positions(self, names: Sequence[str]) -> list[int]:
        """Where in `names` each key stands; empty unless all of them do."""
        found = [[at for at, name in enumerate(names) if name in key.names] for key in self.keys]
        return [each[0] for each in found] if all(found) else []


SPLIT, SINGLE, REPLICATED = Partitioning(), Partitioning("single"), Partitioning("replicated")


def typed_keys(keys: TypedKeys) -> tuple[list[pl.Expr], list[pl.DataType]]:
    """The arguments of `hash_keys` and `destination`: each key as the type given with it."""
    values = [column(name).cast(dtype, strict=False) for name, dtype in keys]
    return values, [dtype for _, dtype in keys]


def can_place_by_range(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or isinstance(dtype, pl.Date | pl.Datetime | pl.String)


def belongs_to(rank: int, name: str, key: PartitionKey) -> pl.Expr:
    """The filter for one rank's rows, in a form for which Polars skips files and row groups."""
    assert key.bounds is not None
    bounds = [pl.lit(bound, key.dtype) for bound in key.bounds]
    value = column(name)
    if rank == 0:
        return (value < bounds[0]) | value.is_null()
    if rank == len(bounds):
        return value >= bounds[-1]
    return (value >= bounds[rank - 1]) & (value < bounds[rank])


def rank_by_range(name: str, key: PartitionKey) -> pl.Expr:
    """The rank whose `belongs_to` each row passes."""
    bounds = pl.Series(key.bounds, dtype=key.dtype)
    value = column(name).cast(key.dtype, strict=False)
    rank = pl.lit(bounds).search_sorted(value, side="right")
    return pl.when(value.is_not_null()).then(rank).otherwise(0)
