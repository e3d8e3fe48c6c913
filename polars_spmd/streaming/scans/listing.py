"""What rank 0 has found for a scan of object storage, so that no other rank lists it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.storage.store import Stamp


@dataclass(frozen=True, repr=False)
class ListedScan:
    """One version of a scan's objects. Without `scan` it holds no credentials."""

    # In Polars' order. None at all if each rank must resolve the scan itself.
    urls: Sequence[str] = ()
    # `None` for an object that is missing.
    stamps: Sequence[Stamp | None] = ()
    schema: Schema = field(default_factory=dict)
    # A row for each object.
    hive_values: pl.DataFrame | None = None
    # For each bucket, `ObjectStore.server` on rank 0.
    servers: Mapping[str, bytes] = field(default_factory=dict)
    # On the rank that has listed them: the user's scan, in which Polars keeps what it found.
    scan: pl.LazyFrame | None = None
