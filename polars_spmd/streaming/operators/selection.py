"""Finds the values at given positions of sorted columns, without sorting them or moving rows.

This is Floyd and Rivest's selection. A sample gives two pivots that very likely enclose a position.
Ranks count their values on each side of them, and the search goes on among the few in between.
Only the counts decide, so an unlucky sample costs a round and never the answer.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.streaming.exchange.movement import spans_of
from polars_spmd.streaming.memory.pool import MemoryReservation
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges

# A round leaves about a fifteenth of the values. The last takes all that are left.
_ROUNDS = 9
# How far the pivots lie from a position's expected place in the sample, in standard deviations.
_MARGIN = 3
# Up to this many samples' worth of values are sent whole, which ends their search.
_SAMPLES_SENT_WHOLE = 4
# From this many searches in one column on, one pass over it narrows them all.
_SHARING_SEARCHES = 4
_LARGEST_SHARED_SAMPLE = 128
_BATCH_ROWS = 1 << 20
_WIDEST_VALUE = 16
_T = TypeVar("_T")

# A column, and a position among its sorted values that are not null.
Place = tuple[str, int]


@dataclass(frozen=True)
class _Search:
    """Some neighbouring positions, and the open interval of values in which they lie."""

    name: str
    positions: Sequence[int]
    # The positions that the interval's values have.
    span: range
    # Single values, as Series to keep their exact type.
    low: pl.Series | None = None
    high: pl.Series | None = None
    # This rank's values in a wider interval or this one, if there was room. Otherwise the column
    # is read again.
    held: pl.Series | None = None
    reservation: MemoryReservation | None = None


class Selection:
    """The exchanges of one operator's searches, which all advance together."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._shared = exchanges.add_minor("selection"), exchanges.add_minor("selection")
        self._rounds = [
            (exchanges.add_minor("selection"), exchanges.add_minor("selection"))
            for _ in range(_ROUNDS)
        ]

    def run(
        self,
        context: ExecutionContext,
        table: MaterializedTable,
        counts: Mapping[str, int],
        wanted: Sequence[tuple[str, Sequence[int]]],
    ) -> dict[Place, pl.Series]:
        """Collective. The value at each wanted place, given each column's count in all ranks."""
        searches = [_Search(name, positions, range(counts[name])) for name, positions in wanted]
        with ThreadPoolExecutor(pl.thread_pool_size(), "spmd-select") as threads:
            selector = _Selector(context, table, threads)
            searches = selector.bracketed(searches, *self._shared)
            for exchanges in self._rounds:
                if searches:
                    searches = selector.narrowed(
                        searches, *exchanges, exchanges is self._rounds[-1]
                    )
        return selector.found


