"""The operator behind `search_sorted`."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from polars_spmd.common.schemas import Schema, index_type, value_bytes
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.lookup import Lookup
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import RunTimeFallback
from polars_spmd.streaming.operators.prefix_scan import ends_of
from polars_spmd.streaming.out_of_core.stretches import Stretches
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.row_counts import check_count

_UNSORTED = "its column is not sorted, so the result depends on each step of Polars' search"


class _SortedPiece(NamedTuple):
    """A stretch of the sorted column."""

    height: int
    nulls: int
    has_nulls_first: bool
    has_nulls_last: bool
    # These leave out the nulls.
    bounds: pl.Series
    is_sorted: bool


class SearchSorted(Operator):
    """Each element travels to the rank that has its place. A small column goes to all instead."""

    runs_on_root_as_is = False

    def __init__(
        self, column: Operator, elements: Operator, search: Expression, schema: Schema
    ) -> None:
        """Each input has one column. `search` reads the first's, and the second's or a literal."""
        super().__init__([column, elements], schema)
        self.bounded = elements.bounded
        self._search = search
        self._side, self._descends = search.options["side"].lower(), search.options["descending"]

    def describe(self) -> str:
        return f"select {self._search}"

    def _places(self, values: pl.Series) -> pl.Expr:
        element, (name,) = self._search.operands[1].polars, self.schema
        return (
            pl.lit(values).search_sorted(element, self._side, descending=self._descends).alias(name)
        )

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        column, elements = frames
        return elements.select(self._places(column.collect(engine="in-memory").to_series()))

    def declare(self, exchanges: Exchanges) -> None:
        self._sizes = exchanges.add(Kind.ALL_GATHER, "the column's size, and a small one's rows")
        self._pieces = exchanges.add(Kind.ALL_GATHER, "each rank's range of the column")
        self._lookup = Lookup(exchanges, "elements")
        self._fallback = RunTimeFallback(exchanges, self, "search_sorted", self.apply)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        column, elements = movement.measure_eagerly(context, self._sizes, inputs[0]), inputs[1]
        if column.whole is not None:
            places = self._places(context.table(column.whole).read().to_series().rechunk())
            return self._answered(context, elements, places)
        stretches = Stretches(context, [column.table])

        def values(span: range) -> pl.Series:
            return column.table.slice(span).read().to_series()

        by_rank = context.allgather(self._pieces, [self._piece(values(s)) for s in stretches.spans])
        pieces: list[_SortedPiece] = [*itertools.chain(*by_rank)]
        if (nulls_last := self._has_nulls_last(pieces)) is None:
            return self._fallback.run(context, _UNSORTED, column.partition, elements)
        check_count(column.total, "search_sorted()")
        nulls, counts = sum(e.nulls for e in pieces), [e.height - e.nulls for e in pieces]
        starts = [*itertools.accumulate(counts, initial=0 if nulls_last else nulls)]
        null_place = (column.total - nulls if nulls_last else 0) + nulls * (self._side == "right")
        # An element beyond all values goes to the last piece that has any.
        numbers = pl.Series([at for at, count in enumerate(counts) if count] or [0])
        lasts = pl.concat([each.bounds.tail(1) for each in pieces], rechunk=True).head(-1)
        first = sum(map(len, by_rank[: context.rank]))

        def locate(batch: pl.DataFrame) -> pl.Series:
            return numbers.gather(batch.select(self._places(lasts)).to_series()).head(batch.height)

        def open_piece(piece: int, _count: int) -> Callable[[pl.DataFrame], pl.DataFrame]:
            own = values(stretches.spans[piece - first]).drop_nulls().rechunk()
            place = self._places(own) + pl.lit(starts[piece], index_type())
            place = pl.when(pl.first().is_not_null()).then(place).otherwise(null_place)
            return lambda batch: batch.select(place.cast(index_type()))

        sizes, width = [*map(len, by_rank)], value_bytes(index_type())
        found = self._lookup.run(context, elements, sizes, locate, open_piece, self.empty, width)
        return Partition.of(found, elements.estimated_rows)

    def _answered(
        self, context: ExecutionContext, elements: Partition, places: pl.Expr
    ) -> Partition:
        table = context.table(elements)

        def answers(span: range) -> pl.DataFrame:
            return table.slice(span).read().select(places).head(len(span))

        return elements.then(Stretches(context, [table]).map(answers)).without_keys()

    def _piece(self, values: pl.Series) -> _SortedPiece:
        present, nulls = values.drop_nulls(), values.null_count()
        is_sorted = present.is_sorted(descending=self._descends)
        first, last = (
            each.null_count() == nulls for each in (values.head(nulls), values.tail(nulls))
        )
        return _SortedPiece(len(values), nulls, first, last, ends_of(present), is_sorted)

    def _has_nulls_last(self, pieces: Sequence[_SortedPiece]) -> bool | None:
        """`None` if the column is not sorted."""
        bounds = pl.concat([each.bounds for each in pieces], rechunk=True)
        if not (all(e.is_sorted for e in pieces) and bounds.is_sorted(descending=self._descends)):
            return None
        for last in (False, True):
            from_nulls = pieces[::-1] if last else pieces
            rest = [*itertools.dropwhile(lambda each: each.nulls == each.height, from_nulls)]
            is_at_end = all(e.has_nulls_last if last else e.has_nulls_first for e in rest[:1])
            if is_at_end and not any(each.nulls for each in rest[1:]):
                return last
        return None

    def estimate_rows(self, *input_rows: float) -> float:
        return input_rows[1]

    def observes_order(self) -> list[bool]:
        return [True, self.ordered]
