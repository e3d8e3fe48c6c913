"""Parquet and IPC. A share is a slice of Polars' own scan, which keeps all its pushdowns."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.statistics import Sample, Zone
from polars_spmd.streaming.runtime.partition import PORTIONS_PER_RANK
from polars_spmd.streaming.scans.cuts import Piece, locate_in, pieces_between
from polars_spmd.streaming.scans.files import File, evenly_spaced
from polars_spmd.streaming.scans.pruning import UNUSABLE, PruningPredicate, bounds_in, statistics_of
from polars_spmd.streaming.scans.remembered import remembered
from polars_spmd.streaming.scans.table import (
    NativeScanPart,
    ScanRequest,
    Split,
    TableProvider,
    count_rows,
)

# Up to here every rank reads every footer, which is quicker than an exchange.
_FEW_FILES = 4
_FEW_GROUPS = 8
# Of more files, each rank reads this many footers, which stand for the files around them.
_FOOTERS_FOR_SIZE = 2
_FOOTERS_FOR_SKIPPING = 32
# To place a table by ranges, one rank reads all its footers, and then Polars on every rank.
_FOOTERS_FOR_ZONES = 256
# What a skipped row group counts for. Not nothing, so that there is always weight to divide.
_SKIPPED = 1e-6


@dataclass(frozen=True)
class _RowGroups:
    """The row groups of one file, and the work that each is expected to be."""

    rows: Sequence[int]
    weights: Sequence[float]
    rows_to_read: float
    skipped: Sequence[bool] = (False,)

    def row_at(self, fraction: float, share: float) -> int | None:
        total = sum(self.weights)
        group, within = locate_in(self.weights, total * fraction)
        row = sum(self.rows[:group])
        if within:
            # Both neighbours decode a row group that is cut, which beats leaving one idle.
            is_cut = self.weights[group] > total * share
            row += int(self.rows[group] * within) if is_cut else self.rows[group] * round(within)
        return row if row < sum(self.rows) else None


class Columnar:
    """A format whose row counts are known without reading the rows."""

    name = "IPC"
    cuts_at = "row"

    def __init__(self, table: TableProvider) -> None:
        self._table = table

    def split(self, job: ScanRequest) -> Split:
        read_layout, footers = self._layout_reader(job.conditions)
        layout = functools.cache(lambda at: read_layout(job.files[at]))
        if len(job.files) <= _FEW_FILES:
            layouts = list(map(layout, range(len(job.files))))
            found = [(each.rows_to_read, sum(each.weights)) for each in layouts]
        else:
            found = _sizes_from_sample(job, layout, footers)
        rows = sum(rows for rows, _ in found)
        if job.is_tiny(rows) or job.context.size == 1:
            return Split(rows)
        weights = [weight for _, weight in found]

        def locate(at: int, fraction: float, share: float) -> int | None:
            return layout(at).row_at(fraction, share)

        def parts(portions: range) -> list[NativeScanPart]:
            start, stop = portions.start / PORTIONS_PER_RANK, portions.stop / PORTIONS_PER_RANK
            pieces = pieces_between(job, weights, rows, locate, start, stop)
            return [self._part(job, piece) for piece in pieces]

        first = job.context.rank * PORTIONS_PER_RANK
        return Split(rows, parts(range(first, first + PORTIONS_PER_RANK)), parts)

    def sample(self, files: Sequence[File], conditions: Sequence[Expression], rows: int) -> Sample:
        read_layout, _ = self._layout_reader(conditions)
        looked_at = [files[at] for at in evenly_spaced(len(files), _FEW_FILES)]
        layouts = list(map(read_layout, looked_at))
        file, layout = max(zip(looked_at, layouts, strict=True), key=lambda e: e[1].rows_to_read)
        scale = sum(each.weight for each in files) / (sum(each.weight for each in looked_at) or 1)
        start = sum(layout.rows[: locate_in(layout.weights, sum(layout.weights) / 2)[0]])
        total = scale * sum(each.rows_to_read for each in layouts)
        return Sample(self._table.of_files([file]).slice(start, rows), total)

    def zones(
        self, files: Sequence[File], conditions: Sequence[Expression], name: str
    ) -> Sequence[Zone]:
        return ()

    def sorting_columns(self, files: Sequence[File]) -> Set[str]:
        return set()

    def _layout_reader(
        self, conditions: Sequence[Expression]
    ) -> tuple[Callable[[File], _RowGroups], int]:
        """How to read a file's layout, and of how many files a rank should."""
        return self._counted, _FOOTERS_FOR_SIZE

    def _counted(self, file: File) -> _RowGroups:
        rows = count_rows(self._table.of_files([file]))
        return _RowGroups([rows], [file.size or rows], rows)

    def _part(self, job: ScanRequest, piece: Piece) -> NativeScanPart:
        frame = job.table.of_files([job.files[at] for at in piece.files])
        length = None if piece.stop is None else piece.stop - piece.start
        return NativeScanPart(frame if piece.is_whole else frame.slice(piece.start, length))


