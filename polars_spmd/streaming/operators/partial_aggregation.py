"""Reduces each rank's rows before a shuffle, but only where that leaves far fewer of them."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination
from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange.stealing import Stealing
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.keyed_steps import InPlace, KeyedStep
from polars_spmd.streaming.operators.statistics import ColumnStatistics
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import PORTIONS_PER_RANK, Partition

# Grouping a row costs about as much as shuffling it three times.
_WORTH_IT = 1 / 3
# Up to this many groups, Polars reduces rows as they come instead of keeping them.
_FEW_GROUPS = 1 << 11
_HASHES = (1 << 32) - 1


def has_few_groups(keys: ColumnStatistics | None) -> bool:
    return keys is not None and keys.values <= _FEW_GROUPS


def reducing(step: KeyedStep, keys: ColumnStatistics | None) -> KeyedStep:
    """A step that keeps one row for each key, with what Polars holds for it."""
    return replace(step, copies=0 if has_few_groups(keys) else 2, reduces=True)


def in_parts(context: ExecutionContext, partition: Partition, step: KeyedStep) -> Partition:
    """On a GPU that has no room for the share: leaves a row for each key in each piece."""
    return context.in_parts(partition, lambda rows: step.apply(rows, False))


def can_steal(context: ExecutionContext, partition: Partition) -> bool:
    rows = partition.estimated_rows / partition.kept
    return partition.unread is not None and rows >= context.settings.stealing_rows * context.size


class PartialAggregation:
    def __init__(self, operator: Operator, keys: Sequence[str], exchanges: Exchanges) -> None:
        self._dtypes = {name: operator.inputs[0].schema[name] for name in keys}
        self._width = row_bytes(operator.inputs[0].schema)
        self._in_place = InPlace(operator, keys)
        self._counts = exchanges.add_minor("group counts")
        self._stealing = None if operator.observes_order()[0] else Stealing(exchanges)

    def run(
        self,
        context: ExecutionContext,
        partition: Partition,
        step: KeyedStep,
        keys: ColumnStatistics | None,
    ) -> tuple[Partition, bool]:
        """Collective. The share, and whether it has been through the step."""
        rows, size = partition.estimated_rows, context.size
        groups = rows if keys is None else keys.values_among(rows, size) * size
        # Each run of the step leaves a row for each group, and reserves no memory.
        is_small = keys is None or groups * PORTIONS_PER_RANK <= rows * _WORTH_IT
        state = step.copies * partition.most_rows * self._width / size
        fits = not step.copies or state <= 4 * context.settings.gather_bytes
        if self._stealing and is_small and fits and can_steal(context, partition):
            partial = self._stealing.run(context, partition, lambda f: step.apply(f, False), groups)
            context.recorder.note("reduced on each rank first")
            return partial.having_kept(partition.kept), True
        # Were the rows of a hot key shuffled, one rank would get them all.
        has_hot_key = keys is not None and keys.hottest * size > 0.5
        is_large = rows >= context.settings.partial_aggregation_rows * size
        if keys and is_large and groups > rows * _WORTH_IT and not has_hot_key:
            if len(self._dtypes) > 1 or partition.kept < 1:  # Then the guess may be far off.
                partition, groups = self._counted(context, partition)
            if groups > partition.estimated_rows * _WORTH_IT:
                context.recorder.note("too many groups to reduce first")
                return partition, False
        context.recorder.note("reduced on each rank first")
        reduce = self._in_place.run if context.has_room(partition) else in_parts
        return replace(reduce(context, partition, step), estimated_rows=groups), True

    def _counted(self, context: ExecutionContext, partition: Partition) -> tuple[Partition, float]:
        partition = context.hold(partition)
        hashes = destination([*map(column, self._dtypes)], [*self._dtypes.values()], _HASHES)
        with context.on_cpu():
            own = context.collect(partition.frame.select(pl.len(), groups=hashes.approx_n_unique()))
        rows, groups = map(sum, zip(*context.allgather(self._counts, own.row(0)), strict=True))
        return partition.counted(rows), groups
