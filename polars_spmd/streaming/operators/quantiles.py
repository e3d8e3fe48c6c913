"""The operator behind `median` and `quantile` of a whole table."""

import math
from dataclasses import InitVar, dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.common.schemas import Schema, frame_of, only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.selection import Selection
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE

# The exact value, in the column's type, is within any error that `approx_quantile` allows.
APPROXIMATE = "approximate"


@dataclass(frozen=True)
class Quantile:
    """One quantile of a column."""

    name: str
    fraction: float
    # Polars' `interpolation`, `APPROXIMATE`, or None for the median.
    method: Any

    def __str__(self) -> str:
        return str(self.of(column(self.name), self.fraction))

    def of(self, values: pl.Expr, fraction: float) -> pl.Expr:
        if self.method == APPROXIMATE:
            return (
                values.drop_nulls()
                .sort()
                .get(
                    ((values.count().cast(pl.Int64) - 1) * fraction + 0.5).floor().cast(pl.Int64),
                    null_on_oob=True,
                )
            )
        return values.median() if self.method is None else values.quantile(fraction, self.method)

    def position(self, count: int) -> float:
        """Where it lies among so many sorted values."""
        if self.method == "equiprobable":
            return max(0, math.ceil(count * self.fraction) - 1)
        return (count - 1) * self.fraction


@dataclass(eq=False, repr=False)
class Quantiles(Operator):
    """One row of exact quantiles. Polars interpolates between the two values that lie at each."""

    source: InitVar[Operator]
    outputs: dict[str, Quantile]
    schema: Schema

    def __post_init__(self, source: Operator) -> None:
        super().__init__([source], self.schema)
        self.bounded = True

    def describe(self) -> str:
        return f"select {listed(self.outputs, show=lambda name: f'{name} = {self.outputs[name]}')}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        outputs = self.outputs.items()
        return frames[0].select(q.of(column(q.name), q.fraction).alias(name) for name, q in outputs)

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "how many values each column has")
        self._selection = Selection(exchanges)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table, schema = context.table(inputs[0]), self.inputs[0].schema
        any_type = {q.name for q in self.outputs.values() if q.method == APPROXIMATE}
        own = _counts(context, table, schema, any_type)
        totals = np.sum(context.allgather(self._counts, own), axis=0)
        counts = dict(zip(schema, totals.tolist(), strict=True))
        positions = {q: q.position(counts[q.name]) for q in self.outputs.values() if counts[q.name]}
        pairs = {q: (math.floor(at), math.ceil(at)) for q, at in positions.items()}
        wanted = list(dict.fromkeys((q.name, pair) for q, pair in pairs.items()))
        found = self._selection.run(context, table, counts, wanted)
        if not context.is_root:
            return Partition(self.empty, 1, SINGLE)
        neighbours, values = [], []
        for name, q in self.outputs.items():
            if q in pairs:
                low, high = pairs[q]
                neighbours.append(found[q.name, low].alias(name).append(found[q.name, high]))
            else:
                neighbours.append(pl.Series(name, dtype=schema[q.name]).clear(2))
            values.append(q.of(column(name), positions.get(q, 0) % 1))
        row = frame_of(neighbours).rechunk().lazy().select(values).collect(engine="in-memory")
        return Partition.of(MemoryTable(row), 1, SINGLE)

    def estimate_rows(self, *input_rows: float) -> float:
        return 1

    def narrow(self, needed: set[str]) -> list[set[str]]:
        self.outputs = {name: each for name, each in self.outputs.items() if name in needed}
        self.schema = only(self.schema, self.outputs)
        return [self.inputs[0].at_least_one(each.name for each in self.outputs.values())]

    def observes_order(self) -> list[bool]:
        return [False]


def _counts(
    context: ExecutionContext, table: MaterializedTable, schema: Schema, any_type: set[str]
) -> list[int]:
    """Values that have no quantiles, such as strings, count as nulls: Polars treats both alike."""
    counts = dict.fromkeys(schema, 0)
    ordered = [n for n, t in schema.items() if t.is_numeric() or t.is_temporal() or t == pl.Boolean]
    for batch in context.whole_or_batches(table):
        for name in any_type.union(ordered):
            counts[name] += batch.get_column(name).count()
    return list(counts.values())
