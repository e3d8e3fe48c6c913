"""Expressions that read the rows before or after a row: `shift`, `rolling_*`, `cum_*`, fills."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.streaming import movement
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.memory.stretches import Stretches
from polars_spmd.streaming.operators.base import (
    AddsColumns,
    Operator,
    Run,
    assigned,
    columns_of,
    named,
)
from polars_spmd.streaming.runtime import Runtime, stored
from polars_spmd.streaming.schemas import Schema
from polars_spmd.streaming.share import Share

# Gives the function that widens some positions to all those that their values depend on. It is
# asked about whole shares, and about the stretches of this rank's.
_Reach = Callable[[Runtime, movement.Measured, Sequence[range]], Callable[[range], range]]


def _moved(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance)


class NearbyRows(AddsColumns):
    """Expressions that look at most `before` rows back and `after` rows ahead."""

    def __init__(
        self,
        source: Operator,
        outputs: dict[str, Expression],
        dtypes: Schema,
        before: int,
        after: int,
    ) -> None:
        super().__init__([source], outputs, dtypes)
        self._before, self._after = before, after

    def describe(self) -> str:
        return f"with neighbouring rows {assigned(self.outputs)}"

    def lower(self, exchanges: Exchanges) -> Run:
        counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        reach = self._lower_reach(exchanges)
        borders = exchanges.add(Kind.SEND, "rows across the borders between ranks")
        operands = sorted(columns_of(self.outputs.values()))

        def run(runtime: Runtime, share: Share) -> Share:
            table = movement.measure(runtime, counts, share)
            read = table.select(operands)
            stretches = Stretches(runtime, [table.table])
            widened = reach(runtime, read, stretches.spans)
            wanted = [widened(span) if span else span for span in table.spans]
            extended = movement.fetch(runtime, borders, read, wanted)
            start = table.spans[runtime.rank].start

            def with_values(span: range) -> pl.DataFrame:
                wide = widened(_moved(span, start)) if span else wanted[runtime.rank]
                nearby = runtime.load(extended.slice(_moved(wide, -wanted[runtime.rank].start)))
                values = runtime.collect(nearby.lazy().select(named(self.outputs)))
                own = values.slice(start + span.start - wide.start, len(span))
                return table.table.slice(span).read().hstack(own)

            return stored(table.share, stretches.map(with_values))

        return run

    def _lower_reach(self, exchanges: Exchanges) -> _Reach:
        def widened(span: range) -> range:
            return range(max(0, span.start - self._before), span.stop + self._after)

        return lambda runtime, table, stretches: widened


class NearestValues(NearbyRows):
    """`interpolate` of one column, which looks as far as the next value on each side."""

    def _lower_reach(self, exchanges: Exchanges) -> _Reach:
        ends = exchanges.add(Kind.ALL_GATHER, "where each rank's first and last value are")

        def reach(
            runtime: Runtime, table: movement.Measured, stretches: Sequence[range]
        ) -> Callable[[range], range]:
            own = []
            for span in stretches:
                present = table.table.slice(span).read().to_series().is_not_null().arg_true()
                start = table.spans[runtime.rank].start + span.start
                own += [start + present[0], start + present[-1]] if len(present) else []
            known = own + [
                at for each in runtime.allgather(ends, own[:1] + own[-1:]) for at in each
            ]
            return lambda span: range(
                max((each for each in known if each < span.start), default=span.start),
                min((each + 1 for each in known if each >= span.stop), default=span.stop),
            )

        return reach


class Running(AddsColumns):
    """Expressions of one column for which the last value so far stands for all earlier rows.

    Each rank puts the earlier ranks' last values in front of its own rows.
    """

    def __init__(
        self, source: Operator, outputs: dict[str, Expression], dtypes: Schema, *, backward: bool
    ) -> None:
        super().__init__([source], outputs, dtypes)
        self._backward = backward

    def describe(self) -> str:
        return f"running {assigned(self.outputs)}"

    def forms(self) -> list[pl.LazyFrame]:
        carries = (self._carry(min(e.columns), e.polars).alias(n) for n, e in self.outputs.items())
        return [*super().forms(), self.inputs[0].empty.select(carries)]

    def lower(self, exchanges: Exchanges) -> Run:
        carries = exchanges.add(Kind.ALL_GATHER, "the value that each rank hands on")
        operands = {name: min(expression.columns) for name, expression in self.outputs.items()}
        # Each output gets a copy of its column, since two can carry different values in it.
        copies = [column(operand).alias(name) for name, operand in operands.items()]
        outputs = {
            name: expression.with_columns_renamed({operands[name]: name})
            for name, expression in self.outputs.items()
        }
        running = named(outputs)
        last = [self._carry(name, each) for name, each in zip(outputs, running, strict=True)]

        def run(runtime: Runtime, share: Share) -> Share:
            table = runtime.table(share)
            stretches, read = (
                Stretches(runtime, [table]),
                table.select(sorted({*operands.values()})),
            )
            own = [
                runtime.collect(read.slice(span).read().lazy().select(copies).select(last))
                for span in stretches.spans
            ]
            by_rank = runtime.allgather(carries, pl.concat(own))
            carried, earlier = pl.concat(by_rank), sum(map(len, by_rank[: runtime.rank]))

            def with_values(span: range) -> pl.DataFrame:
                rows, at = table.slice(span).read(), earlier + stretches.spans.index(span)
                before = carried.head(0 if self._backward else at)
                after = carried.slice(at + 1, None if self._backward else 0)
                parts = [before, rows.select(copies), after]
                whole = pl.concat([each for each in parts if each.height] or [parts[1]])
                values = runtime.collect(whole.lazy().select(running))
                return rows.hstack(values.slice(len(before), len(rows)))

            return stored(share, stretches.map(with_values))

        return run

    def _carry(self, name: str, running: pl.Expr) -> pl.Expr:
        return running.drop_nulls().first() if self._backward else running.drop_nulls().last()


class FromFirstValue(Running):
    """Parsing dates without a format, which Polars infers from the table's first value."""

    def _carry(self, name: str, running: pl.Expr) -> pl.Expr:
        return pl.col(name).drop_nulls().first()
