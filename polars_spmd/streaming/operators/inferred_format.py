"""The operator that parses dates and times whose format Polars has to infer."""

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import AddsColumns, assigned
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

# No format reads both of a pair.
_DATES = ("2000-01-31", "31-01-2000")
_TIMES = ("10:20", "10:20:30")


class InferredFormat(AddsColumns):
    """Polars infers the format from the table's first usable value.

    Each rank puts that value in front of its own rows.
    """

    runs_on_root_as_is = not IS_POLARS_1  # See `_parsed`.

    def describe(self) -> str:
        return f"in the format of the first usable value {assigned(self.outputs)}"

    def declare(self, exchanges: Exchanges) -> None:
        self._firsts = exchanges.add(Kind.ALL_GATHER, "each rank's first usable value")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        stretches = Stretches(context, [table])

        def first_usable(name: str) -> str | None:
            read = table.select([*self.outputs[name].columns])
            samples = _TIMES if self.schema[name] == pl.Time else _DATES
            for span in stretches.spans:
                values = read.slice(span).read().to_series().drop_nulls()
                found = _first_usable(context, self.outputs[name], values, samples)
                if found is not None:
                    return found
            return None

        with context.on_cpu():
            own = {name: first_usable(name) for name in self.outputs}
        by_rank = context.allgather(self._firsts, own)

        def parsed(name: str, rows: pl.DataFrame) -> pl.Series:
            values = rows.get_column(min(self.outputs[name].columns))
            front = [each[name] for each in by_rank if each[name] is not None][:1]
            if front:
                values = pl.concat([pl.Series(values.name, front), values])
            return _parsed(context, self.outputs[name], values).slice(len(front)).alias(name)

        def with_values(span: range) -> pl.DataFrame:
            rows = table.slice(span).read()
            return rows.hstack([parsed(name, rows) for name in self.outputs])

        return inputs[0].then(stretches.map(with_values))


def _parsed(context: ExecutionContext, call: Expression, values: pl.Series) -> pl.Series:
    query = values.alias(min(call.columns)).to_frame().lazy().select(call.polars)
    if IS_POLARS_1 and not context.on_gpu:
        # Its streaming engine tries only the first value of each batch.
        return query.collect(engine="in-memory").to_series()
    return context.collect(query).to_series()


def _first_usable(
    context: ExecutionContext, call: Expression, values: pl.Series, samples: tuple[str, ...]
) -> str | None:
    """The first value that settles the format, which shows in how a later sample is read."""
    dtype, options = call.options
    function = {"StringExpr": {"Strptime": [dtype, {**options, "strict": False}]}}
    lenient = Expression({"Function": {**call.fields, "function": function}})

    def samples_after(front: pl.Series) -> list[object] | None:
        columns = (pl.concat([front, pl.Series(front.name, [each])]) for each in samples)
        try:
            return [_parsed(context, lenient, each).to_physical()[-1] for each in columns]
        except pl.exceptions.ComputeError:  # Then the whole table fails on the same value.
            return None

    def settles(front: pl.Series) -> bool:
        return samples_after(front) != alone

    if values.is_empty() or values.dtype != pl.String:
        return None
    alone = samples_after(values.clear())
    if settles(values.head(1)):
        return str(values[0])
    values = values.unique(maintain_order=True)
    if not settles(values):
        return None
    while len(values) > 1:
        half = len(values) // 2
        values = values.head(half) if settles(values.head(half)) else values.slice(half)
    return str(values[0])
