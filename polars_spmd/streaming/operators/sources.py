"""The base class of sources, and those whose rows are already in memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import polars as pl

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.schemas import frame_of, only, row_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.spread_table import SpreadTable, Unaligned
from polars_spmd.streaming.dsl.value_hash import hash_exactly
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.statistics import Sample, TableStatistics, Zone
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import REPLICATED, SINGLE, SPLIT, PartitionKey
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot

_UNKNOWN_ROWS = 1 << 24
_REPLICATED_BYTES = 1 << 20

_T = TypeVar("_T")


class Source(Operator):
    """A table that can be read column by column."""

    # Whether reading it again gives the same rows in the same order.
    repeatable = True
    # From the optimiser: the filter or the head that stands directly above, and stays there.
    conditions: Sequence[Expression] = ()
    row_limit: int | None = None
    # What the keys of a join are expected to rule out. It only balances the partitions.
    join_conditions: Sequence[Expression] = ()
    # Whether the first operator above it that is not row-wise is a join.
    feeds_join = False
    # After sampling: what the sample shows, and the ranges to read the table by.
    statistics: TableStatistics | None = None
    range_key: PartitionKey | None = None
    # The frames whose order, as rank 0 has it, its rows follow.
    unaligned: Sequence[Unaligned] = ()

    @property
    def stored_bytes(self) -> float:
        """About how large the table is, from what all ranks have agreed on."""
        return 0

    @property
    def read_bytes(self) -> float:
        """About how many bytes are decoded to read it."""
        return self.estimate_rows() * row_bytes(self.schema)

    @property
    def can_be_replicated(self) -> bool:
        """Whether the ranks are known to get the same rows, if each reads all of it."""
        return False

    def remembered(self, question: object, find: Callable[[], _T]) -> _T:
        """What `find` gives, or gave in an earlier query if the table is known to be unchanged."""
        return find()

    def forms(self) -> list[pl.LazyFrame]:
        return []

    def may_run_long(self, context: ExecutionContext, output: Partition) -> bool:
        if output.rows is not None:
            return False
        is_large = output.estimated_rows >= context.settings.stoppable_rows * context.size
        # Only a table at rest has a known size. A check would keep a join's filters out of the
        # scan, so joins place their own.
        return not self.repeatable or (is_large and not self.feeds_join)

    def sample(self, rows: int) -> Sample | None:
        """Any rank may call it alone. Reading the sample must not run a user's function."""
        return None

    def zones(self, name: str) -> Sequence[Zone]:
        """All of the table's zones, if they may be in the order of this column."""
        return ()

    def estimate_rows(self, *input_rows: float) -> float:
        return self.statistics.rows if self.statistics else _UNKNOWN_ROWS

    def narrow(self, needed: set[str]) -> list[set[str]]:
        if len(needed) < len(self.schema):
            self.schema = only(self.schema, needed)
        return []

    def selected(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return frame.select(map(column, self.schema)) if self.schema else frame

    def _is_worth_replicating(self, context: ExecutionContext, rows: float) -> bool:
        """Whether every rank should read all of it."""
        is_plain = context.size > 1 and context.settings.device is None and bool(self.schema)
        is_small = rows < context.settings.spread_rows and self.stored_bytes <= _REPLICATED_BYTES
        return self.is_replicated or (is_plain and is_small and self.can_be_replicated)


class PlainFrame(Source):
    """A frame that every rank holds, and that counts once."""

    def __init__(self, rows: pl.DataFrame) -> None:
        super().__init__([], dict(rows.schema))
        self.bounded = rows.height <= 1
        self._rows = rows
        self._hashes = functools.cache(lambda: hash_exactly(rows))  # Shared with its copies.

    def describe(self) -> str:
        return f"in-memory frame of {self._rows.height} rows: {listed(self.schema)}"

    @property
    def row_order(self) -> str:
        return self._hashes().in_order

    @property
    def stored_bytes(self) -> float:
        return self._rows.height * row_bytes(self.schema)

    @property
    def can_be_replicated(self) -> bool:
        return not self.unaligned

    def sample(self, rows: int) -> Sample:
        return Sample(_middle(self._rows, rows), self._rows.height)

    def estimate_rows(self, *input_rows: float) -> float:
        return self._rows.height

    def observe(self) -> Any:
        return tuple(self._hashes())

    def agree(self, observations: Sequence[Any]) -> None:
        in_order, any_order = zip(*observations, strict=True)
        for rank, rows in enumerate(any_order):
            if rows != any_order[0]:
                raise CollectiveMismatchError(
                    f"the in-memory frame with the columns {listed(self._rows.columns)} has other "
                    f"rows on rank {rank} than on rank 0. A plain frame in a query must be the "
                    "same on all ranks; for a table of which each rank holds a part, use "
                    "engine.partitioned(frame)"
                )
        if len(set(in_order)) > 1:
            self.unaligned = [Unaligned(listed(self._rows.columns), self._rows.height)]

    def declare(self, exchanges: Exchanges) -> None:
        self._spread = exchanges.add(Kind.SEND, "rank 0's copy, if the copies differ in row order")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        rows, total = self._rows, self._rows.height
        if len(self.schema) < rows.width:
            rows = frame_of(map(rows.get_column, self.schema))
        if self._is_worth_replicating(context, total):
            return Partition.of(MemoryTable(rows), total, REPLICATED)
        if context.size == 1 or total < context.settings.spread_rows or not rows.width:
            return Partition.of(
                MemoryTable(rows if context.is_root else rows.clear()), total, SINGLE
            )
        if self.unaligned:
            return movement.spread(context, self._spread, movement.all_on_root(context, rows))
        span = movement.even_spans(total, context.size)[context.rank]
        return Partition.of(MemoryTable(rows).slice(span), total)


class Partitioned(Source):
    """The result of `engine.partitioned` or `execute`: each rank holds its own rows."""

    places_rows = True

    def __init__(self, table: SpreadTable) -> None:
        super().__init__([], dict(table.schema))
        self.table = table
        self.unaligned = table.unaligned
        self.repeatable = isinstance(table.rows, pl.DataFrame)
        self._total = 0

    def describe(self) -> str:
        return f"partitioned table: {listed(self.schema)}"

    def observe(self) -> Any:
        rows = self.table.rows
        return rows.height if isinstance(rows, pl.DataFrame) else _UNKNOWN_ROWS

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        return self.table.files

    def agree(self, observations: Sequence[Any]) -> None:
        self._total = sum(observations)

    @property
    def stored_bytes(self) -> float:
        return self._total * row_bytes(self.schema)

    def sample(self, rows: int) -> Sample | None:
        own = self.table.rows
        return Sample(_middle(own, rows), self._total) if isinstance(own, pl.DataFrame) else None

    def estimate_rows(self, *input_rows: float) -> float:
        return self._total

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        frame = self.selected(self.table.rows.lazy())
        return Partition(frame, self._total, SINGLE if context.size == 1 else SPLIT)


def _middle(table: pl.DataFrame, rows: int) -> pl.LazyFrame:
    return table.slice(max(0, table.height - rows) // 2, rows).lazy()
