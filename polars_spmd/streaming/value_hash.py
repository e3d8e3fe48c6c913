"""Hashes of a frame's values that every process agrees on."""

import hashlib
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_spmd.streaming.schemas import frame_of, with_strings_for_categories


class ValueHashes(NamedTuple):
    in_order: str
    any_order: str


def hash_values(frame: pl.DataFrame) -> ValueHashes:
    if frame.width == 0 or frame.height == 0:
        return ValueHashes(str(frame.height), str(frame.height))
    portable = [series.cast(with_strings_for_categories(series.dtype)) for series in frame]
    rows = frame_of(portable).hash_rows().to_numpy()
    in_order = hashlib.sha256(np.ascontiguousarray(rows).data).hexdigest()[:16]
    return ValueHashes(in_order, f"{frame.height}:{int(rows.sum()):016x}")
