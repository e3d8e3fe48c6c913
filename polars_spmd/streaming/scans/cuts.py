"""Divides a list of files into contiguous partitions of equal weight."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polars_spmd.streaming.scans.table import ScanRequest

# A file below this part of a partition goes to one rank whole: cutting it would gain too little.
_SMALL_FILE = 1 / 16


@dataclass(frozen=True)
class Piece:
    """Part of one file, in the format's own unit, or whole files. A `stop` of `None` is the end."""

    files: slice
    start: int = 0
    stop: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.stop is None


# Given a file, a fraction of its weight, and a partition's weight as a fraction of the file's: the
# position at which to cut, or `None` for its end. It must rise with the fraction.
Locate = Callable[[int, float, float], int | None]


def locate_in(weights: Sequence[float], target: float) -> tuple[int, float]:
    """The item in which the running total reaches `target`, and how far into it."""
    ends = list(itertools.accumulate(weights))
    at = bisect.bisect_right(ends, target)
    if at == len(weights):
        return at, 0.0
    return at, max(0.0, 1 - (ends[at] - target) / weights[at])


def pieces_between(
    request: ScanRequest,
    weights: Sequence[float],
    rows: float,
    locate: Locate,
    start: float,
    stop: float,
) -> list[Piece]:
    """`start` and `stop` count in partitions: rank 1's is from 1 to 2.

    Neighbours work out the cut between them alike, without talking.
    """
    size = request.context.size
    # Under a limit only the front is divided. The last rank has the rest, in case `rows` is off.
    wanted = 1.0 if request.limit is None or not rows else min(1.0, request.limit / rows)
    per_rank = sum(weights) * wanted / size

    def cut_at(partitions: float) -> tuple[int, int]:
        """A file, and a position in it. Position 0 is always the file's start."""
        if partitions in (0, size):
            return len(weights) if partitions else 0, 0
        file, fraction = locate_in(weights, per_rank * partitions)
        if not fraction:
            return file, 0
        if weights[file] < per_rank * _SMALL_FILE and not request.splits_finely:
            return file + round(fraction), 0
        position = locate(file, fraction, per_rank / weights[file])
        return (file + 1, 0) if position is None else (file, position)

    (first, begin), (last, end) = cut_at(start), cut_at(stop)
    if first == last:
        return [] if begin == end else [Piece(slice(first, first + 1), begin, end)]
    pieces = []
    if begin:
        pieces.append(Piece(slice(first, first + 1), begin))
    if (first_whole := first + bool(begin)) < last:
        pieces.append(Piece(slice(first_whole, last)))
    if end:
        pieces.append(Piece(slice(last, last + 1), 0, end))
    return pieces
