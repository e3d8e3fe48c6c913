"""The operator behind `from_map`: each rank loads a run of consecutive items."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import listed
from polars_spmd.streaming.exchange.movement import even_spans
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import source_of, with_only
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, SPLIT
from polars_spmd.streaming.udfs.item_loader import ItemLoader, read_once


class ItemScan(Source):
    """It has no sample and no known size, since only loading an item shows its rows."""

    repeatable = False

    def __init__(self, loader: ItemLoader, schema: Schema) -> None:
        super().__init__([], schema)
        self._loader = loader
        # Gives the frames of some items. Checkpoints put their own in its place.
        self.load = loader.load
        self.count = len(loader.items)

    def describe(self) -> str:
        return f"from_map {self._loader.name} of {self.count} items: {listed(self.schema)}"

    def narrow(self, needed: set[str]) -> list[set[str]]:
        return super().narrow(self.at_least_one(needed))

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        own = even_spans(self.count, context.size)[context.rank]

        def batches(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
            rows = 0
            with closing(self.load(own)) as loaded:
                for batch in loaded:
                    yield with_only(batch, columns or list(self.schema))
                    context.check()
                    rows += batch.height
                    if self.row_limit is not None and rows >= self.row_limit:
                        return

        partitioning = SPLIT if context.size > 1 else SINGLE
        partition = Partition(self.empty, self.estimate_rows(), partitioning, is_unbounded=True)
        if context.streams_sources:
            return partition.then(read_once(source_of(batches, self.schema, context.workspace)))
        store = BatchStore(context.workspace)
        for batch in batches(None):
            store.add(0, batch)
        return partition.then(store.take(like=self.empty))
