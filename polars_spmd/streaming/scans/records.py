"""Finds where the records of a text file end, by the rules that Polars splits its own chunks by.

Each quote character opens or closes a quoted field, wherever it stands, unless it is in a
comment. A line end inside a quoted field ends no record.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from polars_spmd.streaming.scans.remote_text import RemoteText

Text = bytes | mmap.mmap | RemoteText

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_FIRST_WINDOW = 1 << 12
_LARGEST_WINDOW = 1 << 20


@dataclass(frozen=True)
class TextDialect:
    """The options of a text scan that decide where its records begin and end."""

    eol: bytes = b"\n"
    quote: bytes | None = None
    comment: bytes | None = None
    separator: bytes = b","
    # Lines at the top in which quotes mean nothing, then records that are not data.
    skipped_lines: int = 0
    skipped_records: int = 0
    # Without a header, the widest of so many first rows gives the columns. 0 if no row does.
    width_rows: float = 0
    # What Polars makes of a malformed row, instead of an error, depends on the rows around it.
    ignores_errors: bool = False


@dataclass(frozen=True)
class _LineRecords:
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]
    # Whether each line ends inside a quoted field.
    quoted: NDArray[np.bool_]
    is_comment: NDArray[np.bool_]


class Records:
    """Finds record boundaries in the bytes of one text file.

    Methods take positions at the start of a line, and whether that is in a quoted field.
    """

    def __init__(self, text: Text, dialect: TextDialect) -> None:
        self.text = text
        self._dialect = dialect

    def view(self, start: int, stop: int) -> bytes | memoryview:
        """Without a copy, if the text is at hand."""
        if isinstance(self.text, RemoteText):
            return self.text[start:stop]
        return memoryview(self.text)[start:stop]

    def prefetch(self, start: int, stop: int) -> None:
        if isinstance(self.text, RemoteText):
            self.text.prefetch(start, stop)

    def release(self) -> None:
        """Free what has been fetched."""
        if isinstance(self.text, RemoteText):
            self.text.release()

    def _array(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.view(start, stop), np.uint8)

    def line_start(self, position: int) -> int:
        """The first one at or after any `position` above 0, or else the end of the text."""
        return self.text.find(self._dialect.eol, position - 1) + 1 or len(self.text)

    def record_start(self, position: int, quoted: bool) -> int:
        """The first one at or after `position`, or else the end of the text."""
        if not quoted:
            return position
        for lines in self._windows(position, quoted):
            if not lines.quoted.all():
                return int(lines.ends[lines.quoted.argmin()])
        return len(self.text)

    def quoting_at(self, start: int, stop: int) -> tuple[bool, bool]:
        """Whether `stop` is in a quoted field if `start` is not, and if it is."""
        quote, comment = self._dialect.quote, self._dialect.comment
        outside, inside = False, True
        while quote is not None and start < stop:
            self.prefetch(start, stop)
            begin, start = start, self._window_end(start, stop)
            if self.text.find(quote, begin, start) < 0:
                continue
            if comment is not None and comment in self.text[begin:start]:
                lines = {each: self._lines(begin, start, each) for each in {outside, inside}}
                outside, inside = bool(lines[outside].quoted[-1]), bool(lines[inside].quoted[-1])
            elif np.count_nonzero(self._array(begin, start) == quote[0]) % 2:
                outside, inside = not outside, not inside
        return outside, inside

    def end_of_preamble(self, rows: int) -> int:
        """A record start behind titles, comments, the header and at least `rows` rows of data."""
        missing = self._dialect.skipped_records + rows
        for lines in self._windows(self._first_record(), quoted=False):
            # Polars counts blank lines in some places only. Never counting them errs late.
            window = self._array(lines.starts[0], lines.ends[-1])
            has_text = np.logical_or.reduceat(window > ord(" "), lines.starts - lines.starts[0])
            ends = lines.ends[has_text & ~lines.quoted & ~lines.is_comment]
            if missing <= len(ends):
                return int(ends[missing - 1])
            missing -= len(ends)
        return len(self.text)

    def has_stray_quote(self, span: range) -> bool:
        """Whether a quote in these records, or soon after, neither opens nor closes a whole field.

        Polars' parser takes that for text, and so finds other records than its splitter does.
        """
        dialect = self._dialect
        if dialect.quote is None or self.text.find(dialect.quote, span.start, span.stop) < 0:
            return False
        may_precede = list(dialect.separator + dialect.eol + dialect.quote)
        first, quoted = span.start or self._first_record(), False
        for lines in self._windows(first, quoted):
            start, stop = int(lines.starts[0]), int(lines.ends[-1])
            self.prefetch(start, span.stop)
            # With the bytes on either side, which may stand beside a quote.
            origin = max(start - 1, 0)
            text = self._array(origin, stop + 1)
            is_quote = text[start - origin : stop - origin] == dialect.quote[0]
            quotes = start + np.flatnonzero(is_quote)
            if lines.is_comment.any():
                quotes = quotes[~lines.is_comment[lines.ends.searchsorted(quotes, side="right")]]
            opening, closing = quotes[int(quoted) :: 2], quotes[int(not quoted) :: 2]
            before = text[opening[opening > first] - 1 - origin]
            after = text.take(closing + 1 - origin, mode="clip")
            if not np.isin(before, may_precede).all():
                return True
            if not np.isin(after, [*may_precede, ord("\r")]).all():
                return True
            quoted = bool(lines.quoted[-1])
            if stop >= span.stop and not quoted:
                break
        return quoted

    def _window_end(self, start: int, stop: int) -> int:
        end = start + _LARGEST_WINDOW
        return min(stop, self.line_start(end)) if end < stop else stop

    def _first_record(self) -> int:
        position = self._after_lines(self._dialect.skipped_lines)
        has_mark = self.text[position : position + len(_BYTE_ORDER_MARK)] == _BYTE_ORDER_MARK
        return position + len(_BYTE_ORDER_MARK) * has_mark

    def _after_lines(self, count: int) -> int:
        if not count:
            return 0
        for lines in self._windows(0, quoted=False):
            if count <= len(lines.ends):
                return int(lines.ends[count - 1])
            count -= len(lines.ends)
        return len(self.text)

    def _windows(self, start: int, quoted: bool) -> Iterator[_LineRecords]:
        width = _FIRST_WINDOW
        while start < len(self.text):
            lines = self._lines(start, self.line_start(start + width), quoted)
            yield lines
            start, quoted = int(lines.ends[-1]), bool(lines.quoted[-1])
            width = min(2 * width, _LARGEST_WINDOW)

    def _lines(self, start: int, stop: int, quoted: bool) -> _LineRecords:
        dialect, window = self._dialect, self._array(start, stop)
        ends = np.append(np.flatnonzero(window[:-1] == dialect.eol[0]) + 1, len(window))
        starts = np.append(0, ends[:-1])
        marked = np.full(len(ends), dialect.comment is not None)
        for offset, byte in enumerate(dialect.comment or b""):
            marked &= (starts + offset < ends) & (window.take(starts + offset, mode="clip") == byte)
        if dialect.quote is None:
            return _LineRecords(starts + start, ends + start, np.zeros(len(ends), np.bool_), marked)
        quotes = np.searchsorted(np.flatnonzero(window == dialect.quote[0]), ends) + quoted
        is_odd = np.diff(quotes, prepend=int(quoted)) % 2 == 1
        # A marked line with an odd count ends unquoted either way: as a comment, or by closing
        # the field that it is in. So counting starts afresh behind it.
        uncounted = np.maximum.accumulate(np.where(marked & is_odd, quotes, 0))
        ends_quoted = (quotes - uncounted) % 2 == 1
        is_comment = marked & ~np.append(quoted, ends_quoted[:-1])
        return _LineRecords(starts + start, ends + start, ends_quoted, is_comment)
