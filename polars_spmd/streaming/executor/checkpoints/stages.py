"""Saves the tables that a running plan holds anyway, where that costs far less than making them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from polars_spmd.common.graph import count_readers
from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Distribution, OnRootRank, Replicated
from polars_spmd.streaming.executor.checkpoints.pieces import PAYOFF, PieceStore
from polars_spmd.streaming.executor.checkpoints.tables import write_table
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition

# Less work than this is never worth a file. A scan needs more, since a first read is often slow.
_LEAST_SECONDS, _LEAST_SECONDS_OF_SCAN = 0.25, 2.0
# A result up to this size is always saved, so that later queries get the very same rows.
_SMALL_RESULT = 1 << 20


@dataclass
class TablesToSave:
    """The same on all ranks."""

    # By operator, the key of its output; and by result, that of its input.
    keys: Mapping[Operator, str]
    result_keys: Mapping[Operator, str]
    scans: Collection[Operator]
    # Beside a commit, a result cannot be computed again.
    has_commit: bool
    attempt: str


class StageCheckpoints:
    """Times the stages, and is offered their tables. All methods but `timed` are collective."""

    def __init__(
        self,
        context: ExecutionContext,
        store: PieceStore,
        tables: TablesToSave,
        operators: Sequence[Operator],
        exchanges: Exchanges,
    ) -> None:
        self._context, self._store, self._tables = context, store, tables
        self._readers = count_readers(operators)
        self._votes = {
            (operator, position): exchanges.add_minor("whether to save a table")
            for operator in operators
            for position in ("output", "result", *range(len(operator.inputs)))
        }
        # Of each operator and those under it: the time that a new run would have to spend again.
        self._unsaved: defaultdict[Operator, float] = defaultdict(float)
        self._thread = threading.local()

    def timed(self, operator: Operator, run: Callable[[], None]) -> Callable[[], None]:
        def timed_run() -> None:
            self._thread.began = self._clock()
            run()
            self._count_time(operator)

        return timed_run

    def _clock(self) -> float:
        """It stands still for the work that UDFs have saved."""
        return time.monotonic() - self._store.saved_seconds

    def _count_time(self, operator: Operator) -> None:
        began, self._thread.began = self._thread.began, self._clock()
        self._unsaved[operator] += self._thread.began - began

    def _seconds(self, operator: Operator, source: Operator) -> float:
        self._count_time(operator)
        return sum(self._unsaved[each] for each in {operator, source})

    def _pays(self, source: Operator, seconds: float, cost: float) -> bool:
        least = _LEAST_SECONDS_OF_SCAN if source in self._tables.scans else _LEAST_SECONDS
        return seconds >= max(least, PAYOFF * cost)

    def before_result(self, result: Operator, partition: Partition) -> Partition:
        """Returns the result's input, which it may have computed."""
        if (key := self._tables.result_keys.get(result)) is None:
            return partition
        context, source = self._context, result.inputs[0]
        if context.is_root or not partition.on_root:
            partition = context.hold(partition)
        self._offer(result, "result", source, key, partition, partition.table)
        return partition

    def after_exchange(
        self,
        operator: Operator,
        position: int,
        distribution: Distribution,
        moved: Partition,
        *,
        is_intact: bool,
    ) -> Partition:
        """`is_intact` says whether all rows of that input have gone into the exchange.

        Returns `moved`, which it may have computed.
        """
        source = operator.inputs[position]
        key = self._tables.keys.get(source)
        keeps_order = not source.ordered or isinstance(distribution, OnRootRank | Replicated)
        is_offered_elsewhere = self._readers[source] > 1 or operator in self._tables.result_keys
        if key and keeps_order and not is_offered_elsewhere and not moved.positions:
            if is_intact and moved.table is None:  # A sort leaves its last step to Polars.
                size = moved.estimated_rows * row_bytes(source.schema) / self._context.size
                pays = self._pays(
                    source, self._seconds(operator, source), self._store.seconds_for(size)
                )
                moved = self._context.hold(moved) if pays else moved
            self._offer(operator, position, source, key, moved, moved.table if is_intact else None)
        return moved

    def after_stage(self, operator: Operator, output: Partition, *, is_intact: bool) -> None:
        self._unsaved[operator] += sum(self._unsaved[e] / self._readers[e] for e in operator.inputs)
        key = self._tables.keys.get(operator)
        if key and is_intact and self._readers[operator] > 1:
            self._offer(operator, "output", operator, key, output, output.table)

    def _offer(
        self,
        operator: Operator,
        place: str | int,
        source: Operator,
        key: str,
        partition: Partition,
        table: MaterializedTable | None,
    ) -> None:
        """`table` has this rank's rows of `source`, unless it is `None`."""
        context, store, vote = self._context, self._store, self._votes[operator, place]
        if partition.on_root and not context.is_root:
            table = MemoryTable(context.collect(source.empty))
        elif table is not None and partition.is_replicated:
            table = table.slice(movement.even_spans(table.height, context.size)[context.rank])
        seconds = self._seconds(operator, source)
        own = table and (table.height, table.bytes, seconds, store.seconds_for(table.bytes))
        if not all(by_rank := context.allgather(vote, own)) or table is None:
            return
        heights, sizes, times, costs = zip(*by_rank, strict=True)
        is_needed = place == "result" and (self._tables.has_commit or sum(sizes) <= _SMALL_RESULT)
        if is_needed or self._pays(source, max(times), max(costs)):
            attempt = f"{self._tables.attempt}{vote.index:x}"
            write_table(context, store, key, attempt, table, movement.spans_of(heights))
            if context.is_root and not any(heights):
                store.write(key, range(0), f"{attempt}_0", table.read())
            context.recorder.note("saved a checkpoint")
            self._unsaved[operator] = self._unsaved[source] = 0.0
            self._thread.began = self._clock()
