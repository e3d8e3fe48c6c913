"""Expressions that read the rows before or after a row: `shift`, `rolling_*`, `cum_*`, fills."""

import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import AddsColumns, assigned, columns_of, named
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

# The last values after a stretch, given those before it; and the latter for each stretch.
_HandOn = Callable[[pl.DataFrame | None, range], pl.DataFrame]
_Carried = dict[range, pl.DataFrame | None]


def _moved(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance)


@dataclass(eq=False, repr=False)
class NearbyRows(AddsColumns):
    """Expressions that look at most `before` rows back and `after` rows ahead."""

    before: int
    after: int

    def describe(self) -> str:
        return f"with neighbouring rows {assigned(self.outputs)}"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")
        self._borders = exchanges.add(Kind.SEND, "rows across the borders between ranks")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        (partition,) = inputs
        table = movement.measure(context, self._counts, partition)
        read = table.select(sorted(columns_of(self.outputs.values())))
        stretches = Stretches(context, [table.table])
        widened = self._reach(context, read, stretches.spans)
        wanted = [widened(span) if span else span for span in table.spans]
        extended = movement.fetch(context, self._borders, read, wanted)
        start = table.spans[context.rank].start

        def with_values(span: range) -> pl.DataFrame:
            wide = widened(_moved(span, start)) if span else wanted[context.rank]
            loaded = context.load(extended.slice(_moved(wide, -wanted[context.rank].start)))
            # On Polars 1.44 `rolling_skew` panics without rows.
            nearby = loaded.rows if loaded.height else loaded.rows.clear(1)
            values = context.collect(nearby.lazy().select(named(self.outputs)))
            own = values.slice(start + span.start - wide.start, len(span))
            return table.table.slice(span).read().hstack(own)

        return table.partition.then(stretches.map(with_values))

    def _reach(
        self, context: ExecutionContext, table: movement.Measured, stretches: Sequence[range]
    ) -> Callable[[range], range]:
        """Collective: the function that widens some positions to all that their values depend on.

        It is asked about whole partitions, and about the `stretches` of this rank's.
        """
        return lambda span: range(max(0, span.start - self.before), span.stop + self.after)


class NearestValues(NearbyRows):
    """`interpolate` of one column, which looks as far as the next value on each side."""

    def declare(self, exchanges: Exchanges) -> None:
        self._ends = exchanges.add(Kind.ALL_GATHER, "where each rank's first and last value are")
        super().declare(exchanges)

    def _reach(
        self, context: ExecutionContext, table: movement.Measured, stretches: Sequence[range]
    ) -> Callable[[range], range]:
        own = []
        for span in stretches:
            present = table.table.slice(span).read().to_series().is_not_null().arg_true()
            start = table.spans[context.rank].start + span.start
            own += [start + present[0], start + present[-1]] if len(present) else []
        ends = context.allgather(self._ends, own[:1] + own[-1:])
        known = own + [at for each in ends for at in each]
        return lambda span: range(
            max((each for each in known if each < span.start), default=span.start),
            min((each + 1 for each in known if each >= span.stop), default=span.stop),
        )


@dataclass(eq=False, repr=False)
class Cumulative(AddsColumns):
    """Expressions of one column for which the last value so far stands for all earlier rows.

    Each rank puts the earlier ranks' last values in front of its own rows. With `in_turn`, a rank
    waits for the true value so far before it computes its own.
    """

    backward: bool
    in_turn: bool

    def describe(self) -> str:
        return f"running {assigned(self.outputs)}"

    def forms(self) -> list[pl.LazyFrame]:
        carries = map(self._carry, named(self.outputs))
        return [*super().forms(), self.inputs[0].empty.select(carries)]

    def declare(self, exchanges: Exchanges) -> None:
        kind = Kind.SEND if self.in_turn else Kind.ALL_GATHER
        self._carries = exchanges.add(kind, "the value that each rank hands on")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        operands = {name: min(expression.columns) for name, expression in self.outputs.items()}
        # Each output gets a copy of its column, since two can carry different values in it.
        copies = [column(operand).alias(name) for name, operand in operands.items()]
        outputs = {
            name: expression.with_columns_renamed({operands[name]: name})
            for name, expression in self.outputs.items()
        }
        running = named(outputs)
        last = [*map(self._carry, running)]
        table = context.table(inputs[0])
        stretches = Stretches(context, [table])
        read = table.select(sorted({*operands.values()}))

        def after(carried: pl.DataFrame | None, rows: pl.DataFrame) -> pl.LazyFrame:
            parts = [rows.select(copies)]
            if carried is not None and carried.height:
                parts.insert(len(parts) if self.backward else 0, carried)
            return pl.concat([each for each in parts if each.height] or parts).lazy()

        def hand_on(carried: pl.DataFrame | None, span: range) -> pl.DataFrame:
            return context.collect(after(carried, read.slice(span).read()).select(last))

        carry = self._carried_in_turn if self.in_turn else self._carried_at_once
        carried = carry(context, stretches.spans, hand_on)

        def with_values(span: range) -> pl.DataFrame:
            rows = table.slice(span).read()
            values = context.collect(after(carried[span], rows).select(running))
            return rows.hstack(values.head(len(rows)) if self.backward else values.tail(len(rows)))

        return inputs[0].then(stretches.map(with_values))

    def _carry(self, running: pl.Expr) -> pl.Expr:
        return running.drop_nulls().first() if self.backward else running.drop_nulls().last()

    def _carried_at_once(
        self, context: ExecutionContext, spans: Sequence[range], hand_on: _HandOn
    ) -> _Carried:
        own = pl.concat([hand_on(None, span) for span in spans])
        by_rank = context.allgather(self._carries, own)
        lasts, earlier = pl.concat(by_rank), sum(map(len, by_rank[: context.rank]))
        return {
            span: lasts.slice(at + 1) if self.backward else lasts.head(at)
            for at, span in enumerate(spans, earlier)
        }

    def _carried_in_turn(
        self, context: ExecutionContext, spans: Sequence[range], hand_on: _HandOn
    ) -> _Carried:
        step, ranks = -1 if self.backward else 1, range(context.size)
        arrived: queue.SimpleQueue[pl.DataFrame] = queue.SimpleQueue()
        carried: _Carried = {}
        with context.sending(self._carries, lambda _, frame: arrived.put(frame)) as send:
            value = None
            if context.rank - step in ranks:
                with context.recorder.waiting(self._carries):
                    value = context.next_message(arrived)
            for span in spans[::step]:
                carried[span] = value
                value = hand_on(value, span)
            if value is not None and context.rank + step in ranks:
                send(value, [context.rank + step])
        return carried