class _Selector:
    def __init__(
        self, context: ExecutionContext, table: MaterializedTable, threads: ThreadPoolExecutor
    ) -> None:
        self.found: dict[Place, pl.Series] = {}
        self._context = context
        self._table = table
        self._threads = threads
        self._empty = table.slice(range(0)).read()
        self._random = np.random.default_rng(context.rank)

    def bracketed(
        self, searches: Sequence[_Search], samples: Exchange, counts: Exchange
    ) -> list[_Search]:
        """Collective: a first round, in which the searches of one column share a pass over it."""
        size = self._context.settings.selection_rows
        by_column: defaultdict[str, list[_Search]] = defaultdict(list)
        for search in searches:
            by_column[search.name].append(search)
        crowded = [
            its
            for its in by_column.values()
            if len(its) >= _SHARING_SEARCHES and len(its[0].span) > size * _SAMPLES_SENT_WHOLE
        ]
        if not crowded:
            return list(searches)

        def sample(its: Sequence[_Search]) -> pl.Series:
            wanted = size * min(len(its) ** 2, _LARGEST_SHARED_SAMPLE // len(crowded) + 1)
            return self._sample(its[0], min(1 / _SAMPLES_SENT_WHOLE, wanted / len(its[0].span)))

        pooled = _pooled(self._context, samples, [*map(sample, crowded)])
        own = self._map(lambda each: self._buckets(*each), [*zip(crowded, pooled, strict=True)])
        by_rank = self._context.allgather(counts, [(n, set(held)) for n, held, _ in own])
        for its, (_, held, room), *others in zip(crowded, own, *by_rank, strict=True):
            spans = spans_of(np.sum([heights for heights, _ in others], axis=0).tolist())
            kept = set.intersection(*(numbers for _, numbers in others))
            bucket_of = partial(bisect.bisect_right, [span.stop for span in spans])
            narrower = by_column[its[0].name] = []
            for search in its:
                for at, positions in itertools.groupby(search.positions, bucket_of):
                    part = replace(search, positions=[*positions])
                    if at in kept:
                        part = replace(part, span=spans[at], held=held[at], reservation=room)
                    narrower.append(part)
        return [search for its in by_column.values() for search in its]

    def _buckets(
        self, searches: Sequence[_Search], sample: pl.Series
    ) -> tuple[npt.NDArray[np.int64], dict[int, pl.Series], MemoryReservation]:
        """Cuts the column at all pivots: each bucket's size, and the values of those in between."""
        workspace, sample = self._context.workspace, _sorted(sample)
        room = workspace.reservation()
        if sample.is_empty():
            return np.zeros(1, np.int64), {}, room
        pivots = zip(*(_pivots(each, sample) for each in searches), strict=True)
        lows, highs = (pl.concat(each) for each in pivots)
        # A bucket ends below its edge, so the value after each high pivot is one.
        beyond = sample.extend_constant(None, 1).gather(sample.search_sorted(highs, "right"))
        edges = pl.concat([lows, beyond.drop_nulls()]).unique().sort()
        is_wanted = np.zeros(len(edges) + 1, bool)
        for first, last in zip(
            *(edges.search_sorted(e, "right") for e in (lows, highs)), strict=True
        ):
            is_wanted[first : last + 1] = True
        heights = np.zeros(len(is_wanted), np.int64)
        held: dict[int, list[pl.Series]] = {at: [] for at in np.flatnonzero(is_wanted).tolist()}
        for batch in self._values(searches[0]):
            values = batch.drop_nulls().rechunk()  # A gather across chunks is far slower.
            numbers = edges.search_sorted(values, "right").to_numpy()
            heights += (counts := np.bincount(numbers, minlength=len(heights)))
            if not held:
                continue
            rows = np.flatnonzero(is_wanted.take(numbers))
            order = np.argsort(numbers[rows].astype(np.min_scalar_type(len(edges))), kind="stable")
            near = values[pl.Series(rows[order].astype(np.uint32))]
            if not workspace.keeps(room, int(near.estimated_size())):
                held.clear()
                room.release()
            for parts, span in zip(
                held.values(), spans_of(counts[is_wanted].tolist()), strict=False
            ):
                parts.append(near.slice(span.start, len(span)))
        return heights, {at: self._joined(searches[0], e).rechunk() for at, e in held.items()}, room

    def narrowed(
        self, searches: Sequence[_Search], samples: Exchange, counts: Exchange, is_last: bool
    ) -> list[_Search]:
        """Collective: one round. Returns the searches that go on."""
        size = self._context.settings.selection_rows
        most = math.inf if is_last else size * _SAMPLES_SENT_WHOLE
        searches = _merged(searches, most)
        rates = [1 if len(each.span) <= most else size / len(each.span) for each in searches]
        pooled = _pooled(self._context, samples, [*map(self._sample, searches, rates)])
        unsampled, split = [], []
        for search, rate, sample in zip(searches, rates, self._map(_sorted, pooled), strict=True):
            if rate == 1:
                for position in search.positions:
                    self.found[search.name, position] = sample.slice(
                        position - search.span.start, 1
                    )
            elif len(sample):
                split.append((search, *_pivots(search, sample)))
            else:
                unsampled.append(search)
        if not split:
            return unsampled
        own, middles = zip(*self._map(lambda each: self._counted(*each), split), strict=True)
        totals = np.sum(self._context.allgather(counts, np.array(own, np.int64)), axis=0).tolist()
        parts = map(self._parts, (search for search, *_ in split), middles, totals)
        return [*unsampled, *(each for part in parts for each in part)]

    def _map(self, work: Callable[..., _T], items: Sequence[object]) -> list[_T]:
        """Polars uses one thread for each call here."""
        is_worth_it = pl.thread_pool_size() > 1 and len(items) > 1
        return [*(self._threads.map(work, items) if is_worth_it else map(work, items))]

    def _values(self, search: _Search) -> Iterator[pl.Series]:
        """This rank's values in the interval, in batches. There may be nulls among them."""
        self._context.check()
        height = min(_BATCH_ROWS, max(1, self._context.workspace.batch_bytes // _WIDEST_VALUE))
        if search.held is not None:
            batches = iter([search.held])
        elif (rows := self._table.rows) is not None and rows.height <= height:
            batches = iter([rows.get_column(search.name)])
        else:
            batches = map(pl.DataFrame.to_series, self._table.select([search.name]).batches(height))
        for values in batches:
            self._context.check()
            above = values if search.low is None else values.filter(values > search.low)
            yield above if search.high is None else above.filter(above < search.high)

    def _joined(self, search: _Search, parts: Sequence[pl.Series]) -> pl.Series:
        if len(parts) == 1:
            return parts[0]
        return pl.concat(parts) if parts else self._empty.get_column(search.name)

    def _sample(self, search: _Search, rate: float) -> pl.Series:
        parts = []
        for values in self._values(search):
            if rate < 1:  # One from each stretch of rows, so that no pattern in them misleads.
                count = math.ceil(len(values) * rate)
                rows = ((np.arange(count) + self._random.random(count)) / rate).astype(np.uint32)
                parts.append(values[pl.Series(rows[rows < len(values)])].drop_nulls())
            else:
                parts.append(values.drop_nulls())
        return self._joined(search, parts)

    def _counted(
        self, search: _Search, low: pl.Series, high: pl.Series
    ) -> tuple[list[int], _Search]:
        """How many values lie below, at, between and at the pivots; and the search between them."""
        below = at_low = between = at_high = 0
        workspace = self._context.workspace
        reservation = workspace.reservation()
        held: list[pl.Series] | None = []
        for values in self._values(search):
            is_below = values < low
            near = values.filter(is_below ^ (values <= high))
            is_above_low = near > low
            inside = near.filter(is_above_low & (near < high))
            above_low = int(is_above_low.sum())
            below += int(is_below.sum())
            at_low += len(near) - above_low
            between += len(inside)
            at_high += above_low - len(inside)
            if held is not None and workspace.keeps(reservation, int(inside.estimated_size())):
                held.append(inside)
            else:
                held = None
                reservation.release()
        kept = None if held is None else self._joined(search, held)
        middle = _Search(search.name, search.positions, search.span, low, high, kept, reservation)
        return [below, at_low, between, at_high], middle

    def _parts(self, search: _Search, middle: _Search, counts: Sequence[int]) -> Iterator[_Search]:
        """The searches in the intervals that turn out to have positions."""
        start = search.span.start
        for part, count in enumerate([*counts, len(search.span) - sum(counts)]):
            span = range(start, start := start + count)
            if not (positions := [each for each in search.positions if each in span]):
                continue
            if part == 0:
                yield replace(search, positions=positions, span=span, high=middle.low)
            elif part == 2:
                yield replace(middle, positions=positions, span=span)
            elif part == 4:
                yield replace(search, positions=positions, span=span, low=middle.high)
            else:
                pivot = middle.low if part == 1 else middle.high
                assert pivot is not None
                self.found.update({(search.name, each): pivot for each in positions})


def _merged(searches: Sequence[_Search], most: float) -> list[_Search]:
    """One search for each interval of at most so many values, which is then sent only once."""
    alike: defaultdict[object, list[_Search]] = defaultdict(list)
    for at, search in enumerate(searches):
        alike[(search.name, search.span) if len(search.span) <= most else at].append(search)
    return [
        replace(its[0], positions=[at for each in its for at in each.positions])
        for its in alike.values()
    ]


def _sorted(values: pl.Series) -> pl.Series:
    return values.sort(multithreaded=False)


def _pivots(search: _Search, sample: pl.Series) -> tuple[pl.Series, pl.Series]:
    fraction = (search.positions[0] - search.span.start) / len(search.span)
    reach = _MARGIN * math.sqrt(len(sample) * fraction * (1 - fraction)) + 1
    expected = fraction * len(sample)
    first, last = max(0, int(expected - reach)), min(len(sample) - 1, math.ceil(expected + reach))
    return sample.slice(first, 1), sample.slice(last, 1)


def _pooled(
    context: ExecutionContext, exchange: Exchange, own: Sequence[pl.Series]
) -> list[pl.Series]:
    """Collective. Each Series joined with its fellows from all ranks. One travels for each type."""
    by_type: defaultdict[pl.DataType, list[int]] = defaultdict(list)
    for at, values in enumerate(own):
        by_type[values.dtype].append(at)
    packed = [
        (pl.concat([own[at] for at in group], rechunk=True), [len(own[at]) for at in group])
        for group in by_type.values()
    ]
    pooled = list(own)
    for group, *by_rank in zip(by_type.values(), *context.allgather(exchange, packed), strict=True):
        values = pl.concat([values for values, _ in by_rank], rechunk=True)
        lengths = np.array([lengths for _, lengths in by_rank])
        # From the order by rank and then by Series, to that by Series and then by rank.
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        runs = lengths.T.ravel()
        rows = np.arange(len(values)) + np.repeat(starts.T.ravel() - (runs.cumsum() - runs), runs)
        values, start = values.gather(pl.Series(rows)), 0
        for at, length in zip(group, lengths.sum(axis=0).tolist(), strict=True):
            pooled[at] = values.slice(start, length)
            start += length
    return pooled
