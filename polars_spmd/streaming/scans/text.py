"""Partitions CSV, NDJSON and line scans into whole files, with byte ranges at both ends."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.statistics import Sample
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans.cuts import Piece, pieces_between
from polars_spmd.streaming.scans.damage import PLACE
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.metadata_cache import remembered
from polars_spmd.streaming.scans.records import Records, Text, TextDialect
from polars_spmd.streaming.scans.remote_text import RemoteText
from polars_spmd.streaming.scans.table import FileFormat, ScanPart, ScanRequest, Split, count_rows

# How Polars recognises gzip, zstd and zlib.
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")
_SAMPLE_BYTES = 1 << 16
_PREAMBLE_ROWS = (1, 4, 128, 1 << 14)
_FIRST_BLOCK = 1 << 20
_LARGEST_BLOCK = 1 << 24
# A guess for files whose lines cannot be sampled.
_ROWS_PER_BYTE = 1 / 16
# To count rows Polars asks a source for its first column. With this one first, none is parsed.
_UNPARSED = helper_name("unparsed")

# Reads the text of a whole file with the types of the whole scan. Given a number of rows other
# than 0, it takes the number of columns from those, and gives `None` if that is not the scan's.
Parse = Callable[[bytes, int], pl.LazyFrame | None]


@dataclass(eq=False, repr=False)
class TextFormat(FileFormat):
    """Splits text files at record boundaries. One that is compressed goes to one rank."""

    dialect: TextDialect
    parse: Parse
    cuts_at = "byte range, or by file if compressed or on a web server"

    def split(self, request: ScanRequest) -> Split:
        weights, rows = [file.weight for file in request.files], self._rows_in(request.files)
        if not request.is_worth_splitting(rows):
            return Split(rows)
        opened = functools.cache(lambda at: self._open(request.files[at]))
        # Polars takes a date's format from the first value of each of its own chunks.
        has_dates = any(isinstance(t, pl.Date | pl.Datetime) for t in request.columns.values())
        read_whole = (
            set(range(len(weights))) if has_dates and self.dialect.ignores_errors else set()
        )

        def locate(at: int, fraction: float, _per_rank: float) -> int | None:
            if at in read_whole or (text := opened(at)) is None:
                return None if round(fraction) else 0
            size = len(text.records.text)
            position = text.records.line_start(max(int(size * fraction), text.preamble_end))
            return position if position < size else None

        own = request.context.rank, request.context.rank + 1
        pieces = pieces_between(request, weights, rows, locate, *own)
        starts_quoted, stops_quoted = self._quoting(request, pieces, opened)

        def span_of(piece: Piece) -> tuple[_TextFile, range]:
            text = opened(piece.files.start)
            assert text is not None
            records = text.records
            start = records.record_start(piece.start, starts_quoted) if piece.start else 0
            if piece.stop is None:
                return text, range(start, len(records.text))
            return text, range(start, records.record_start(piece.stop, stops_quoted))

        def has_stray_quote(piece: Piece) -> bool:
            text, span = span_of(piece)
            return text.records.has_stray_quote(span)

        def part(piece: Piece) -> ScanPart:
            if piece.is_whole:
                return ScanPart(self.table.of_files(request.files[piece.files]))
            source = _ByteRange(*span_of(piece), request)
            return ScanPart(register_io_source(source.read, schema=source.schema), source.count)

        if self.dialect.ignores_errors and self.dialect.quote is not None:
            in_doubt = [e.files.start for e in pieces if not e.is_whole and has_stray_quote(e)]
            read_whole.update(*request.second_allgather(in_doubt))
            # The cuts in other files stay where they are.
            pieces = pieces_between(request, weights, rows, locate, *own)
        return Split(rows, list(map(part, pieces)))

    def sample(self, files: Sequence[File], conditions: Sequence[Expression], rows: int) -> Sample:
        return Sample(self.table.of_files(files[:1]).head(rows), self._rows_in(files))

    def _rows_in(self, files: Sequence[File]) -> float:
        def rows_per_byte() -> float:
            sample = _front_of(files[0])
            if not sample or sample.startswith(_COMPRESSED):
                return _ROWS_PER_BYTE
            return max(1, sample.count(self.dialect.eol)) / len(sample)

        density = remembered(files[:1], ("rows per byte", self.dialect.eol), rows_per_byte)
        return sum(file.weight for file in files) * density

    def _open(self, file: File) -> "_TextFile | None":
        """`None` for a file that cannot be cut."""
        if not file.is_at_hand and not file.is_object:
            return None
        contents: Text = file.contents() if file.is_at_hand else RemoteText(file)
        if contents[:4].startswith(_COMPRESSED):
            return None
        records = Records(contents, self.dialect)
        # The preamble has one row of data; more if there is no header and the first rows are short.
        for rows in _PREAMBLE_ROWS:
            width_rows = int(min(rows, self.dialect.width_rows))
            preamble = contents[: records.end_of_preamble(max(width_rows, 1))]
            with contextlib.suppress(pl.exceptions.PolarsError):
                if self.parse(preamble, width_rows) is not None:
                    return _TextFile(file.path, records, preamble, self.parse, width_rows)
        return None

    def _quoting(
        self,
        request: ScanRequest,
        pieces: Sequence[Piece],
        opened: Callable[[int], "_TextFile | None"],
    ) -> tuple[bool, bool]:
        """Whether the lines at which this rank's partition starts and stops are in quoted fields.

        That depends on all the text before them. So each rank tells how its own bytes change
        the state, for either state at their start, and no byte is looked at by two ranks.
        """
        if self.dialect.quote is None:
            return False, False
        change = (False, False) if pieces else (False, True)
        if pieces and (last := pieces[-1]).stop is not None:
            text = opened(last.files.start)
            assert text is not None
            change = text.records.quoting_at(last.start or text.preamble_end, last.stop)
            if not last.start:  # A new file, whatever state the one before it ended in.
                change = (change[0], change[0])
        states = [False]
        for theirs in request.allgather(change):
            states.append(theirs[states[-1]])
        return states[request.context.rank], states[request.context.rank + 1]


def _front_of(file: File) -> bytes:
    if file.is_at_hand:
        return file.contents()[:_SAMPLE_BYTES]
    return file.fetch(0, min(file.size or 0, _SAMPLE_BYTES)) if file.is_object else b""


@dataclass(eq=False, repr=False)
class _TextFile:
    """Parses any run of a file's records, behind a copy of its preamble.

    Polars then treats the header, titles and the number of columns as for the whole file,
    and never takes the first bytes of a record for a byte-order mark or for compression.
    """

    path: str
    records: Records
    preamble: bytes
    parser: Parse
    width_rows: int

    @property
    def preamble_end(self) -> int:
        return len(self.preamble)

    def _parse(self, text: bytes) -> pl.LazyFrame:
        frame = self.parser(text, self.width_rows)
        assert frame is not None  # The preamble decides that.
        return frame

    @functools.cached_property
    def _preamble_rows(self) -> int:
        return count_rows(self._parse(self.preamble))

    def count(self, block: range) -> int:
        return count_rows(self._scan(block)) - self._repeated_rows(block)

    def read(self, block: range, names: Sequence[str]) -> pl.DataFrame:
        try:
            rows = self._scan(block).select(map(column, names)).collect(engine="streaming")
        except pl.exceptions.PolarsError as error:
            place = f"bytes {block.start} to {block.stop} of {escaped(self.path)}"
            raise type(error)(f"{error}{PLACE}{place}.") from None
        # Not in the scan, where a slice miscounts behind a blank first line of NDJSON.
        return rows.slice(self._repeated_rows(block))

    def _repeated_rows(self, block: range) -> int:
        return self._preamble_rows if block.start else 0

    def _scan(self, block: range) -> pl.LazyFrame:
        preamble = self.preamble if block.start else b""
        return self._parse(b"".join([preamble, self.records.view(block.start, block.stop)]))

    def blocks(self, span: range, first_width: int) -> Iterator[range]:
        """Runs of whole records. They start small, in case only a few rows are wanted."""
        start, width = span.start, first_width
        while start < span.stop:
            self.records.prefetch(start, min(span.stop, start + 4 * width))
            known = max(start, self.preamble_end)
            line = min(span.stop, self.records.line_start(known + max(width, self.preamble_end)))
            stop = self.records.record_start(line, self.records.quoting_at(known, line)[0])
            yield range(start, stop)
            start, width = stop, min(4 * width, _LARGEST_BLOCK)


class _ByteRange:
    """Feeds Polars, which cannot scan part of a file, one block of records after another."""

    def __init__(self, text: _TextFile, span: range, request: ScanRequest) -> None:
        table = request.table
        index = table.row_index[0] if table.row_index else None
        self._text = text
        self._span = span
        self._first_width = 1 if request.splits_finely else _FIRST_BLOCK
        self._path_column = table.path_column
        self.schema: Schema = {_UNPARSED: pl.Null()}
        self.schema |= {name: dtype for name, dtype in table.schema.items() if name != index}

    def count(self, context: ExecutionContext, limit: int | None) -> int:
        total = 0
        for block in self._text.blocks(self._span, self._first_width):
            context.check()
            total += self._text.count(block)
            if limit is not None and total >= limit:
                break
        return total

    def read(
        self, names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        try:
            for block in self._text.blocks(self._span, self._first_width):
                rows = self._rows(block, list(self.schema) if names is None else names)
                if limit is not None:
                    rows, limit = rows.head(limit), limit - rows.height
                yield rows if predicate is None else rows.filter(predicate)
                if limit is not None and limit <= 0:
                    return
        finally:
            self._text.records.release()

    def _rows(self, block: range, names: Sequence[str]) -> pl.DataFrame:
        constants = {_UNPARSED: pl.lit(None), self._path_column: pl.lit(self._text.path)}
        if parsed := [name for name in names if name not in constants]:
            rows = self._text.read(block, parsed)
        else:
            rows = pl.DataFrame(height=self._text.count(block))
        added = [constants[name].alias(name) for name in names if name in constants]
        return rows.with_columns(added).select(map(column, names)) if added else rows
