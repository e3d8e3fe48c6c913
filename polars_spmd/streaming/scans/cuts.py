"""Divides a list of files into contiguous partitions of equal weight."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polars_spmd.streaming.scans.table import ScanRequest

# A file below this part of a partition goes to one rank whole: cutting it would gain too little.
_SMALL_FILE = 1 / 16


@dataclass(frozen=True)
class Cut:
    """A place in a file, in the format's own unit. Position 0 is always the file's start."""

    file: int
    position: int = 0


@dataclass(frozen=True)
class Piece:
    """Part of one file, or whole files. A `stop` of `None` is the end."""

    files: range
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

    def cut_at(partitions: float) -> Cut:
        if partitions in (0, size):
            return Cut(len(weights) if partitions else 0)
        file, fraction = locate_in(weights, per_rank * partitions)
        if not fraction:
            return Cut(file)
        if weights[file] < per_rank * _SMALL_FILE and not request.splits_finely:
            return Cut(file + round(fraction))
        position = locate(file, fraction, per_rank / weights[file])
        return Cut(file + 1) if position is None else Cut(file, position)

    return _between(cut_at(start), cut_at(stop))


def _between(start: Cut, stop: Cut) -> list[Piece]:
    if start == stop:
        return []
    if start.file == stop.file:
        return [Piece(range(start.file, start.file + 1), start.position, stop.position)]
    pieces = []
    if start.position:
        pieces.append(Piece(range(start.file, start.file + 1), start.position))
    if whole := range(start.file + bool(start.position), stop.file):
        pieces.append(Piece(whole))
    if stop.position:
        pieces.append(Piece(range(stop.file, stop.file + 1), 0, stop.position))
    return pieces
