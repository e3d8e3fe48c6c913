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
from polars_spmd.streaming.operators.statistics import KeyFacts
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import PORTIONS_PER_RANK, Share

# Grouping a row costs about as much as shuffling it three times.
_WORTH_IT = 1 / 3
# Up to this many groups, Polars reduces rows as they come instead of keeping them.
_FEW_GROUPS = 1 << 11
_HASHES = (1 << 32) - 1


def has_few_groups(keys: KeyFacts | None) -> bool:
    return keys is not None and keys.values <= _FEW_GROUPS


def reducing(step: KeyedStep, keys: KeyFacts | None) -> KeyedStep:
    """A step that keeps one row for each key, with what Polars holds for it."""
    return replace(step, copies=0 if has_few_groups(keys) else 2, reduces=True)


def in_parts(runtime: Runtime, share: Share, step: KeyedStep) -> Share:
    """On a GPU that has no room for the share: leaves a row for each key in each piece."""
    return runtime.in_parts(share, lambda rows: step.apply(rows, False))


def can_steal(runtime: Runtime, share: Share) -> bool:
    rows = share.estimated_rows / share.kept
    return share.unread is not None and rows >= runtime.settings.stealing_rows * runtime.size


class Shrinking:
    def __init__(self, operator: Operator, keys: Sequence[str], exchanges: Exchanges) -> None:
        self._dtypes = {name: operator.inputs[0].schema[name] for name in keys}
        self._width = row_bytes(operator.inputs[0].schema)
        self._in_place = InPlace(operator, keys)
        self._counts = exchanges.add_minor("group counts")
        self._stealing = None if operator.observes_order()[0] else Stealing(exchanges)

    def run(
        self, runtime: Runtime, share: Share, step: KeyedStep, keys: KeyFacts | None
    ) -> tuple[Share, bool]:
        """Collective. The share, and whether it has been through the step."""
        rows, size = share.estimated_rows, runtime.size
        groups = rows if keys is None else keys.values_among(rows, size) * size
        # Each run of the step leaves a row for each group, and reserves no memory.
        is_small = keys is None or groups * PORTIONS_PER_RANK <= rows * _WORTH_IT
        state = step.copies * share.most_rows * self._width / size
        fits = not step.copies or state <= 4 * runtime.settings.gather_bytes
        if self._stealing and is_small and fits and can_steal(runtime, share):
            partial = self._stealing.run(runtime, share, lambda f: step.apply(f, False), groups)
            runtime.recorder.note("reduced on each rank first")
            return partial.having_kept(share.kept), True
        # Were the rows of a hot key shuffled, one rank would get them all.
        has_hot_key = keys is not None and keys.hottest * size > 0.5
        is_large = rows >= runtime.settings.shrinking_rows * size
        if keys and is_large and groups > rows * _WORTH_IT and not has_hot_key:
            if len(self._dtypes) > 1 or share.kept < 1:  # Then the guess may be far off.
                share, groups = self._counted(runtime, share)
            if groups > share.estimated_rows * _WORTH_IT:
                runtime.recorder.note("too many groups to reduce first")
                return share, False
        runtime.recorder.note("reduced on each rank first")
        reduce = self._in_place.run if runtime.has_room(share) else in_parts
        return replace(reduce(runtime, share, step), estimated_rows=groups), True

    def _counted(self, runtime: Runtime, share: Share) -> tuple[Share, float]:
        share = runtime.hold(share)
        hashes = destination([*map(column, self._dtypes)], [*self._dtypes.values()], _HASHES)
        with runtime.on_cpu():
            own = runtime.collect(share.frame.select(pl.len(), groups=hashes.approx_n_unique()))
        rows, groups = map(sum, zip(*runtime.allgather(self._counts, own.row(0)), strict=True))
        return share.counted(rows), groups
