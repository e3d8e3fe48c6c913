"""Keeps a key that holds much of a join's rows from sending all of them to one rank.

While a side is shuffled, each rank counts a sample of its keys, and sends the rows of those
that prove hot to all ranks in turn. Afterwards every rank gets the other side's rows for them.
"""

from collections.abc import Sequence

import polars as pl

from polars_spmd.collectives.serialization.partitioning import evaluate, hash_keys
from polars_spmd.streaming.dsl.array_joins import join_frames
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.join.logical import DRIVING_SIDES, LEFT, RIGHT, LogicalJoin
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys, typed_keys

_SAMPLE_ROWS = 512
_LEAST_SIGHTINGS = 8
# A key is hot once it would add this much of a mean partition to the rank that it belongs to.
_OVERLOAD = 0.1


def _typed(keys: TypedKeys) -> list[pl.Expr]:
    """The keys under names and in types that are the same for both sides."""
    return [value.alias(helper_name(f"hot_{at}")) for at, value in enumerate(typed_keys(keys)[0])]


class SkewPartitioner:
    """Chooses the ranks for one side's batches, and remembers the hot keys that it spreads."""

    def __init__(
        self, context: ExecutionContext, partition: Partition, keys: TypedKeys, home: pl.Expr
    ) -> None:
        """`home` gives the rank that a row belongs to."""
        self._size = context.size
        self._least_rows = context.settings.hot_key_rows
        self._expected_rows = partition.estimated_rows / context.size
        self._keys = _typed(keys)
        self._hash = hash_keys(*typed_keys(keys)).alias("hash")
        self._home = home
        self._rows_seen = 0
        self._counts = pl.DataFrame(schema={"hash": pl.UInt32, "rows": pl.Float64})
        self._hot = pl.Series(dtype=pl.UInt32)
        self._spread: list[pl.DataFrame] = []

    @property
    def spread_keys(self) -> pl.DataFrame | None:
        return _merged(self._spread)

    def __call__(self, batch: pl.DataFrame) -> pl.Series:
        self._count(batch)
        if self._hot.is_empty():
            return evaluate(batch, self._home)
        is_hot = evaluate(batch, self._hash.is_in(self._hot.implode()))
        if is_hot.any():
            # By value, because a cold key can have the hash of a hot one.
            self._spread.append(batch.select(self._keys).filter(is_hot).unique())
        in_turn = (is_hot.cum_sum() + self._rows_seen % self._size) % self._size
        return evaluate(batch, pl.when(is_hot).then(in_turn).otherwise(self._home))

    def _count(self, batch: pl.DataFrame) -> None:
        self._rows_seen += len(batch)
        if self._rows_seen < self._least_rows or batch.is_empty():
            return
        sample = batch.sample(min(len(batch), _SAMPLE_ROWS), seed=0)
        counts = sample.select(self._hash).to_series().value_counts(name="rows")
        counts = counts.filter(pl.col("rows") >= min(_LEAST_SIGHTINGS, self._least_rows))
        if counts.is_empty():
            return
        counts = counts.with_columns(pl.col("rows") * (len(batch) / len(sample)))
        self._counts = pl.concat([self._counts, counts]).group_by("hash").sum()
        # Every rank sends the key's home this many rows before it finds the key hot.
        enough = _OVERLOAD * max(self._expected_rows, self._rows_seen) / self._size
        self._hot = self._counts.filter(pl.col("rows") >= max(enough, self._least_rows))["hash"]


class SkewedKeys:
    """The second half of a skew join: copies the other side's rows for hot keys to all ranks."""

    def __init__(self, join: LogicalJoin, exchanges: Exchanges) -> None:
        # Not the join itself, which refers to this object.
        self._how, self._nulls_equal = join.how, join.nulls_equal
        self._keys = [*map(join.typed_keys, (LEFT, RIGHT))]
        self._hot = exchanges.add_minor("hot keys")
        self._partners = [exchanges.add_minor("hot keys") for _ in (LEFT, RIGHT)]

    def replicate_partners(
        self, context: ExecutionContext, sides: list[Partition], spread: list[pl.DataFrame | None]
    ) -> list[Partition]:
        """Collective, after the shuffle: give the rows that were spread their partners."""
        left, right = map(_merged, zip(*context.allgather(self._hot, spread), strict=True))
        if left is None and right is None:
            return sides
        context.recorder.note("hot keys spread")
        if self._how in ("semi", "anti"):
            left, right = _merged([left, right]), None
        elif left is not None and right is not None:
            # The rows of a key that is hot on both sides may be copied on one side only.
            only_right = join_frames(
                right.lazy(), left.lazy(), on=left.columns, how="anti", nulls_equal=True
            )
            right = only_right.collect(engine="in-memory")
        sides = [*map(context.hold, sides)]  # Each is read more than once.
        result = [partition.without_keys() for partition in sides]
        for side, hot in ((RIGHT, left), (LEFT, right)):
            if hot is not None:
                result[side] = result[side].then(self._copied(context, sides, side, hot.lazy()))
        return result

    def _copied(
        self, context: ExecutionContext, sides: Sequence[Partition], side: int, hot: pl.LazyFrame
    ) -> pl.LazyFrame:
        """One side, with all its rows for the hot keys on every rank that has a use for them."""
        partition, keys, names = sides[side], self._keys, hot.collect_schema().names()

        def matching(rows: pl.LazyFrame, others: pl.LazyFrame, at: int, how: str) -> pl.LazyFrame:
            on = typed_keys(keys[at])[0]
            return join_frames(
                rows, others, left_on=on, right_on=names, how=how, nulls_equal=self._nulls_equal
            )

        own = matching(partition.frame, hot, side, "semi")
        if self._how in ("semi", "anti"):
            by = [column(name) for name, _ in keys[side]]
            own = own.unique(by)
        copies = movement.replicate(context, self._partners[side], partition.then(own)).lazy()
        if self._how != "inner" and side in (DRIVING_SIDES[self._how] or (LEFT, RIGHT)):
            # On a rank without a partner for it, a copy would come out as an unmatched row.
            present = matching(sides[1 - side].frame, hot, 1 - side, "semi")
            copies = matching(copies, present.select(_typed(keys[1 - side])), side, "semi")
        return pl.concat([matching(partition.frame, hot, side, "anti"), copies])


def _merged(frames: Sequence[pl.DataFrame | None]) -> pl.DataFrame | None:
    present = [frame for frame in frames if frame is not None]
    return pl.concat(present).unique() if present else None
