"""The operator behind `map_partitions`: a user's function on each rank's rows, with collectives."""

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, SPLIT
from polars_spmd.streaming.udfs.partition_function import PartitionFunction

_INPUT = ("a rank's input to map_partitions", "use more ranks, fewer columns, or repartition first")


class MapPartitions(Operator):
    """It calls the function on the query's own thread, so a collective never blocks Polars."""

    runs_on_root_as_is = False
    # A function may also use a communicator of the program's, which only one order suits.
    may_run_concurrently = False
    reads_all_before_output = True
    places_rows = True

    def __init__(self, source: Operator, schema: Schema, function: PartitionFunction) -> None:
        super().__init__([source], schema)
        self.bounded = False
        self._function = function

    def describe(self) -> str:
        return f"map_partitions {self._function.name}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].map_batches(self._function, schema=self.schema)

    def declare(self, exchanges: Exchanges) -> None:
        self._begin = exchanges.add(Kind.ALL_GATHER, "a communicator for the function")
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table, store = context.materialize(inputs[0], *_INPUT), BatchStore(context.workspace)
        with context.communicator(self._begin) as step:
            store.add(0, self._function.on_rank(table.rows.clone(), step.comm))
            step.leave()
            del table
            total = sum(context.allgather(self._counts, store.heights.total()))
        return Partition.of(
            store.take(like=self.empty), total, SPLIT if context.size > 1 else SINGLE
        )
