"""The parts of a slow step's work: those that earlier runs have saved, and those yet to be."""

import bisect
import threading
from collections.abc import Iterable

import polars as pl

from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.executor.checkpoints.pieces import PAYOFF, PieceStore, SavedPiece
from polars_spmd.streaming.memory.tables import joined
from polars_spmd.streaming.storage import termination

# A rank saves its work once that is this fraction of all that it has done, or this many seconds.
_FRACTION, _LONGEST_WAIT = 1 / 20, 20.0
# A step that has run for that long has more to lose, and is saved at a higher cost.
_PAYOFF_OF_LONG_STEP = 5


class SavedRanges:
    """Sound pieces that do not overlap."""

    def __init__(self, store: PieceStore, pieces: Iterable[SavedPiece] = ()) -> None:
        self._store = store
        self._pieces: list[SavedPiece] = []
        for piece in sorted(pieces, key=lambda each: (each.start, -each.stop)):
            if not self._pieces or self._pieces[-1].stop <= piece.start:
                self._pieces.append(piece)
        self._starts = [each.start for each in self._pieces]
        self._last: tuple[SavedPiece, pl.DataFrame] | None = None

    def __len__(self) -> int:
        """The positions that they cover."""
        return sum(each.stop - each.start for each in self._pieces)

    def at(self, position: int) -> SavedPiece | None:
        index = bisect.bisect_right(self._starts, position)
        return (
            self._pieces[index - 1] if index and position < self._pieces[index - 1].stop else None
        )

    def next_start(self, position: int, default: int) -> int:
        index = bisect.bisect_right(self._starts, position)
        return self._starts[index] if index < len(self._starts) else default

    def read(self, piece: SavedPiece) -> pl.DataFrame:
        if self._last is None or self._last[0] != piece:
            self._last = piece, self._store.read(piece)
        return self._last[1]


class UnsavedWork:
    """Collects the results of consecutive runs, and writes them as a piece when that is due.

    Until `close`, SIGTERM waits for it to write what it has.
    """

    def __init__(self, store: PieceStore, key: str, most_bytes: int) -> None:
        self._store, self._key, self._most_bytes = store, key, most_bytes
        self._lock = threading.RLock()
        self._span, self._frames = range(0), list[pl.DataFrame]()
        self._checksum = self._bytes = 0
        self._seconds = self._all_seconds = 0.0
        self._is_closed = self._defers_sigterm = False

    def pays(self, seconds: float, size: float) -> bool:
        """Call it for each run: whether that was worth writing so many bytes, latency apart."""
        self._all_seconds += seconds
        payoff = PAYOFF if self._all_seconds < _LONGEST_WAIT else _PAYOFF_OF_LONG_STEP
        return seconds >= payoff * self._store.speed.seconds_for(size)

    def may_pay(self, seconds: float, size: float) -> bool:
        """Whether such runs will, once the step has taken long."""
        return seconds >= _PAYOFF_OF_LONG_STEP * self._store.speed.seconds_for(size)

    def add(self, span: range, checksum: int, rows: pl.DataFrame, seconds: float) -> None:
        """`checksum` is that of the input rows at the positions `span`."""
        with self._lock:
            if not self._defers_sigterm and not self._is_closed:
                self._defers_sigterm = True
                termination.defer_sigterm(self.close)
            if self._frames and span.start != self._span.stop:
                self.flush()
            self._span = range(self._span.start if self._frames else span.start, span.stop)
            self._frames.append(rows)
            self._checksum += checksum
            self._bytes += bytes_of(rows)
            self._seconds += seconds
            due = max(PAYOFF * self._store.speed.latency, _FRACTION * self._all_seconds)
            if self._seconds >= min(due, _LONGEST_WAIT) or self._bytes >= self._most_bytes:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            frames, self._frames = self._frames, []
            if frames and self._seconds >= self._store.speed.latency:
                rows = joined([each for each in frames if each.height] or frames[:1])
                if self._store.write(
                    self._key, self._span, self._store.tag_of(self._checksum), rows
                ):
                    self._store.saved_seconds += self._seconds
            self._checksum = self._bytes = 0
            self._seconds = 0.0

    def close(self) -> None:
        with self._lock:
            try:
                self.flush()
            finally:
                was_deferring, self._defers_sigterm = self._defers_sigterm, False
                self._is_closed = True
                if was_deferring:
                    termination.allow_sigterm(self.close)
