"""Sinks as they reach an engine: as calls of Polars' sink methods, or at the end of a plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.dsl.document import Document
from polars_spmd.streaming.dsl.references import References

LEFT_TO_DELTALAKE = "Polars leaves this sink_delta to the deltalake package"


@dataclass(frozen=True)
class SinkCall:
    """A sink method's name, target and options. `attach` makes the same call on another frame."""

    method: str
    target: Any
    options: dict[str, Any]

    def attach(self, frame: pl.LazyFrame, *, lazy: bool = True) -> Any:
        sink = getattr(frame, self.method)
        return sink(self.target, lazy=lazy, engine="streaming", **self.options)

    @property
    def is_to_file_object(self) -> bool:
        is_path = isinstance(self.target, str | Path | pl.PartitionBy)
        return self.method != "sink_batches" and not is_path


def refuse_delta_from_batches(ranks: int) -> None:
    """Polars hands some Delta writes to deltalake as `collect_batches`, on every rank."""
    if ranks > 1 and polars_compat.is_inside_sink_delta():
        raise SPMDError(
            f"{LEFT_TO_DELTALAKE}, so every rank would write and commit all rows. Use "
            "engine.sink_delta(lf, target, ...), or engine.upsert for a merge"
        )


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
