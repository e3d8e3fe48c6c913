"""Tells whether a LazyFrame ends in a sink, without opening its inputs."""

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.streaming.dsl.document import Document
from polars_spmd.streaming.dsl.references import References


def is_single_sink(frame: object) -> bool:
    """Takes microseconds for any plan: Polars refuses to put a sink on a sink."""
    try:
        if isinstance(frame, pl.LazyFrame):
            polars_compat.sink_batches(frame, bool, True, None)
    except pl.exceptions.InvalidOperationError:
        return True
    return False


def has_sinks(frame: pl.LazyFrame) -> bool:
    """Also knows the result of `collect_all(lazy=True)`, for which it serialises the plan."""
    try:
        return is_single_sink(frame) or "SinkMultiple" in Document(frame, References()).root
    except Exception:  # Not a plan, or one that cannot be serialised.
        return False
