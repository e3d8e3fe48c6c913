"""A call of one of Polars' sink methods, as it reaches an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError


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
            "Polars leaves this sink_delta to the deltalake package, so every rank would "
            "write and commit all rows. Collect the result, and call write_delta on rank 0 "
            "alone. (Polars 2 writes by itself unless the call merges, has "
            "delta_write_options, or needs a cast.)"
        )
