"""The results of `execute`: the operator that ends such a query, and the source that reads one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.spread_table import SourceFiles, SpreadTable, Unaligned
from polars_spmd.streaming.dsl.value_hash import checksum, row_hashes
from polars_spmd.streaming.exchange.movement import Measured
from polars_spmd.streaming.memory.cache import CachedTable, TableCache
from polars_spmd.streaming.memory.tables import MemoryTable, compacted
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.results import Keep
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.sources import Partitioned
from polars_spmd.streaming.operators.statistics import Sample
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import Partitioning

# For each rank. Ordering more can take longer than their query did.
_MOST_REORDERED_ROWS = 1 << 20


@dataclass(frozen=True)
class TableProperties:
    """What all ranks know of a result of `execute`."""

    rows: int
    partitioning: Partitioning
    sorted_by: tuple[SortKey, ...]
    origin: SourceFiles
    unaligned: Sequence[Unaligned]
    provenance: str


class ExecutedTable(SpreadTable):
    """This rank's partition of a result of `execute`. Its `rows` only give the schema."""

    def __init__(
        self,
        name: Hashable,
        owner: object,
        empty: pl.DataFrame,
        cached: CachedTable | None,
        properties: TableProperties,
    ) -> None:
        """A rank without rows needs nothing `cached`."""
        super().__init__(name, owner, empty, empty.schema, properties.origin)
        self.unaligned = properties.unaligned
        self.cached = cached if cached is not None and cached.height else None
        self.properties = properties

    def own_rows(self) -> pl.LazyFrame:
        return super().own_rows() if self.cached is None else self.cached.table.read().lazy()


class Execute(Keep):
    """Each rank keeps its partition in memory or on disk, for `into` to take."""

    def __init__(self, source: Operator, *, sums: bool = False) -> None:
        """With `sums`, it finds a checksum of the rows in their order. The ranks' add up."""
        super().__init__(source)
        self._sums = sums
        self.checksum = 0

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        if self._sums and not self.inputs[0].ordered:
            partition = _in_repeatable_order(context, context.hold(partition))
        return super().execute(context, partition)

    def _kept(self, context: ExecutionContext, measured: Measured) -> MemoryTable:
        self._measured, self._workspace = measured, context.workspace
        self.head = compacted(self.head)
        start = measured.spans[context.rank].start
        for batch in context.batches(measured.table) if self._sums else ():
            self.checksum += checksum(batch, start)
            start += batch.height
        return MemoryTable(self.head.clear())

    def into(self, cache: TableCache) -> tuple[CachedTable, TableProperties]:
        """Once the plan has run."""
        measured = vars(self).pop("_measured")
        known = measured.partition.partitioning, sort_order(self.inputs[0]), dict(self.origin)
        properties = TableProperties(self.total_rows, *known, self.unaligned(), self.provenance)
        return cache.add(measured.table, self._workspace), properties


def _in_repeatable_order(context: ExecutionContext, partition: Partition) -> Partition:
    """Readers rely on a result's order. This one is likely to come out the same after a loss."""
    if (rows := partition.rows) is None or not rows.width or rows.height > _MOST_REORDERED_ROWS:
        return partition
    if not (room := context.workspace.reserve(2 * bytes_of(rows))):
        return partition
    return partition.then(MemoryTable(rows[row_hashes(rows).argsort()], room))


class ExecutedScan(Partitioned):
    """Reads a result of `execute`, partitioned as it was computed."""

    table: ExecutedTable

    def describe(self) -> str:
        keys = ", ".join(min(each.names) for each in self.table.properties.partitioning.keys)
        order = ", ".join(map(str, self.table.properties.sorted_by))
        facts = f"{keys and f', partitioned by {keys}'}{order and f', sorted by {order}'}"
        return super().describe() + facts

    def observe(self) -> Any:
        return 0 if self.table.cached is None else self.table.cached.height

    def agree(self, observations: Sequence[Any]) -> None:
        super().agree(observations)
        if self._total != self.table.properties.rows:
            raise SPMDError(
                f"the ranks hold {self._total} rows of a result of execute() that had "
                f"{self.table.properties.rows}; run execute() again"
            )

    def sample(self, rows: int) -> Sample | None:
        if (cached := self.table.cached) is None:
            return super().sample(rows)
        start = max(0, cached.height - rows) // 2
        return Sample(cached.table.slice(range(start, start + rows)).read().lazy(), self._total)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        empty, cached = self.table.rows, self.table.cached
        assert isinstance(empty, pl.DataFrame)
        table = MemoryTable(empty) if cached is None else cached.read_by(context.workspace)
        kept = {name: name for name in self.schema}
        partitioning = self.table.properties.partitioning.renamed(kept)
        return Partition.of(table.select([*kept]), self._total, partitioning)


def sort_order(table: Operator, *, only_executed: bool = False) -> tuple[SortKey, ...]:
    """The keys by which a sort has ordered the table: in this query, or `only_executed` ones."""
    steps: list[Operator] = []
    while isinstance(table, RowWise | Slice):
        steps.append(table)
        table = table.inputs[0]
    keys: list[SortKey] = []
    if isinstance(table, ExecutedScan):
        keys += table.table.properties.sorted_by
    elif isinstance(table, Sort) and table.ordered and not only_executed:
        keys += table.keys
    for step in reversed(steps):
        if keys and isinstance(step, RowWise):
            copies = step.copies()
            names = {old: old if copies.get(old) == old else new for new, old in copies.items()}
            count = next((at for at, key in enumerate(keys) if key.name not in names), len(keys))
            keys = [replace(key, name=names[key.name]) for key in keys[:count]]
    return tuple(keys)
