"""The operators behind `repartition`: rows go to ranks by hash, by number, or in equal parts."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import (
    SINGLE,
    KeyLayout,
    Partitioning,
    typed_keys,
)


class Repartition(Operator):
    """Moves rows, and changes none. Those that meet on a rank keep their order."""

    runs_on_root_as_is = False
    places_rows = True

    def __init__(self, source: Operator, keys: Sequence[str] = (), label: str = "") -> None:
        """`label` shows the `keys` as the user wrote them."""
        super().__init__([source], source.schema)
        self.bounded = False
        self._keys, self._label = list(keys), label

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].select(map(column, self.schema))

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.schema = only(self.schema, self.at_least_one(needed))
        return [{*self.schema, *self._keys}]

    def cheapest_column(self) -> str:
        return next((each for each in self._keys if each in self.schema), super().cheapest_column())

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return inputs_do[0]

    def observes_order(self) -> list[bool]:
        return [self.ordered]

    def _routed(
        self,
        context: ExecutionContext,
        partition: Partition,
        ranks: pl.Expr | Callable[[pl.DataFrame], pl.Series],
    ) -> Partition:
        names = [*self.schema]
        return movement.route(
            context, self._rows, partition, ranks, in_order=self.ordered, columns=names
        )

    def declare(self, exchanges: Exchanges) -> None:
        self._rows = exchanges.add(Kind.SHUFFLE, f"rows {self._label}")

    def describe(self) -> str:
        return f"repartition {self._label}"


class HashRepartition(Repartition):
    """Rows go where a shuffle for a join or a group-by on the keys would send them."""

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        keys = [(name, self.inputs[0].schema[name]) for name in self._keys]
        by_hash = KeyLayout(tuple(range(len(keys))))
        if context.size == 1 or partition.partitioning.layout(keys) == by_hash:
            context.recorder.note("in place")
            moved = partition.then(self.apply(partition.frame))
        else:
            moved = self._routed(context, partition, destination(*typed_keys(keys), context.size))
        partitioning = Partitioning.by(keys).renamed({name: name for name in self.schema})
        return moved.replace(partitioning=partitioning if context.size > 1 else SINGLE)

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(0, predicate)]


class RankRepartition(Repartition):
    """Rows go to the ranks that their one key names."""

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        def ranks_of(batch: pl.DataFrame) -> pl.Series:
            wanted = batch.get_column(self._keys[0])
            ranks = wanted.cast(pl.UInt32, strict=False)
            if (is_wrong := (ranks >= context.size).fill_null(True)).any():
                rank = wanted.filter(is_wrong)[0]
                raise SPMDError(
                    f"repartition's `to` gives {'null' if rank is None else rank} for a row, but "
                    f"the ranks are 0 to {context.size - 1}; bring it into that range, as with "
                    "`% engine.size` and fill_null"
                )
            return ranks

        moved = self._routed(context, inputs[0], ranks_of)
        return moved if context.size > 1 else moved.replace(partitioning=SINGLE)


class EvenRepartition(Repartition):
    """The ranks' row counts differ by at most one. Only rows whose rank changes travel."""

    def describe(self) -> str:
        return f"repartition evenly: {listed(self.schema)}"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._rows = exchanges.add(Kind.SEND, "rows whose rank changes")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        if context.size == 1:
            return inputs[0]
        measured = movement.measure(context, self._counts, inputs[0])
        return movement.spread(context, self._rows, measured)
