"""Places runtime filters: the keys of a join's smaller side, applied within the other side.

They go as deep as a filter on the keys could: through other joins and through aggregations, so
that rows without a partner are neither joined, grouped nor exchanged.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import polars as pl

from polars_spmd.common.graph import count_readers
from polars_spmd.common.schemas import value_bytes
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Union
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT
from polars_spmd.streaming.operators.join.runtime_filter import RuntimeFilter, can_be_listed
from polars_spmd.streaming.operators.join.strategy import SELECTIVE, Join
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.optimizer.estimates import key_statistics
from polars_spmd.streaming.optimizer.lineage import passed_down
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.operator import FileScan

_MOST_STEPS = 96
# A table must have this many rows for each key, or making the filter costs more than it saves.
_ROWS_PER_KEY = 4
_LONG_SCAN = 1 << 20


@dataclass(frozen=True)
class _Landing:
    """The input of an operator at which a filter is applied."""

    # From the join's side down to that operator.
    path: tuple[Operator, ...]
    position: int
    name: str
    # Polars sees both the join and the scan, so a semi join would only do the join's work twice.
    is_in_fragment: bool = False

    @property
    def dtype(self) -> pl.DataType:
        return self.table.schema[self.name]

    @property
    def table(self) -> Operator:
        return self.path[-1].inputs[self.position]

    @property
    def has_exchange(self) -> bool:
        """Whether its rows may meet one on their way to the join, or a join that stops filters."""
        return not all(
            isinstance(each, RowWise)
            or (isinstance(each, Union) and not each.ordered)
            or (isinstance(each, Join) and each.how == "inner" and _has_replicated_side(each))
            for each in self.path
        )


def _has_replicated_side(join: Operator) -> bool:
    return any(side.is_replicated for side in join.inputs)


class _Placed(NamedTuple):
    keys: RuntimeFilter
    name: str
    # Of the rows, which it should keep.
    fraction: float
    is_predicate: bool


class RuntimeFilters:
    """One query's runtime filters.

    Every rank decides alike, whatever order its stages run in. A join's decisions depend only on
    its first side and on the joins above it, which have made theirs before it is asked.
    """

    def __init__(self, context: ExecutionContext, operators: Sequence[Operator]) -> None:
        self._context = context
        self._readers = count_readers(operators)
        self._is_forced = context.settings.join_strategy == "prune"
        self._filters: defaultdict[tuple[Operator, int], list[_Placed]] = defaultdict(list)
        self._rows: dict[Operator, float] = {}
        # Those that lack some of their rows, since a filter of a join above has passed them.
        self.incomplete: set[Operator] = set()
        if self._is_forced or any(
            isinstance(each, Source) and each.statistics for each in operators
        ):
            for operator in operators:
                self._estimate(operator)

    def first_input(self, join: Operator) -> int | None:
        """The input whose keys may filter the other one, which then has to wait for `send`."""
        if not (self._rows and isinstance(join, Join)):
            return None
        side = min((LEFT, RIGHT), key=lambda at: self._rows[join.inputs[at]])
        return side if self._candidates(join, 1 - side) else None

    def filtered(self, operator: Operator, position: int, partition: Partition) -> Partition:
        """One of an operator's inputs, after the filters that have been sent there."""
        in_order = operator.observes_order()[position]
        for keys, name, fraction, is_predicate in self._filters.pop((operator, position), ()):
            if is_predicate:
                dtype = operator.inputs[position].schema[name]
                partition = keys.applied_as_predicate(partition, name, dtype)
            else:
                partition = keys.applied_to(partition, [name], in_order=in_order)
            partition = partition.filtered_to(fraction)
        return partition

    def send(self, join: Operator, side: int, partition: Partition) -> Partition:
        """Collective. Given the `first_input`, place the filters that pay. It may compute it."""
        assert isinstance(join, Join)
        other = 1 - side
        landings = {
            at: found
            for at, found in self._candidates(join, other).items()
            if any(self._may_gain(partition, each) for each in found)
        }
        if not landings:
            return partition
        names = {at: join.keys[at].names[side] for at in landings}
        if partition.is_replicated:
            table = self._context.table(partition)
            partition = known = partition.then(table).counted(table.height)
        else:
            measured = join.measured(self._context, partition, side)
            partition, known = measured.partition, measured.whole or measured.partition
        if not known.is_replicated and all(e.is_in_fragment for e in chain(*landings.values())):
            return partition
        values, widths = self._counted(join, known, names)
        for at, found in landings.items():
            keys = RuntimeFilter(
                self._context,
                join.key_filters[at],
                known,
                [(names[at], join.keys[at].dtype)],
                values=values[at],
                width=widths[at],
                nulls_equal=join.nulls_equal,
            )
            fractions = [self._land(keys, values[at], each) for each in found]
            join.already_kept[other] = min(join.already_kept[other], *fractions)
        return partition

    def _candidates(self, join: Join, side: int) -> dict[int, list[_Landing]]:
        """For each key that could filter a large table within this side, where it could."""
        if side not in join.filterable_sides or self._readers[join.inputs[side]] > 1:
            return {}
        landings = {at: self._useful(join, side, at) for at in range(len(join.key_filters))}
        return {at: found for at, found in landings.items() if any(map(self._values, found))}

    def _useful(self, join: Join, side: int, at: int) -> list[_Landing]:
        key, small = join.keys[at], join.inputs[1 - side]
        found = self._landings(join.inputs[side], key.names[side])
        if small.is_replicated and not self._is_forced:
            found = [replace(each, is_in_fragment=not each.has_exchange) for each in found]
        if not found and self._scan_of(join.inputs[side]):
            found = [_Landing((join,), side, key.names[side], is_in_fragment=True)]

        def adds_to_polars(landing: _Landing) -> bool:
            if not can_be_listed(self._context, self._rows[small], key.dtype, landing.dtype):
                return False
            scan = self._skipping_scan(landing)
            # A rank's partition may be too short for Polars, or be a concat of files.
            parts = self._context.size if scan and scan.is_one_file else math.inf
            return scan is not None and scan.estimate_rows() <= _LONG_SCAN * parts

        return [each for each in found if not each.is_in_fragment or adds_to_polars(each)]

    def _skipping_scan(self, landing: _Landing) -> FileScan | None:
        """The scan there, if it is a long one, in no concat: as for Polars' own join filters.

        A list of keys in a short scan can make Polars run the joins around it many times slower.
        """
        scan = self._scan_of(landing.table)
        if scan is None or self._is_forced:
            return scan
        is_in_concat = any(isinstance(each, Union) for each in landing.path)
        return scan if scan.estimate_rows() > _LONG_SCAN and not is_in_concat else None

    def _scan_of(self, table: Operator) -> FileScan | None:
        while isinstance(table, RowWise) and self._readers[table] == 1:
            table = table.inputs[0]
        return table if isinstance(table, FileScan) and self._readers[table] == 1 else None

    def _landings(self, side: Operator, name: str) -> list[_Landing]:
        """Below the lowest operator that does real work. Under it Polars moves the filter on."""
        found: list[_Landing] = []
        pending: list[tuple[tuple[Operator, ...], str, _Landing | None]] = [((side,), name, None)]
        for _ in range(_MOST_STEPS):
            if not pending:
                break
            path, name, best = pending.pop()
            is_shared = self._readers[path[-1]] > 1
            steps = [] if is_shared else passed_down(path[-1], name)
            if isinstance(join := path[-1], Join) and join.how not in ("inner", "semi"):
                # Filtering only its other side would leave rows without their partners.
                steps = [step for step in steps if step[0] in join.driving_sides]
            if not steps and best:
                found.append(best)
            for position, old in steps:
                here = best if isinstance(path[-1], RowWise) else _Landing(path, position, old)
                pending.append(((*path, path[-1].inputs[position]), old, here))
        return list(dict.fromkeys(found))

    def _values(self, landing: _Landing) -> float | None:
        """How many values the key has there, if that is known and the table is worth filtering."""
        if self._is_forced:
            return math.inf
        known = key_statistics(landing.table, landing.name)
        is_large = self._rows[landing.table] >= self._context.settings.spread_rows
        return known.values if known and is_large else None

    def _may_gain(self, partition: Partition, landing: _Landing) -> bool:
        values = self._values(landing)
        return bool(values and min(partition.kept, partition.estimated_rows / values) < SELECTIVE)

    def _counted(
        self, join: Join, partition: Partition, names: Mapping[int, str]
    ) -> tuple[dict[int, float], dict[int, float]]:
        """Of each named column of a held table: about how many values, and how wide."""
        context = self._context
        table = context.table(partition)
        if partition.is_replicated:  # Exact counts are the same on all ranks, without an exchange.
            keys = {at: table.select([name]).read().to_series() for at, name in names.items()}
            exact = {at: float(each.n_unique()) for at, each in keys.items()}
            return exact, {at: value_bytes(join.keys[at].dtype) for at in names}
        counts = (column(n).hash().approx_n_unique().alias(str(at)) for at, n in names.items())
        with context.on_cpu():
            own = context.collect(table.lazy().select(pl.len(), *counts)).row(0)
        sizes = {at: table.select([name]).bytes for at, name in names.items()}
        counted, sized = zip(*context.allgather(join.key_counts, (own, sizes)), strict=True)
        heights, *by_column = zip(*counted, strict=True)
        widths = {at: sum(each[at] for each in sized) / max(sum(heights), 1) for at in names}
        values = {}
        for (at, name), found in zip(names.items(), by_column, strict=True):
            # Values that repeat within a rank are likely to be on the other ranks too.
            repeats = sum(found) * 8 < sum(heights)
            are_common = repeats and not partition.partitioning.keeps_together([name])
            values[at] = float(max(found) if are_common else sum(found))
        return values, widths

    def _land(self, keys: RuntimeFilter, values: float, landing: _Landing) -> float:
        """Place the filter if it pays. Returns the fraction of the rows that it should keep."""
        known = key_statistics(landing.table, landing.name)
        fraction = min(1.0, max(values, 0.5) / known.values) if known else 1.0
        pays = fraction < SELECTIVE and values * _ROWS_PER_KEY <= self._rows[landing.table]
        if not (pays or self._is_forced):
            return 1.0
        is_predicate = keys.can_be_predicate_on(landing.dtype) and bool(
            self._skipping_scan(landing)
        )
        if landing.is_in_fragment and not is_predicate:
            return 1.0
        filters = self._filters[landing.path[-1], landing.position]
        # Keys that have come here from a later join have also gone into this one's first side.
        before = min((each.fraction for each in filters if each.name == landing.name), default=1.0)
        if fraction > before * SELECTIVE and not self._is_forced:
            return 1.0
        filters.append(_Placed(keys, landing.name, min(1.0, fraction / before), is_predicate))
        self.incomplete.update(landing.path)
        for operator in reversed(landing.path):
            self._estimate(operator)
        return fraction

    def _estimate(self, operator: Operator) -> None:
        inputs = []
        for position, source in enumerate(operator.inputs):
            rows = self._rows[source]
            for each in self._filters.get((operator, position), ()):
                rows *= each.fraction
            inputs.append(rows)
        self._rows[operator] = operator.estimate_rows(*inputs)
