"""Partitions Parquet and IPC scans into slices of Polars' own scan, which keep its pushdowns."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from polars_spmd.common.caching import cached_property
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.statistics import Sample, Zone
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import PORTIONS_PER_RANK
from polars_spmd.streaming.scans.bounds import RowGroupRange, columns_within_bounds, files_of_rank
from polars_spmd.streaming.scans.cuts import Piece, locate_in, pieces_between
from polars_spmd.streaming.scans.files import File, evenly_spaced, map_requests
from polars_spmd.streaming.scans.footers import footer_of
from polars_spmd.streaming.scans.metadata_cache import remembered
from polars_spmd.streaming.scans.pruning import UNUSABLE, PruningPredicate, bounds_in, statistics_of
from polars_spmd.streaming.scans.table import FileFormat, ScanPart, ScanRequest, Split, count_rows

# Up to here every rank reads every footer, which is quicker than an exchange.
_FEW_FILES = 4
_FEW_GROUPS = 8
# Of more files, each rank reads this many footers, which stand for the files around them.
_FOOTERS_FOR_SIZE = 2
_FOOTERS_FOR_SKIPPING = 32
# To place a table by ranges, one rank reads all its footers, and then Polars on every rank.
_FOOTERS_FOR_ZONES = 256
# In object storage: of all ranks together, since a request costs more than a poor estimate.
_REMOTE_FOOTERS_FOR_SIZE = 16
_REMOTE_FOOTERS_FOR_SKIPPING = 128
_REMOTE_FOOTERS_FOR_ZONES = 32
# What a skipped row group counts for. Not nothing, so that there is always weight to divide.
_SKIPPED = 1e-6
# A filter is tried on all rows of a table that is at most this many times as long as a sample.
_WHOLE_SAMPLES = 16
_ZONE_BYTES = 256


@dataclass(frozen=True)
class _RowGroups:
    """The row groups of one file, and the work that each is expected to be."""

    rows: Sequence[int]
    weights: Sequence[float]
    rows_to_read: float
    skipped: Sequence[bool] = (False,)

    def row_at(self, fraction: float, per_rank: float) -> int | None:
        total = sum(self.weights)
        group, within = locate_in(self.weights, total * fraction)
        row = sum(self.rows[:group])
        if within:
            # Both neighbours decode a row group that is cut, which beats leaving one idle.
            is_cut = self.weights[group] > total * per_rank
            row += int(self.rows[group] * within) if is_cut else self.rows[group] * round(within)
        return row if row < sum(self.rows) else None


class Columnar(FileFormat):
    """Splits IPC files by row counts, which are known without reading the rows."""

    cuts_at = "row"
    is_columnar = True
    # Whether its metadata show which rows a filter will skip.
    _can_prune = False

    def split(self, request: ScanRequest) -> Split:
        pruning = self._pruning(request.conditions)
        by_joins = self._pruning([*request.conditions, *request.join_conditions])

        @functools.cache
        def groups(at: int) -> _RowGroups:
            found = self._row_groups(request.files[at], pruning)
            if not request.join_conditions:
                return found
            # The estimate of a join allows for the rows that it drops, so they still count.
            weights = self._row_groups(request.files[at], by_joins).weights
            return replace(found, weights=weights)

        if len(request.files) <= _FEW_FILES:
            by_file = map_requests(request.files, groups, range(len(request.files)))
            found = [(each.rows_to_read, sum(each.weights)) for each in by_file]
        else:
            found = self._sizes(request, groups, skips=bool(by_joins))
        rows = sum(rows for rows, _ in found)
        if not request.is_worth_splitting(rows):
            return Split(rows)
        weights = [weight for _, weight in found]

        def locate(at: int, fraction: float, per_rank: float) -> int | None:
            return groups(at).row_at(fraction, per_rank)

        def part(piece: Piece) -> ScanPart:
            frame = request.table.of_files(request.files[piece.files])
            length = None if piece.stop is None else piece.stop - piece.start
            return ScanPart(frame if piece.is_whole else frame.slice(piece.start, length))

        def parts(portions: range) -> list[ScanPart]:
            start, stop = portions.start / PORTIONS_PER_RANK, portions.stop / PORTIONS_PER_RANK
            return list(map(part, pieces_between(request, weights, rows, locate, start, stop)))

        first = request.context.rank * PORTIONS_PER_RANK
        return Split(rows, parts(range(first, first + PORTIONS_PER_RANK)), parts)

    def sample(self, files: Sequence[File], conditions: Sequence[Expression], rows: int) -> Sample:
        pruning = self._pruning(conditions)
        looked_at = [files[at] for at in evenly_spaced(len(files), _FEW_FILES)]
        by_file = map_requests(files, lambda file: self._row_groups(file, pruning), looked_at)
        file, groups = max(zip(looked_at, by_file, strict=True), key=lambda e: e[1].rows_to_read)
        scale = sum(each.weight for each in files) / (sum(each.weight for each in looked_at) or 1)
        start = sum(groups.rows[: locate_in(groups.weights, sum(groups.weights) / 2)[0]])
        total = scale * sum(each.rows_to_read for each in by_file)
        is_small = len(files) <= _FEW_FILES and total <= _WHOLE_SAMPLES * rows
        whole = self.table.of_files(files) if is_small else None
        return Sample(self.table.of_files([file]).slice(start, rows), total, start, whole)

    def _sizes(
        self, request: ScanRequest, groups: Callable[[int], _RowGroups], *, skips: bool
    ) -> list[tuple[float, float]]:
        """Collective: the rows and the weight of each of many files."""
        if request.files[0].local_path:
            footers = (_FOOTERS_FOR_SKIPPING if skips else _FOOTERS_FOR_SIZE) * request.context.size
        else:
            footers = _REMOTE_FOOTERS_FOR_SKIPPING if skips else _REMOTE_FOOTERS_FOR_SIZE
        return _sizes_from_sample(request, groups, footers)

    def _pruning(self, conditions: Sequence[Expression]) -> PruningPredicate:
        return PruningPredicate(conditions if self._can_prune else (), self.table.schema)

    def _row_groups(self, file: File, pruning: PruningPredicate) -> _RowGroups:
        rows = count_rows(self.table.of_files([file]))
        return _RowGroups([rows], [file.size or rows], rows)


class Parquet(Columnar):
    """Splits Parquet files at row groups, weighted by size and by which ones a filter will skip."""

    cuts_at = "row group"
    _can_prune = True

    @cached_property
    def _footer(self) -> Callable[[File], Any]:
        return functools.lru_cache(_FEW_FILES)(footer_of)

    def zones(
        self, files: Sequence[File], conditions: Sequence[Expression], name: str
    ) -> Sequence[Zone]:
        if not files or not self.table.has_statistics or not _is_worth_checking(files):
            return ()
        if len(files) > (_FOOTERS_FOR_ZONES if files[0].local_path else _REMOTE_FOOTERS_FOR_ZONES):
            return ()

        def find() -> list[list[Zone]]:
            with contextlib.suppress(*UNUSABLE):
                if self._may_be_in_order(files, name):
                    return map_requests(files, lambda file: self._zones(file, name), files)
            return []

        question = "zones", name, self.table.schema[name]
        by_file = remembered(files, question, find, lambda z: _ZONE_BYTES * sum(map(len, z)))
        pruning = self._pruning(conditions)
        weighed = (self._row_groups(file, pruning) for file in files)
        return [
            Zone(zone.low, zone.high, weight, zone.rows, is_skipped)
            for zones, groups in zip(by_file, weighed, strict=False)
            for zone, weight, is_skipped in zip(zones, groups.weights, groups.skipped, strict=True)
        ]

    def bounds_hold(
        self,
        context: ExecutionContext,
        files: Sequence[File],
        names: Sequence[str],
        conditions: Sequence[Expression],
    ) -> bool:
        if not _is_worth_checking(files):
            return False
        spans = list(files_of_rank(len(files), context.rank, context.size))
        own = [files[at] for at, _, _ in spans]
        subject = "bounds hold", spans, context.size, self.table.schema

        def find() -> bool:
            ranges, skipped, pruning = [], list[bool](), self._pruning(conditions)
            footers = map_requests(own, self._footer, own)
            for footer, (_, *ends) in zip(footers, spans, strict=True):
                if footer is None:
                    return False
                start, stop = (footer.num_row_groups * end // context.size for end in ends)
                ranges.append(RowGroupRange(footer, range(start, stop)))
                skipped += pruning.kept(footer)[start:stop]
            # The filter takes more columns, and then other queries cannot use the finding.
            applied = conditions if 2 * skipped.count(False) > len(skipped) else ()
            holding = set[str]() if applied else remembered(own, subject, set[str])
            schema = {name: self.table.schema[name] for name in names if name not in holding}
            if schema:
                table, tests = self.table.of_files(own), [each.polars for each in applied]
                holding |= columns_within_bounds(table, ranges, schema, tests, context.check)
            return holding.issuperset(names)

        return remembered(own, (subject, names, [each.encoded for each in conditions]), find)

    def sorting_columns(self, files: Sequence[File]) -> Set[str]:
        def find() -> set[str]:
            return {
                footer.schema.column(first.column_index).name
                for footer in map_requests(files, self._footer, looked_at)
                if footer and footer.num_row_groups
                for first in footer.row_group(0).sorting_columns[:1]
                if 0 <= first.column_index < footer.num_columns
            }

        looked_at = files if len(files) <= _FEW_FILES else files[:1]
        return remembered(looked_at, "sorting columns", find)

    def _may_be_in_order(self, files: Sequence[File], name: str) -> bool:
        """A quick look at both ends, which rules out most columns of a large table."""
        footer = self._footer(files[0]) if len(files) == 1 else None
        if footer and footer.num_row_groups <= _FEW_GROUPS:
            return True
        (first,), (last,) = self._zones(files[0], name, 0), self._zones(files[-1], name, -1)
        return bool(first.high <= last.low or last.high <= first.low)

    def _zones(self, file: File, name: str, group: int | None = None) -> list[Zone]:
        """Of one row group or all, without weights. A `ValueError` if any has no bounds."""
        footer, dtype = self._footer(file), self.table.schema[name]
        groups: Sequence[int] = range(footer.num_row_groups if footer else 0)
        if not groups:
            raise ValueError("no row groups")
        found = statistics_of(footer, groups if group is None else [groups[group]], name)
        low, high = (bounds_in(found, bound, dtype).to_physical() for bound in ("min", "max"))
        if low.has_nulls() or high.has_nulls():
            raise ValueError("no bounds")
        rows = [s.num_values if s.has_null_count and not s.null_count else None for s in found]
        return list(map(Zone, low.to_list(), high.to_list(), itertools.repeat(0.0), rows))

    def _row_groups(self, file: File, pruning: PruningPredicate) -> _RowGroups:
        return remembered(
            [file],
            ("row groups", pruning.identity, len(self.table.files()) > 1),
            lambda: self._weighed(file, pruning),
            lambda groups: _ZONE_BYTES * len(groups.rows),
        )

    def _weighed(self, file: File, pruning: PruningPredicate) -> _RowGroups:
        if (footer := self._footer(file)) is None:
            return super()._row_groups(file, pruning)
        groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
        rows = [group.num_rows for group in groups]
        # Skipping the only row group of the only file would leave no other work to divide.
        has_others = len(groups) > 1 or len(self.table.files()) > 1
        kept = pruning.kept(footer) if has_others else [True]
        factors = [1.0 if is_kept else _SKIPPED for is_kept in kept[: len(groups)]]
        # In the unit of file sizes, which is all that is known of some other files.
        sizes = [group.total_byte_size or group.num_rows for group in groups]
        scale = (file.size or 0) / (sum(sizes) or 1)
        weights = [size * scale * factor for size, factor in zip(sizes, factors, strict=True)]
        rows_to_read = sum(n * f for n, f in zip(rows, factors, strict=True))
        return _RowGroups(rows, weights, rows_to_read, [factor < 1 for factor in factors])


def _is_worth_checking(files: Sequence[File]) -> bool:
    """To check statistics fetches a column twice, which pays only if the finding can be kept."""
    return all(file.local_path or file.etag for file in files)


def _sizes_from_sample(
    request: ScanRequest, groups: Callable[[int], _RowGroups], footers: int
) -> list[tuple[float, float]]:
    """The rows and weight of each file, from a sample that the ranks read between them."""
    files, rank, size = request.files, request.context.rank, request.context.size
    sample = evenly_spaced(len(files), footers)
    own = sample[len(sample) * rank // size : len(sample) * (rank + 1) // size]
    weighed = map_requests(files, groups, own)
    reports = request.allgather([(each.rows_to_read, sum(each.weights)) for each in weighed])
    found = []
    spans = itertools.pairwise([*sample, len(files)])
    for (at, stop), (rows, weight) in zip(spans, itertools.chain(*reports), strict=True):
        model = files[at].size
        for file in files[at:stop]:
            ratio = file.size / model if file.size and model else 1.0
            # A file without rows says nothing about its neighbours.
            is_guess = not rows and file is not files[at]
            found.append((file.size or 1,) * 2 if is_guess else (rows * ratio, weight * ratio))
    return found
