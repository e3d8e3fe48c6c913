"""Checks a table that is too large to gather, one piece at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import polars as pl

_MODULUS = 1 << 64
_SLICE_ROWS = 1 << 20


@dataclass(frozen=True)
class Digest:
    """Stands for a table. The digests of its pieces, added in order, give that of the whole.

    It is exact, even for floats, and means nothing to another version of Polars.
    """

    schema: str
    rows: int = 0
    # The sum of the rows' hashes, which their order does not affect.
    values: int = 0
    # The sum of the hashes of the ordered columns, and of each of these times its row number.
    keys: int = 0
    order: int = 0

    def __add__(self, later: "Digest") -> "Digest":
        return Digest(
            self.schema if self.schema == later.schema else f"{self.schema} then {later.schema}",
            self.rows + later.rows,
            (self.values + later.values) % _MODULUS,
            (self.keys + later.keys) % _MODULUS,
            (self.order + later.order + self.rows * later.keys) % _MODULUS,
        )


def digest(frame: pl.DataFrame, ordered: Sequence[str] = ()) -> Digest:
    """`ordered` names the columns whose values must also come in the right order."""
    schema = str(frame.schema)
    whole = Digest(schema)
    for piece in frame.iter_slices(_SLICE_ROWS):
        keys = _hashes(piece.select(ordered)) if ordered else np.zeros(0, np.uint64)
        order = keys @ np.arange(len(keys), dtype=np.uint64)
        whole += Digest(schema, len(piece), int(_hashes(piece).sum()), int(keys.sum()), int(order))
    return whole


def joined(pieces: Iterable[Digest]) -> Digest:
    return reduce(add, pieces)


def assert_same_digest(actual: Digest, expected: Digest) -> None:
    if actual.schema != expected.schema:
        raise AssertionError(f"The columns are {actual.schema}, not {expected.schema}.")
    if actual.rows != expected.rows:
        raise AssertionError(f"There are {actual.rows} rows, not {expected.rows}.")
    if actual.values != expected.values:
        raise AssertionError("The values differ.")
    if actual.order != expected.order:
        raise AssertionError("The rows are in the wrong order.")


def _hashes(frame: pl.DataFrame) -> np.ndarray:
    return frame.hash_rows().to_numpy()
