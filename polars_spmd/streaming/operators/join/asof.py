"""`join_asof`, whose result has the rows of its left side, in their order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.schemas import Schema, empty_frame, only, schema_of
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.exchange.distribution import HashPartitioned, Strategies
from polars_spmd.streaming.exchange.round_trip import RoundTrip
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT, SIDE_NAMES, JoinKey
from polars_spmd.streaming.operators.keyed_steps import in_row_order
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import TypedKeys

# A rank with no more left rows than this names their keys, since their range may span everything.
_FEW_KEYS = 4096
_CANDIDATES = "the right side of join_asof between two left rows that are worked on together"


@dataclass(eq=False, repr=False)
class AsOfJoin(Operator):
    """With `by`, it shuffles by those keys. Without, each rank gets the right rows near its own."""

    inputs: list[Operator]
    schema: Schema
    step: Callable[[pl.LazyFrame, pl.LazyFrame], pl.LazyFrame]
    on: tuple[Expression, Expression]
    by: Sequence[JoinKey]
    checked: bool
    suffix: str

    def __post_init__(self) -> None:
        super().__init__(self.inputs, self.schema)

    def describe(self) -> str:
        by = f" by {listed(key.names[LEFT] for key in self.by)}" if self.by else ""
        return f"as-of join on {self.on[LEFT]}{by}"

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return self.step(*frames)

    def estimate_rows(self, *input_rows: float) -> float:
        return input_rows[LEFT]

    def narrow(self, needed: set[str]) -> list[set[str]]:
        left, right = (source.schema for source in self.inputs)
        read = [{*self.on[at].columns, *(key.names[at] for key in self.by)} for at in (LEFT, RIGHT)]
        read[RIGHT] |= {n for n in right if (n + self.suffix if n in left else n) in needed}
        # A left column that gives a right one its suffix has to stay for that.
        read[LEFT] |= left.keys() & (needed | read[RIGHT])
        sides = (only(schema, names) for schema, names in zip((left, right), read, strict=True))
        self.schema = schema_of(self.step(*(empty_frame(side).lazy() for side in sides)))
        return read

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        return [(LEFT, predicate)] if predicate.columns <= self.inputs[LEFT].schema.keys() else []

    def _by_keys(self, side: int) -> TypedKeys:
        return [(key.names[side], key.dtype) for key in self.by]

    @property
    def _added(self) -> list[str]:
        return [name for name in self.schema if name not in self.inputs[LEFT].schema]

    def strategies(self) -> Strategies:
        if not self.by or (self.ordered and not self._added):
            return {}
        left, right = (
            HashPartitioned(f"{SIDE_NAMES[side]} side by key", self._by_keys(side), in_order=True)
            for side in (LEFT, RIGHT)
        )
        # Where their order matters the left rows stay, and only what is read makes a round trip.
        return {"partitioned": [None if self.ordered else left, right]}

    def declare(self, exchanges: Exchanges) -> None:
        if not self.by:
            self._bounds = exchanges.add(Kind.ALL_GATHER, "each rank's range of keys")
            self._candidates = exchanges.add(Kind.SEND, "right rows in and next to that range")
        elif self.ordered and self._added:
            self._round_trip = RoundTrip(exchanges, "key")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        left, right = inputs
        if not self.by:
            return self._by_range(context, left, right)
        by = [*map(self._by_keys, (LEFT, RIGHT))]
        if not self.ordered:
            joined = in_row_order(context, self.apply, inputs, by, copies=2)
            return joined.as_table(left.estimated_rows)
        if not self._added:
            return left

        def answer(rows: Partition) -> Partition:
            joined = in_row_order(context, self.apply, [rows, right], by, copies=2)
            return joined.then(joined.frame.select(map(column, self._added)))

        # With the columns that give those of the right side their suffix.
        reads = {*self.on[LEFT].columns, *dict(by[LEFT]), *self.inputs[RIGHT].schema}
        sent = list(only(self.inputs[LEFT].schema, reads))
        return self._round_trip.run(context, left, by[LEFT], sent, answer, self.empty)

    def _by_range(self, context: ExecutionContext, left: Partition, right: Partition) -> Partition:
        tables = [context.table(left), context.table(right)]
        keys = [self._keys(context, tables[side], side) for side in (LEFT, RIGHT)]
        summaries = pl.concat(context.allgather(self._bounds, _summary(keys)))
        if self.checked:
            _check_sorted(summaries)
        store = BatchStore(context.workspace)
        with context.sending(self._candidates, store) as send:
            for rank, ends in enumerate(summaries["ends 0"]):
                if (few := summaries["few keys"][rank]) is not None and self.checked:
                    wanted = _is_next_to(keys[RIGHT], few)
                elif len(ends):
                    wanted = _could_match(keys[RIGHT], ends)
                else:
                    continue
                for batch in _filtered(context, tables[RIGHT], wanted):
                    send(batch, [rank])
        nearby = store.take(like=right.frame)
        if tables[LEFT].rows is not None and nearby.rows is not None:
            return Partition(self.apply(tables[LEFT].lazy(), nearby.lazy()), left.estimated_rows)
        joined = self._in_stretches(context, tables[LEFT], keys[LEFT], nearby)
        return Partition.of(joined, left.estimated_rows)

    def _keys(self, context: ExecutionContext, table: MaterializedTable, side: int) -> pl.Series:
        on = self.on[side]
        operands = table.select(sorted(on.columns)) if on.columns else table
        loaded = context.load(operands, "a rank's part of the keys of join_asof without `by`")
        return loaded.rows.with_columns(key=on.polars).get_column("key")

    def _in_stretches(
        self,
        context: ExecutionContext,
        left: MaterializedTable,
        keys: pl.Series,
        right: MaterializedTable,
    ) -> MaterializedTable:
        right_keys = self._keys(context, right, RIGHT)
        nothing = right.slice(range(0)).read()

        def joined(span: range) -> pl.DataFrame:
            own = keys.slice(span.start, len(span)).drop_nulls()
            near = BatchStore(context.workspace, needed_for=(_CANDIDATES, "give the join a `by`"))
            if len(own):
                ends = pl.concat([own.head(1), own.tail(1)])
                is_few = len(own) <= _FEW_KEYS and self.checked
                wanted = _is_next_to(right_keys, own) if is_few else _could_match(right_keys, ends)
                for batch in _filtered(context, right, wanted):
                    near.add(0, batch)
            sides = (left.slice(span).read().lazy(), near.take(like=nothing.lazy()).lazy())
            return context.collect(self.apply(*sides))

        return Stretches(context, [left, right], height=left.height).map(joined)


def _filtered(
    context: ExecutionContext, table: MaterializedTable, wanted: pl.Series
) -> Iterator[pl.DataFrame]:
    """The wanted rows. Only the stretch from the first to the last of them is read."""
    wanted = wanted.fill_null(False)
    if not wanted.any():
        return
    start, stop = wanted.arg_max() or 0, len(wanted) - (wanted.reverse().arg_max() or 0)
    for batch in context.batches(table.slice(range(start, stop))):
        yield batch.filter(wanted.slice(start, len(batch)))
        start += len(batch)


def _summary(keys: Sequence[pl.Series]) -> pl.DataFrame:
    """One row: for each side its smallest and largest key, if any, and whether it is sorted."""
    columns = []
    for side, values in enumerate(keys):
        present = values.drop_nulls()
        ordered = present if present.is_sorted() else present.sort()
        columns.append(
            pl.concat([ordered.head(1), ordered.tail(1)]).implode().alias(f"ends {side}")
        )
        columns.append(pl.Series(f"sorted {side}", [ordered is present]))
    few = keys[LEFT].drop_nulls().head(_FEW_KEYS).implode()
    columns.append((few if len(keys[LEFT]) <= _FEW_KEYS else few.clear(1)).alias("few keys"))
    return pl.DataFrame(columns)


def _check_sorted(summaries: pl.DataFrame) -> None:
    for side in (LEFT, RIGHT):
        ends = summaries[f"ends {side}"].explode(empty_as_null=False)
        if not (summaries[f"sorted {side}"].all() and ends.is_sorted()):
            raise pl.exceptions.InvalidOperationError(
                "argument in operation 'asof_join' is not sorted, "
                "please sort the 'expr/series/column' first"
            )


def _could_match(keys: pl.Series, ends: pl.Series) -> pl.Series:
    """The keys in a range and the nearest on each side of it, with all their duplicates."""
    key, low, high = pl.col("key"), pl.lit(ends).first(), pl.lit(ends).last()
    below, above = key.filter(key < low).last(), key.filter(key > high).first()
    return keys.to_frame().select((key >= below.fill_null(low)) & (key <= above.fill_null(high)))[
        "key"
    ]


def _is_next_to(keys: pl.Series, wanted: pl.Series) -> pl.Series:
    """The sorted keys that equal a wanted one or are the nearest on either side of it."""
    present = keys.drop_nulls()
    first, stop = (
        present.search_sorted(wanted, side=side).cast(pl.Int64) for side in ("left", "right")
    )
    positions = pl.concat([first - 1, first, stop])
    nearest = present.gather(positions.filter((positions >= 0) & (positions < len(present))))
    return keys.is_in(nearest.implode())
