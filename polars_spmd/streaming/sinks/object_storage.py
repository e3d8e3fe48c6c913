"""Sinks to object storage, where Polars can upload but neither rename nor delete.

So nothing is uploaded until every rank has computed its rows, which wait on a local disk.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
from polars.io.partition import FileProviderArgs, SinkedPath

from polars_spmd.collectives.errors import SPMDError
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.operators.base import Operator, listed
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.secrets import redacted
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.sinks.base import Sink, rows_of, run_sink
from polars_spmd.streaming.sinks.parts import (
    few_partitions_at_a_time,
    is_part,
    part_name,
    with_keys_together,
)
from polars_spmd.streaming.sinks.spool import Spool, SpooledSink
from polars_spmd.streaming.sinks.targets import FileTarget, PartsTarget

_SAMPLE_ROWS = 1 << 14


class ObjectSink(SpooledSink):
    """An object appears, whole, when its upload is complete."""

    def __init__(self, source: Operator, target: FileTarget, *, in_order: bool) -> None:
        written: list[SinkedPath] = []
        super().__init__(
            source,
            f"{target.format} to {redacted(target.path)}",
            lambda rows: target.redirect(rows, target.path, written.extend),
            in_order=in_order,
        )
        self._report = target.report
        self._written = written

    def report(self, runtime: Runtime) -> None:
        if runtime.is_root and self._report is not None:
            self._report(self._written)


class PartitionedObjectSink(Sink):
    """Every part has its final name from the start, so the ranks first divide the names."""

    def __init__(self, source: Operator, target: PartsTarget, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self._target = target
        self._rows_per_file: int | None = None
        self._first_index = 0
        self._spool = Spool()

    def describe(self) -> str:
        return f"sink {self._target.format} parts to {redacted(self._target.path)} on every rank"

    def declare(self, exchanges: Exchanges) -> None:
        if self._target.keys:
            self._by_key = exchanges.add(Kind.SHUFFLE, "rows by partition key")
        self._votes = exchanges.add(Kind.ALL_GATHER, "how many parts every rank has")
        self._uploads = exchanges.add(Kind.ALL_GATHER, "the parts that every rank has written")

    def begin(self, runtime: Runtime) -> None:
        if runtime.is_root and (earlier := self._earlier_parts()):
            raise FileExistsError(
                f"{redacted(self._target.path)} holds parts of an earlier run "
                f"({listed(earlier, 3)}). In object storage they can be neither removed nor "
                "replaced all at once; delete them first, or write under a new prefix"
            )

    def _earlier_parts(self) -> list[str]:
        target = self._target
        base = target.path.rstrip("/") + "/"
        if target.provider is not None:  # Any object may be one that it has named.
            return [path.removeprefix(base) for path in target.find_objects(f"{base}**/*")]
        found = target.find_objects(f"{base}**/*.{target.extension}")
        names = (path.removeprefix(base) for path in found)
        return [name for name in names if is_part(name, target.extension)]

    def write(self, runtime: Runtime, share: Share) -> None:
        if self._target.keys:
            share = with_keys_together(runtime, self._by_key, share, self._target)
        if share.rows is None:
            run_sink(runtime, self._spool.sink(runtime, rows_of(runtime, share)))
            share = share.then(self._spool.scan())
        self._share = share

    def vote(self, runtime: Runtime) -> None:
        rows = self._share.frame.select(pl.len()).collect(engine="streaming").item()
        if rows and not self._target.keys:
            self._rows_per_file = self._fit_rows()
        counts = runtime.allgather(self._votes, -(-rows // (self._rows_per_file or 1)))
        # Without keys, Polars writes one file even for no rows.
        self._has_parts = rows > 0 or (runtime.is_root and not any(counts))
        if not self._target.keys:
            self._first_index = sum(counts[: runtime.rank])

    def _fit_rows(self) -> int:
        """Both limits as a number of rows, from which the number of parts follows."""
        sample = self._share.frame.head(_SAMPLE_ROWS).collect(engine="streaming")
        fitting = self._target.max_bytes * sample.height // max(1, int(sample.estimated_size()))
        return max(1, min(self._target.max_rows, fitting))

    def upload(self, runtime: Runtime) -> None:
        target = self._target
        written: list[SinkedPath] = []
        if self._has_parts:
            self.transaction.will_write_for_good()
            is_default = target.keys and target.provider is None
            for rows in few_partitions_at_a_time(runtime, self._share, target):
                sink = target.redirect(
                    rows,
                    target.path,
                    written.extend,
                    naming=target.extension if is_default else self._name,
                    rows_per_file=self._rows_per_file,
                )
                run_sink(runtime, sink)
        by_rank = runtime.allgather(self._uploads, written)
        self._written = sorted((e for theirs in by_rank for e in theirs), key=lambda e: e.path)
        _refuse_duplicates(self._written)

    def _name(self, part: FileProviderArgs) -> Any:
        index = self._first_index + part.index_in_partition
        if self._target.provider is None:
            return part_name(index, self._target.extension)
        arguments = FileProviderArgs(index_in_partition=index, partition_keys=part.partition_keys)
        name = self._target.provider(arguments)
        if not isinstance(name, str | Path):
            raise SPMDError(
                "under a base path in object storage, a file_path_provider must return paths; "
                "for file objects, give a local base path"
            )
        return name

    def report(self, runtime: Runtime) -> None:
        if runtime.is_root and self._target.report is not None:
            self._target.report(self._written)

    def close(self) -> None:
        self._spool.close()


def _refuse_duplicates(written: Sequence[SinkedPath]) -> None:
    if len({each.path for each in written}) < len(written):
        raise ValueError(
            "the file_path_provider gave one path for two parts, and one has overwritten the "
            "other; make index_in_partition and every key a part of the path"
        )
