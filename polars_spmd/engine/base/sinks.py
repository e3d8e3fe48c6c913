"""The methods by which Polars hands a sink to an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base.affinity import is_local_work


@dataclass(frozen=True)
class SinkCall:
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


class SinkingEngine(pl.Engine):
    """Polars' own method checks and encodes the options, so none is named here."""

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, optimizations: pl.QueryOptFlags) -> None:
        raise NotImplementedError

    def sink_parquet(self, lf: pl.LazyFrame, path: Any, **options: Any) -> Any:
        return self._sink("sink_parquet", lf, path, **options)

    def sink_ipc(self, lf: pl.LazyFrame, path: Any, **options: Any) -> Any:
        return self._sink("sink_ipc", lf, path, **options)

    def sink_csv(self, lf: pl.LazyFrame, path: Any, **options: Any) -> Any:
        return self._sink("sink_csv", lf, path, **options)

    def sink_ndjson(self, lf: pl.LazyFrame, path: Any, **options: Any) -> Any:
        return self._sink("sink_ndjson", lf, path, **options)

    def sink_batches(self, lf: pl.LazyFrame, function: Any, **options: Any) -> Any:
        return self._sink("sink_batches", lf, function, **options)

    def _sink(
        self,
        method: str,
        lf: pl.LazyFrame,
        target: Any,
        *,
        optimizations: pl.QueryOptFlags,
        lazy: bool = False,
        **options: Any,
    ) -> pl.LazyFrame | None:
        sink = SinkCall(method, target, options)
        if lazy:  # Polars 2 builds a lazy sink without asking the engine.
            return sink.attach(lf)  # type: ignore[no-any-return]
        if is_local_work(self, optimizations):
            return sink.attach(lf, lazy=False)  # type: ignore[no-any-return]
        try:
            self._write(lf, sink, optimizations)
        except (OSError, pl.exceptions.ComputeError) as error:
            name = getattr(target, "name", None) if sink.is_to_file_object else None
            if isinstance(name, str):
                error.add_note(f"The sink's file object is {name!r}.")
            raise
        return None


def refuse_delta_from_batches(ranks: int) -> None:
    """Polars hands some Delta writes to deltalake as `collect_batches`, on every rank."""
    if ranks > 1 and polars_compat.is_inside_sink_delta():
        raise SPMDError(
            "Polars leaves this sink_delta to the deltalake package, so every rank would "
            "write and commit all rows. Collect the result, and call write_delta on rank 0 "
            "alone. (Polars 2 writes by itself unless the call merges, has "
            "delta_write_options, or needs a cast.)"
        )
