"""Refuses a result whose rows would not line up with a rank's own copy of an in-memory frame."""

from collections.abc import Iterable
from typing import NamedTuple

from polars_spmd.common.errors import CollectiveMismatchError


class Unaligned(NamedTuple):
    """An in-memory frame whose row order differs between ranks."""

    columns: str
    height: int


def refuse_misaligned(frames: Iterable[Unaligned], height: int) -> None:
    """A caller may put a whole result, of `height` rows, beside its own copy of the frame."""
    for frame in frames:
        if frame.height == height:
            raise CollectiveMismatchError(
                f"the in-memory frame with the columns {frame.columns} has another "
                "row order on some ranks, as after group_by, unique or join. The result has a row "
                "for each of its rows in rank 0's order, so it would not line up with the frame "
                "elsewhere. Sort the frame first, make it with maintain_order=True, or share one "
                "copy with comm.broadcast"
            )
