"""The operator that gives each rank its partition of a scan."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import polars as pl

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import row_bytes
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.batch_steps import closed_to_filters
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.statistics import Sample, Zone
from polars_spmd.streaming.runtime import partitioning
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import REPLICATED, SINGLE, PartitionKey, belongs_to
from polars_spmd.streaming.runtime.row_counts import check_count
from polars_spmd.streaming.runtime.sorted_flags import without_sorted_flags
from polars_spmd.streaming.scans import copies
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.even_split import split_evenly
from polars_spmd.streaming.scans.files import File, digest
from polars_spmd.streaming.scans.metadata_cache import remembered
from polars_spmd.streaming.scans.ranges import OwnRange, are_exact, find_range
from polars_spmd.streaming.scans.table import FileFormat, ScanPart, ScanRequest, TableProvider
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot

# Rank 0 reads a head of up to this many rows alone, which touches nothing behind them.
_SHORT_HEAD = 1 << 16
# For such a head, copies of larger files are not read to their ends just to compare them.
_COMPARED_FOR_HEAD = 1 << 28
_BYTES_PER_ROW = 32

_T = TypeVar("_T")


class FileScan(Source):
    """Reads files of any `FileFormat`. The ranks first check that they see the same ones."""

    # Cleared where only filters of our own making would reach it.
    skips_by_statistics = True
    # Set where it is joined to a filtered table, whose keys Polars should send into it.
    takes_join_filters = False
    # Then the columns that those keys may reach, and whose bounds must be checked first.
    join_keys: Set[str] = frozenset()
    # What `partition` gives, if another thread has been set to get it.
    prefetched: Future[Partition] | None = None

    def __init__(self, file_format: FileFormat) -> None:
        super().__init__([], file_format.table.schema)
        self.table = file_format.table
        self.format = file_format
        self._schema_digest = digest(self.table.schema)
        self._files: Sequence[File] = ()
        self._odd_rank: int | None = None
        # For each rank, which copy of the files it has.
        self._copies: Sequence[bytes] = ()
        # Those that each rank has listed for itself.
        self._objects: Sequence[InputFile] = ()

    def describe(self) -> str:
        sources = f"{self.format.name} {listed(self.table.names, 2)}"
        head = "" if self._limit is None else f", first {self._limit} rows"
        return f"scan {sources} by {self.format.cuts_at}{head}: {listed(self.schema)}"

    @property
    def is_remote(self) -> bool:
        return any(local_path(name) is None for name in self.table.names)

    @property
    def _ignores_statistics(self) -> bool:
        return self.table.has_statistics and not self.skips_by_statistics

    @property
    def _table_to_read(self) -> TableProvider:
        return self.table.without_statistics() if self._ignores_statistics else self.table

    def forms(self) -> list[pl.LazyFrame]:
        return [self._guarded(self.selected(self.table.scan))]

    @property
    def _limit(self) -> int | None:
        return min((n for n in (self.table.n_rows, self.row_limit) if n is not None), default=None)

    @property
    def _row_index(self) -> tuple[str, int] | None:
        index = self.table.row_index
        return index if index and index[0] in self.schema else None

    @property
    def _needs_positions(self) -> bool:
        return self._limit is not None or self._row_index is not None

    def observe(self) -> Any:
        # A file that the filter rules out still counts towards the positions of later rows.
        self._files = self.table.files(() if self._needs_positions else self.conditions)
        first = redacted(self._files[0].path) if self._files else listed(self.table.names, 2)
        seen = digest(copies.file_versions(self._files))
        return first, self._schema_digest, seen, copies.identify(self._files)

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        paths = [file.path for file in self._files if file.buffer is None]
        files = snapshot.files_of(self.table.serialised, paths)
        if not any(file.is_listed for file in self._files):
            self._objects = [file for file in files if isinstance(file.store, ObjectStore)]
        return files

    def agree(self, observations: Sequence[Any]) -> None:
        self._copies = [each[-1] for each in observations]
        observations = [each[:-1] for each in observations]
        root_first, root_schema, _ = observations[ROOT]
        for rank, (first, schema, _) in enumerate(observations):
            if schema != root_schema:
                raise CollectiveMismatchError(
                    f"the scan that starts with {first} on rank {rank} has other columns or types "
                    f"than the one that starts with {root_first} on rank 0. {copies.SAME_FILES}"
                )
        odd = (rank for rank, seen in enumerate(observations) if seen != observations[ROOT])
        self._odd_rank = next(odd, None)

    @property
    def is_one_file(self) -> bool:
        return len(self._files) == 1 and self._odd_rank is None

    @property
    def can_be_replicated(self) -> bool:
        return not self._needs_positions and not self.is_remote and self._odd_rank is None

    @property
    def can_be_shared(self) -> bool:
        """Whether it reads all rows of all the table's files."""
        is_whole = len(self._files) == len(self.table.files())
        return is_whole and not self._needs_positions and self._odd_rank is None

    @property
    def can_be_prefetched(self) -> bool:
        is_plain = bool(self.schema) and not self._needs_positions and self._odd_rank is None
        return is_plain and self.is_remote and self.format.is_columnar

    @property
    def read_bytes(self) -> float:
        read = self.schema if self.format.is_columnar else self.table.schema
        return self.estimate_rows() * row_bytes(read)

    @property
    def stored_bytes(self) -> float:
        # Ranks that see other files have not agreed on any size.
        return sum(file.weight for file in self._files) if self._odd_rank is None else 0

    def sample(self, rows: int) -> Sample | None:
        if self._odd_rank is not None or self._needs_positions or not self._files:
            return None
        return self.format.sample(self._files, self.conditions, rows)

    def remembered(self, question: object, find: Callable[[], _T]) -> _T:
        if self._needs_positions or self._odd_rank is not None or not self._files:
            return find()
        return remembered(self._files, (question, self._schema_digest), find)

    def zones(self, name: str) -> Sequence[Zone]:
        values = self.table.hive_values(name, self._files)
        if values is None:
            return self.format.zones(self._files, self.conditions, name)
        if values.has_nulls():
            return ()
        pairs = zip(values.to_physical(), self._files, strict=True)
        return [Zone(value, value, file.weight) for value, file in pairs]

    def key_bounds_hold(self, context: ExecutionContext) -> bool:
        """Whether a join's keys may skip row groups, by this rank's part of the check."""
        added = self.table.path_column, self._row_index and self._row_index[0]
        names = [
            name
            for name in sorted(self.join_keys)
            if name not in added and self.table.hive_values(name, self._files) is None
        ]
        if not (names and self._files):
            return True
        if self._limit is not None or self._odd_rank is not None:
            return False
        conditions = () if self._needs_positions else self.conditions
        with suppress(*READ_ERRORS):  # For the scan to report, if it gets that far.
            return self.format.bounds_hold(context, self._files, names, conditions)
        return False

    def estimate_rows(self, *input_rows: float) -> float:
        rows = self.statistics.rows if self.statistics else self.stored_bytes / _BYTES_PER_ROW
        return rows if self._limit is None else min(rows, self._limit)

    def declare(self, exchanges: Exchanges) -> None:
        self._metadata, self._check, self._contents = (
            exchanges.add_minor("what the files hold") for _ in range(3)
        )
        if self._needs_positions:
            self._counts = exchanges.add(Kind.ALL_GATHER, "row counts")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        prefetched, self.prefetched = self.prefetched, None
        partition = self.partition(context) if prefetched is None else prefetched.result()
        if self.format.is_columnar:
            partition = partition.replace(rereadable_from="network" if self.is_remote else "disk")
        if self.takes_join_filters or context.on_gpu or not (flagged := self._flagged):
            return partition
        return partition.through(lambda frame: without_sorted_flags(frame, flagged))

    @property
    def _flagged(self) -> Set[str]:
        """A rank's partition would keep a false sorted flag on these that the whole table loses."""
        return self.format.sorting_columns(self._files) & self.schema.keys()

    @property
    def file_weights(self) -> list[int]:
        """Empty unless its files can be read apart from each other, and no join filters them."""
        is_apart = not (self._needs_positions or self.takes_join_filters or self.range_key)
        return [file.weight for file in self._files] if is_apart and self._odd_rank is None else []

    def of_files(self, positions: range) -> pl.LazyFrame:
        files = self._files[positions.start : positions.stop]
        frame = self._joined([self._table_to_read.of_files(files)] if files else [])
        return without_sorted_flags(frame, self._flagged) if self._flagged else frame

    def partition(self, context: ExecutionContext) -> Partition:
        """Collective: this rank's rows, as yet unread."""
        if (odd := self._odd_rank) is not None:  # Only now do lists of files travel, and only two.
            own = copies.file_versions(self._files) if context.rank in (ROOT, odd) else None
            seen = context.allgather(self._metadata, own)
            difference = copies.difference(odd, seen[odd], seen[ROOT])
            raise CollectiveMismatchError(f"{difference}. {copies.SAME_FILES}")
        limit = self._limit
        is_short = limit is not None and limit <= _SHORT_HEAD and context.settings.spread_rows
        if self._objects:
            copies.compare_objects(context, self._contents, self._objects)
        elif not is_short or self.stored_bytes <= _COMPARED_FOR_HEAD:
            copies.compare(context, self._contents, self._files, self._copies)
        if is_short or not self._files:
            return self._on_root(context, limit or 0)
        if self.statistics and context.size == 1:
            return self._on_root(context, self.statistics.rows)
        if self.is_replicated:
            whole = self._table_to_read.of_files(self._files)
            return Partition(self._joined([whole]), self.estimate_rows(), REPLICATED)
        if self.range_key and (by_range := self._by_range(context, self.range_key)):
            return by_range
        is_pruned = not self._needs_positions and context.size > 1
        conditions = self.conditions if is_pruned else ()
        expected = self.join_conditions if is_pruned else ()
        # Text is never read by range, and nothing else needs a second exchange.
        gathers = (partial(context.allgather, each) for each in (self._metadata, self._check))
        table, files = self._table_to_read, self._files
        request = ScanRequest(
            context, table, self.schema, files, conditions, expected, limit, *gathers
        )
        is_even = context.settings.splits_evenly and context.size > 1
        split = split_evenly(self.format, request) if is_even else self.format.split(request)
        rows = split.rows if limit is None else min(split.rows, limit)
        if split.parts is None and self._is_worth_replicating(context, rows):
            return Partition(self._joined([table.of_files(files)]), rows, REPLICATED)
        if split.parts is None or not self.schema:
            return self._on_root(context, rows)
        if self._needs_positions:
            return Partition(self._positioned(context, split.parts), rows)
        scans = [part.frame for part in split.parts]
        partition = Partition(self._joined(scans), rows)
        if context.on_gpu:
            return partition.replace(scans=self._projected(scans))
        if self.ordered or (portions := split.portions) is None:
            return partition
        return partition.replace(unread=lambda at: self._joined([p.frame for p in portions(at)]))

    def look_for_damage(self, context: ExecutionContext, search: DamageSearch) -> None:
        """After an error on this rank. It begins near the rank's own partition."""
        conditions = [] if self._needs_positions else [each.polars for each in self.conditions]

        def read(files: Sequence[File], gives_up: Callable[[], bool]) -> None:
            context.check()
            rows = self._joined([self.table.of_files(files)]).filter(True, *conditions)
            rows.sink_batches(lambda _: context.stopped or gives_up(), engine="streaming")

        search.look_at(self._files, read, len(self._files) * context.rank // context.size)

    def _by_range(self, context: ExecutionContext, key: PartitionKey) -> Partition | None:
        """Collective. `None` if the rows are not where the footers say."""
        (name,) = key.names
        span = None
        # A hive key's values are those in the paths, to Polars as well.
        if self.table.hive_values(name, self._files) is None:
            own = self._own_range(context, key)
            if not are_exact(context.allgather(self._check, own)):
                context.recorder.note("statistics disagree with the rows")
                return None
            span = own.span
        if span is None:
            whole = self._joined([self.table.of_files(self._files)])
            frame = whole.filter(belongs_to(context.rank, name, key))
            frame = closed_to_filters(frame) if self._ignores_statistics else frame
        else:
            frame = self._joined([self._table_to_read.of_files(self._files)]).slice(*span)
        return Partition(frame, self.estimate_rows(), partitioning.Partitioning(keys=(key,)))

    def _own_range(self, context: ExecutionContext, key: PartitionKey) -> OwnRange:
        (name,) = key.names
        assert self.statistics is not None
        zones = self.statistics.zones[name]
        # Only rows that pass the filter have to be in place, but to apply it takes more columns.
        skips_most = 2 * sum(zone.is_skipped for zone in zones) > len(zones)
        conditions = self.conditions if skips_most else ()

        def find() -> OwnRange:
            whole = self._joined([self.table.of_files(self._files)])
            return find_range(context, whole, key, zones, [each.polars for each in conditions])

        question = (key, context.rank, [each.encoded for each in conditions], self._schema_digest)
        return remembered(self._files, question, find)

    def _on_root(self, context: ExecutionContext, rows: float) -> Partition:
        if not context.is_root:
            return Partition(self.empty, rows, SINGLE)
        frame = self._guarded(self.selected(self.table.scan))
        if self._ignores_statistics and self._files:
            if self._needs_positions:
                frame = closed_to_filters(frame)
            elif self.schema:
                frame = self._joined([self._table_to_read.of_files(self._files)])
        return Partition(frame, rows, SINGLE)

    def _projected(self, parts: Sequence[pl.LazyFrame]) -> list[pl.LazyFrame]:
        """At least one frame, with the columns that are read but for the row index."""
        schema = self.table.schema
        index = self.table.row_index[0] if self.table.row_index else None
        names = [name for name in self.schema if name != index] or list(schema)[1:2]
        frames = [part.select(map(column, names)) for part in parts]
        return frames or [pl.LazyFrame(schema={name: schema[name] for name in names})]

    def _joined(self, parts: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        frames = self._projected(parts)
        return self._guarded(frames[0] if len(frames) == 1 else pl.concat(frames))

    def _guarded(self, scan: pl.LazyFrame) -> pl.LazyFrame:
        """Polars 1.44 panics on a filter in a Parquet scan of 128-bit integers.

        It may get filters here that it would not have moved so far itself.
        """
        is_wide = any(dtype in (pl.Int128, pl.UInt128) for dtype in self.schema.values())
        return closed_to_filters(scan) if is_wide and IS_POLARS_1 else scan

    def _positioned(self, context: ExecutionContext, parts: Sequence[ScanPart]) -> pl.LazyFrame:
        """Apply the limit and the row index. Counting first keeps the rows out of memory."""
        limit = self._limit
        needs_count = limit is not None or context.rank < context.size - 1
        counts = [part.count(context, limit) if needs_count else 0 for part in parts]
        before = sum(context.allgather(self._counts, sum(counts))[: context.rank])
        frames = [part.frame for part in parts]
        if limit is not None:
            # Part by part, since Polars 1 miscounts the rows of the head of a concat.
            starts = zip(frames, itertools.accumulate(counts, initial=before), strict=False)
            frames = [frame.head(limit - start) for frame, start in starts if start < limit]
        frame = self._joined(frames)
        if self._row_index is not None:
            name, offset = self._row_index
            end = before + sum(counts)
            end = end if limit is None else min(end, limit)
            check_count(offset + end, "the row index of a scan")
            frame = frame.with_row_index(name, offset + before)
        return self.selected(frame)


@contextmanager
def naming_damaged_files(
    operators: Sequence[Operator], context: ExecutionContext
) -> Iterator[None]:
    """Around a query's work. Polars' error for a damaged file does not name the file."""
    started = time.monotonic()
    try:
        yield
    except READ_ERRORS as error:
        search = DamageSearch(error, time.monotonic() - started)
        for scan in operators:
            if isinstance(scan, FileScan) and not context.stopped:
                scan.look_for_damage(context, search)
        raise
