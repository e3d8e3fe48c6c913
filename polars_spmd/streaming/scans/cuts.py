"""Divides a list of files into contiguous shares of equal weight."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polars_spmd.streaming.scans.table import ScanRequest

# A file below this part of a share goes to one rank whole: cutting it would gain too little.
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


# Given a file, a fraction of its weight, and a share's weight as a fraction of the file's: the
# position at which to cut, or `None` for its end. It must rise with the fraction.
Locate = Callable[[int, float, float], int | None]


def locate_in(weights: Sequence[float], target: float) -> tuple[int, float]:
    """The item in which the running total reaches `target`, and how far into it."""
    ends = list(itertools.accumulate(weights))
    at = bisect.bisect_right(ends, target)
    if at == len(weights):
        return at, 0.0
    return at, max(0.0, 1 - (ends[at] - target) / weights[at])


def own_pieces(
    job: ScanRequest, weights: Sequence[float], rows: float, locate: Locate
) -> list[Piece]:
    """This rank's share. Neighbours work out the cut between them alike, without talking."""
    return pieces_between(job, weights, rows, locate, job.context.rank, job.context.rank + 1)


def pieces_between(
    job: ScanRequest,
    weights: Sequence[float],
    rows: float,
    locate: Locate,
    start: float,
    stop: float,
) -> list[Piece]:
    """`start` and `stop` count in shares: rank 1's share is from 1 to 2."""
    size = job.context.size
    # Under a limit only the front is divided. The last rank has the rest, in case `rows` is off.
    wanted = 1.0 if job.limit is None or not rows else min(1.0, job.limit / rows)
    share = sum(weights) * wanted / size

    def cut_at(shares: float) -> Cut:
        if shares in (0, size):
            return Cut(len(weights) if shares else 0)
        file, fraction = locate_in(weights, share * shares)
        if not fraction:
            return Cut(file)
        if weights[file] < share * _SMALL_FILE and not job.splits_finely:
            return Cut(file + round(fraction))
        position = locate(file, fraction, share / weights[file])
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
