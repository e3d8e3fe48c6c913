"""Adds columns that depend on all rows with the same key, while the rows stay where they are.

Only what the new columns are computed from is shuffled, and only they come back. Each rank answers
in the order in which it was asked, so neither positions nor a sort are needed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination, evaluate
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import joined
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

# For each row of a batch, the rank that it was sent to.
_Ranks = npt.NDArray[np.unsignedinteger]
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
        rank_of_row = destination(*typed_keys(keys), context.size)
        sent: list[_Ranks] = []

        def ranks_of(batch: pl.DataFrame) -> pl.Series:
            ranks = evaluate(batch, rank_of_row)
            sent.append(ranks.to_numpy().astype(np.min_scalar_type(context.size)))
            return ranks

        read = Partition.of(table.select(reads), partition.estimated_rows)
        rows = movement.route(context, self._out, read, ranks_of, in_order=True, into=asked)
        spans = movement.spans_of([asked.heights[rank] for rank in range(context.size)])
        answers = context.table(compute(rows)) if spans[-1].stop else None
        del rows
        returned = BatchStore(context.workspace)
        with context.sending(self._back, returned) as send:
            for rank, span in enumerate(spans):
                for batch in context.batches(answers.slice(span)) if answers and span else ():
                    send(batch, [rank])
        del answers
        by_rank = {rank: returned.table(empty, [rank]) for rank in returned.heights}
        result = BatchStore(context.workspace)
        start, used = 0, dict.fromkeys(by_rank, 0)
        for ranks in sent:
            context.check()
            places, counts = _places(ranks, context.size)
            parts = []
            for rank, count in enumerate(counts):
                if count:
                    parts.append(by_rank[rank].slice(range(used[rank], used[rank] + count)).read())
                    used[rank] += count
            added = joined(parts).rechunk()[pl.Series(places)]
            result.add(0, table.slice(range(start, start + len(ranks))).read().hstack(added))
            start += len(ranks)
        return partition.then(result.take(like=empty))


def _places(ranks: _Ranks, size: int) -> tuple[npt.NDArray[np.uint32], list[int]]:
    """Where each row stands once all are stably grouped by rank, and how many each rank has."""
    places, counts = np.zeros(len(ranks), np.uint32), list[int]()
    if size > _MOST_PASSES:
        places[np.argsort(ranks, kind="stable")] = np.arange(len(ranks), dtype=np.uint32)
        return places, np.bincount(ranks).tolist()
    for rank in range(size):
        own, start = np.flatnonzero(ranks == rank), sum(counts)
        places[own] = np.arange(start, start + len(own), dtype=np.uint32)
        counts.append(len(own))
    return places, counts
