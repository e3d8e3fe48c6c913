"""Finds, while a query runs, the files of a table that hold rows which a write replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.common.schemas import only
from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.lakehouse.provider import SnapshotProvider, TableScan
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot
from polars_spmd.streaming.lakehouse.target import TableTarget
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE

PATH, FILE, HAS_OTHERS = map(helper_name, ("path", "file", "has other rows"))

# Given all ranks' values of the same kind, as a collective.
_AllGather = Callable[[Any], list[Any]]
# Collective: positions in the snapshot, from the operator's inputs.
_ChooseFiles = Callable[..., Sequence[int]]


@dataclass(eq=False)
class Replacement:
    """What the operators of one write learn for each other, the same on every rank."""

    target: TableTarget
    snapshot: TableSnapshot
    # True of every row that the write would replace.
    conditions: Sequence[Expression] = ()
    # The paths of the files that leave the table.
    removed: set[str] = field(default_factory=set)
    # Cleared if only rank 0 sees the table.
    is_shared: bool = True

    def files_with_keys(
        self, context: ExecutionContext, allgather: _AllGather, keys: Partition, *twice: Partition
    ) -> Sequence[int]:
        """Those whose bounds let them hold one of the keys. `twice` has any that is not unique."""
        repeated = [each for part in twice for each in context.materialize(part).rows.head(1)]
        names = keys.frame.collect_schema().names()
        # A NaN is outside all bounds.
        bounded = [name for name in names if _is_ordered(self.snapshot.schema[name])]
        bounds = {name: b for name in bounded if (b := self.snapshot.bounds(name)) is not None}
        may_hold, ends = np.zeros(len(self.snapshot.paths), np.bool_), []

        def take(batch: pl.DataFrame) -> None:
            tests = [_may_hold(batch[name], each) for name, each in bounds.items()]
            np.logical_or(may_hold, np.all(tests, axis=0) & bool(batch.height), out=may_hold)
            ends.extend(_ends(batch.select(map(column, bounds))))

        context.stream(keys, take, in_order=False)
        own = np.packbits(may_hold), _ends(pl.concat(ends)) if ends else [], repeated
        found, ends_by_rank, repeated_by_rank = zip(*allgather(own), strict=True)
        for key in repeated_by_rank:
            if key and len(key[0]):
                shown = listed(key, show=lambda values: f"{values.name} = {values[0]!r}")
                raise pl.exceptions.DuplicateError(
                    f"the rows of this upsert have the key {escaped(shown)} twice, so it is not "
                    "clear which one counts. Nothing was written; keep one with unique()"
                )
        self.conditions = _within([each for theirs in ends_by_rank for each in theirs])
        flags = np.unpackbits(np.bitwise_or.reduce(found), count=len(may_hold))
        return [*map(int, np.flatnonzero(flags))]

    def files_to_rewrite(
        self, context: ExecutionContext, allgather: _AllGather, hits: Partition
    ) -> Sequence[int]:
        """`hits` has a row for each file with a replaced row. Some have no other rows."""
        own = context.materialize(hits).rows.select(FILE, HAS_OTHERS).rows()
        paths, position_of = [*self.snapshot.position_of], self.snapshot.position_of
        has_others = {paths[file]: has for theirs in allgather(own) for file, has in theirs}
        self.target.check_removal(self.snapshot, sorted(map(position_of.__getitem__, has_others)))
        self.removed = set(has_others)
        return [at for at, path in enumerate(self.snapshot.paths) if has_others.get(path)]


def _is_ordered(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype.is_decimal() or dtype.is_temporal() or dtype == pl.String


def _may_hold(values: pl.Series, bounds: pl.DataFrame) -> Any:
    """For each file, whether one of the values can be in it."""
    if values.has_nulls():  # Which match only in a dynamic overwrite.
        return np.ones(bounds.height, np.bool_)
    values = values.alias("").to_physical().sort()  # Or Polars may take its name for a pattern.
    low, high = (bounds[name].to_physical() for name in ("low", "high"))
    first = values.search_sorted(low, side="left")
    # The least value that is not below a file's minimum, or null.
    least = values.extend_constant(None, 1).gather(first.zip_with(low.is_not_null(), first * 0))
    is_inside = least.is_not_null() & (least <= high).fill_null(True)
    return (is_inside & ~bounds["is_all_null"].fill_null(False)).to_numpy()


def _ends(keys: pl.DataFrame) -> list[pl.DataFrame]:
    """The minima and the maxima; null for a column that has a null."""
    if keys.is_empty():
        return []
    has_none = pl.all().null_count() == 0
    return [keys.select(pl.when(has_none).then(end)) for end in (pl.all().min(), pl.all().max())]


def _within(ends: Sequence[pl.DataFrame]) -> list[Expression]:
    if not ends:
        return []
    conditions = []
    for low, high in zip(*_ends(pl.concat(ends)), strict=True):
        if not low.has_nulls() and not low.dtype.is_decimal():
            first, last = (
                pl.lit(end.alias("").to_physical()[0]).cast(end.dtype) for end in (low, high)
            )
            conditions.append(Expression.of(column(low.name).is_between(first, last)))
    return conditions


class ChosenFilesScan(Operator):
    """Reads some columns of those files of a table that `choose` picks, given the inputs."""

    runs_on_root_as_is = False

    def __init__(
        self,
        inputs: Sequence[Operator],
        table: SnapshotProvider,
        columns: Sequence[str],
        replacement: Replacement,
        choose: _ChooseFiles,
        purpose: str,
    ) -> None:
        self._table, self._replacement = table, replacement
        self._choose, self._purpose = choose, purpose
        self._scan = TableScan(table)
        self._scan.schema = only(table.schema, [*columns, PATH])
        # Or else a join's keys would skip rows by footers that nobody has checked.
        self._scan.skips_by_statistics = False
        schema = only(table.snapshot.schema, columns)
        super().__init__(inputs, schema | ({FILE: pl.UInt32()} if table.path_column else {}))
        self.bounded = False

    def describe(self) -> str:
        return f"scan {self._table.names[0]}, only {self._purpose}: {listed(self.schema)}"

    def forms(self) -> list[pl.LazyFrame]:
        return []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return False

    def observes_order(self) -> list[bool]:
        return [False] * len(self.inputs)

    def estimate_rows(self, *input_rows: float) -> float:
        return sum(self._table.snapshot.rows or [1 << 24])

    def may_run_long(self, context: ExecutionContext, output: Partition) -> bool:
        return True

    def declare(self, exchanges: Exchanges) -> None:
        self._choice = exchanges.add(Kind.ALL_GATHER, self._purpose)
        self._seen = exchanges.add_minor("that all ranks see them")
        self._scan.declare(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        def allgather(value: Any) -> list[Any]:
            return context.allgather(self._choice, value)

        with context.on_cpu():
            positions = self._choose(context, allgather, *inputs)
        self._table.restrict_to(positions)
        if self._replacement.is_shared:
            self._scan.agree(context.allgather(self._seen, self._scan.observe()))
            rows = self._scan.execute(context)
        else:
            frame = self._scan.selected(self._table.without_statistics().scan)
            rows = Partition(frame if context.is_root else self._scan.empty, np.inf, SINGLE)
        if self._table.path_column is None:
            return rows
        # A join may have to move this column, so it is a number and not the path.
        file = pl.col(PATH).cast(pl.Enum(self._table.snapshot.position_of.keys())).to_physical()
        numbered = rows.frame.with_columns(file.cast(pl.UInt32).alias(FILE))
        return rows.then(numbered.select(map(column, self.schema)))