class Parquet(Columnar):
    name = "Parquet"
    cuts_at = "row group"

    def __init__(self, table: TableProvider, *, uses_statistics: bool) -> None:
        super().__init__(table)
        self._uses_statistics = uses_statistics
        self._footer = functools.lru_cache(_FEW_FILES)(_read_footer)

    def zones(
        self, files: Sequence[File], conditions: Sequence[Expression], name: str
    ) -> Sequence[Zone]:
        if len(files) > _FOOTERS_FOR_ZONES or not self._uses_statistics:
            return ()
        with contextlib.suppress(*UNUSABLE):
            if self._may_be_in_order(files, name):
                read_layout, _ = self._layout_reader(conditions)
                return [
                    zone._replace(weight=weight, is_skipped=is_skipped)
                    for file, layout in zip(files, map(read_layout, files), strict=True)
                    for zone, weight, is_skipped in zip(
                        self._zones(file, name), layout.weights, layout.skipped, strict=True
                    )
                ]
        return ()

    def sorting_columns(self, files: Sequence[File]) -> Set[str]:
        def find() -> set[str]:
            return {
                footer.schema.column(first.column_index).name
                for footer in map(self._footer, looked_at)
                if footer and footer.num_row_groups
                for first in footer.row_group(0).sorting_columns[:1]
                if 0 <= first.column_index < footer.num_columns
            }

        looked_at = files if len(files) <= _FEW_FILES else files[:1]
        return remembered(looked_at, "sorting columns", find)

    def _may_be_in_order(self, files: Sequence[File], name: str) -> bool:
        """A quick look at both ends, which rules out most columns of a large table."""
        if (
            len(files) == 1
            and (footer := self._footer(files[0]))
            and footer.num_row_groups <= _FEW_GROUPS
        ):
            return True
        (first,), (last,) = self._zones(files[0], name, 0), self._zones(files[-1], name, -1)
        return bool(first.high <= last.low or last.high <= first.low)

    def _zones(self, file: File, name: str, group: int | None = None) -> list[Zone]:
        """Of one row group or all, without weights. A `ValueError` if any has no bounds."""
        footer, dtype = self._footer(file), self._table.schema[name]
        groups: Sequence[int] = range(footer.num_row_groups if footer else 0)
        if not groups:
            raise ValueError("no row groups")
        found = statistics_of(footer, groups if group is None else [groups[group]], name)
        low, high = (bounds_in(found, bound, dtype).to_physical() for bound in ("min", "max"))
        if low.has_nulls() or high.has_nulls():
            raise ValueError("no bounds")
        rows = [s.num_values if s.has_null_count and not s.null_count else None for s in found]
        return list(map(Zone, low.to_list(), high.to_list(), itertools.repeat(0.0), rows))

    def _layout_reader(
        self, conditions: Sequence[Expression]
    ) -> tuple[Callable[[File], _RowGroups], int]:
        skipping = PruningPredicate(conditions, self._table.schema)
        read = functools.partial(self._from_footer, skipping)
        return read, _FOOTERS_FOR_SKIPPING if skipping else _FOOTERS_FOR_SIZE

    def _from_footer(self, skipping: PruningPredicate, file: File) -> _RowGroups:
        if (footer := self._footer(file)) is None:
            return self._counted(file)
        groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
        rows = [group.num_rows for group in groups]
        kept = skipping.kept(footer) if len(groups) > 1 or self._has_neighbours else [True]
        factors = [1.0 if is_kept else _SKIPPED for is_kept in kept[: len(groups)]]
        # In the unit of file sizes, which is all that is known of some other files.
        sizes = [group.total_byte_size or group.num_rows for group in groups]
        scale = (file.size or 0) / (sum(sizes) or 1)
        weights = [size * scale * factor for size, factor in zip(sizes, factors, strict=True)]
        rows_to_read = sum(n * f for n, f in zip(rows, factors, strict=True))
        return _RowGroups(rows, weights, rows_to_read, [factor < 1 for factor in factors])

    @property
    def _has_neighbours(self) -> bool:
        """Whether skipping a whole file would leave other work to divide."""
        return len(self._table.files()) > 1


def _read_footer(file: File) -> Any:
    if not file.is_at_hand:
        return None
    try:
        source = file.local_path if file.buffer is None else pyarrow.BufferReader(file.buffer)
        return pyarrow.parquet.ParquetFile(source).metadata
    except (pyarrow.ArrowException, OSError):  # Encrypted, or broken: Polars will say.
        return None


def _sizes_from_sample(
    job: ScanRequest, layout: Callable[[int], _RowGroups], footers: int
) -> list[tuple[float, float]]:
    """The rows and weight of each file, from a sample that the ranks read between them."""
    files, rank, size = job.files, job.context.rank, job.context.size
    sample = evenly_spaced(len(files), footers * size)
    own = sample[len(sample) * rank // size : len(sample) * (rank + 1) // size]
    reports = job.allgather([(layout(at).rows_to_read, sum(layout(at).weights)) for at in own])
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
