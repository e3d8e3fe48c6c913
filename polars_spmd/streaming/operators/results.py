"""The last operator of a plan, which says where the result goes."""

import itertools
from types import MappingProxyType

import polars as pl

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.spread_table import SourceFiles, Unaligned, refuse_misaligned
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Replicated, Strategies
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.positional import Reverse, RowIndex
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_HEAD_ROWS = 5
_REMEDY = "leave the result on the ranks with execute(), or write it with a sink"
_WHOLE_RESULT = ("the query's result", _REMEDY)


class Result(Operator):
    """A root of the plan. The caller gets the rows of its output."""

    runs_on_root_as_is = False
    # Sinks and callbacks act in the order of the query.
    may_run_concurrently = False
    # Whether it needs to know which files its rows come from.
    needs_origin = False
    # Whether its reader gets the first rows before the last are computed, and may stop then.
    is_read_as_a_stream = False
    origin: SourceFiles = MappingProxyType({})
    # With checkpoints: a hash of the query and of its inputs, if all of them are known.
    provenance = ""
    # What `execute` shows of it.
    head = pl.DataFrame()
    total_rows = 0

    def __init__(self, source: Operator) -> None:
        super().__init__([source], source.schema)

    @property
    def may_be_saved(self) -> bool:
        """Whether a checkpoint of its input may stand in for the whole query."""
        return not self.is_read_as_a_stream

    def unaligned(self) -> list[Unaligned]:
        """The frames with another order on some ranks, whose order the result has."""
        found: list[Unaligned] = []
        # With each operator, whether its rows have been reversed on their way here.
        seen, pending = set(), [(each, False) for each in self.inputs]
        while pending:
            operator, is_reversed = visit = pending.pop()
            if visit in seen or not operator.ordered:
                continue
            seen.add(visit)
            if isinstance(operator, Source) and not is_reversed:
                found += operator.unaligned
            elif isinstance(operator, Sort):
                key = operator.keys[0]
                for index in inputs_first(operator.inputs):
                    if isinstance(index, RowIndex) and index.name == key.name:
                        pending.append((index.inputs[0], is_reversed ^ key.descending))
            else:
                inputs = itertools.compress(operator.inputs, operator.observes_order())
                pending += [(each, is_reversed ^ isinstance(operator, Reverse)) for each in inputs]
        return found


class Collect(Result):
    """Every rank gets the whole result."""

    def describe(self) -> str:
        return "result on every rank"

    def strategies(self) -> Strategies:
        return {"all-gathered": [Replicated("the result", _WHOLE_RESULT)]}

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.materialize(inputs[0], *_WHOLE_RESULT)
        refuse_misaligned(self.unaligned(), table.height)
        return inputs[0].then(table)


class Keep(Result):
    """Each rank keeps its partition; all learn the first rows and the row count."""

    needs_origin = True

    def describe(self) -> str:
        return "result stays on the ranks"

    def declare(self, exchanges: Exchanges) -> None:
        self._summary = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._first_rows = exchanges.add(Kind.SEND, "the first rows")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        measured = movement.measure(context, self._summary, partition)
        self.total_rows = measured.total
        wanted = [range(_HEAD_ROWS)] * context.size
        self.head = movement.fetch(context, self._first_rows, measured, wanted).read()
        return partition.then(self._kept(context, measured))

    def _kept(self, context: ExecutionContext, measured: movement.Measured) -> MemoryTable:
        table = context.load(measured.table, "a partition of the query's result", _REMEDY)
        # A rank without rows has only the planned schema; computed rows have the exact one.
        return table if table.height else MemoryTable(self.head.clear())


class Batches(Result):
    """Every rank is handed every batch as it is computed, in the table's order."""

    is_read_as_a_stream = True

    def __init__(self, source: Operator, batches: BatchQueue) -> None:
        super().__init__(source)
        self._batches = batches

    def describe(self) -> str:
        return "result on every rank, in batches"

    def declare(self, exchanges: Exchanges) -> None:
        self._early = exchanges.add(Kind.ALL_GATHER, "rank 0's batches, as they are computed")
        self._late = exchanges.add(Kind.ALL_GATHER, "the other ranks' rows")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        everyone = range(context.size)
        with context.sending(self._early, self._batches) as send:
            if context.is_root:
                context.stream(partition, lambda batch: send(batch, everyone))
                partition = partition.then(self.empty)
            else:
                partition = context.hold(partition)
        if not partition.on_root:
            for batch in context.batches(movement.replicate(context, self._late, partition)):
                self._batches.add(0, batch)
        refuse_misaligned(self.unaligned(), self._batches.heights.total())
        return partition.then(MemoryTable(pl.DataFrame()))
