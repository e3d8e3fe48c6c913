"""Adds columns that depend on all rows with the same key, while the rows stay where they are.

Only what the new columns are computed from is shuffled, and only they come back. Each rank answers
in the order in which it was asked, so neither positions nor a sort are needed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination, evaluate, split
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, joined
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

# For each row of a batch, the rank that it was sent to.
_Ranks = npt.NDArray[np.unsignedinteger]
# Those, and how many rows went to each rank that got any.
_Sent = tuple[_Ranks, dict[int, int]]
# Up to this many ranks, a pass over the rows for each is faster than a sort.
_MOST_PASSES = 4


class RoundTrip:
    """The two exchanges of one such operator."""

    def __init__(self, exchanges: Exchanges, keys: str) -> None:
        self._out = exchanges.add(Kind.SHUFFLE, f"the columns that are read, by {keys}")
        self._back = exchanges.add(Kind.SEND, "the new columns, back to their rows")

    def run(
        self,
        context: ExecutionContext,
        partition: Partition,
        keys: TypedKeys,
        reads: Sequence[str],
        compute: Callable[[Partition], Partition],
        empty: pl.LazyFrame,
    ) -> Partition:
        """Collective. `compute` gives the new columns for some rows of `reads`, in their order.

        It is called only where there are such rows. `empty` has the schema of the result.
        """
        table = context.table(partition)
        asked = BatchStore(context.workspace)
        sent = self._ask(context, table.select(reads), keys, asked)
        spans = movement.spans_of([asked.heights[rank] for rank in range(context.size)])
        rows = Partition.of(asked.take(like=partition.frame), partition.estimated_rows)
        answers = context.table(compute(rows)) if spans[-1].stop else None
        del rows
        returned = BatchStore(context.workspace)
        with context.sending(self._back, returned) as send:
            for rank, span in enumerate(spans):
                for batch in context.batches(answers.slice(span)) if answers and span else ():
                    send(batch, [rank])
        del answers
        by_rank = {rank: returned.table(empty, [rank]) for rank in returned.heights}
        return partition.then(_merged(context, table, sent, by_rank).take(like=empty))

    def _ask(
        self,
        context: ExecutionContext,
        table: MaterializedTable,
        keys: TypedKeys,
        into: BatchStore,
    ) -> list[_Sent]:
        rank_of_row = destination(*typed_keys(keys), context.size)
        sent = []
        with context.sending(self._out, into) as send:
            for batch in context.batches(table):
                ranks = evaluate(batch, rank_of_row)
                counts: dict[int, int] = {}
                for rank, part in split(batch, ranks, context.size):
                    send(part, [rank])
                    counts[rank] = len(part)
                compact = ranks.to_numpy().astype(np.min_scalar_type(context.size))
                sent.append((compact, dict(sorted(counts.items()))))
        return sent


def _merged(
    context: ExecutionContext,
    table: MaterializedTable,
    sent: Sequence[_Sent],
    answers: dict[int, MaterializedTable],
) -> BatchStore:
    result = BatchStore(context.workspace)
    start, used = 0, dict.fromkeys(answers, 0)
    for ranks, counts in sent:
        context.check()
        parts = []
        for rank, count in counts.items():
            parts.append(answers[rank].slice(range(used[rank], used[rank] + count)).read())
            used[rank] += count
        added = joined(parts).rechunk()[pl.Series(_places(ranks, counts))]
        result.add(0, table.slice(range(start, start + len(ranks))).read().hstack(added))
        start += len(ranks)
    return result


def _places(ranks: _Ranks, counts: dict[int, int]) -> npt.NDArray[np.uint32]:
    """Where each row stands once all are grouped by rank, and otherwise kept in order."""
    places, start = np.zeros(len(ranks), np.uint32), 0
    if len(counts) > _MOST_PASSES:
        places[np.argsort(ranks, kind="stable")] = np.arange(len(ranks), dtype=np.uint32)
        return places
    for rank, count in counts.items():
        places[np.flatnonzero(ranks == rank)] = np.arange(start, start + count, dtype=np.uint32)
        start += count
    return places
