"""`pl.PartitionBy` in a file system that all ranks share.

Every rank writes its rows to a staging directory. Rank 0 then numbers the parts of each partition
in rank order, which is the table's order, and moves them into place.
"""

import codecs
import io
import os
import shutil
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from polars.io.partition import FileProviderArgs, SinkedPath

from polars_spmd.collectives.errors import SPMDError
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.sinks import earlier_parts, staging
from polars_spmd.streaming.sinks.base import Sink, run_sink
from polars_spmd.streaming.sinks.parts import (
    few_partitions_at_a_time,
    part_name,
    with_keys_together,
)
from polars_spmd.streaming.sinks.targets import PartsTarget

# Not the format's, so that what a killed job leaves behind is never read as a part.
_STAGED_EXTENSION = "staged"


@dataclass(frozen=True)
class _Part:
    # Under the staging directory: the rank, the partition's directories, and a number.
    staged: str
    num_rows: int
    num_bytes: int
    # What to tell the user's provider, if there is one.
    keys: pl.DataFrame | None

    @property
    def partition(self) -> str:
        return os.path.dirname(self.staged.partition("/")[2])

    @property
    def index(self) -> int:
        """Among its rank's parts of the partition."""
        return int(os.path.basename(self.staged).partition(".")[0], 16)


class PartitionedSink(Sink):
    def __init__(self, source: Operator, target: PartsTarget, path: str, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self._target = target
        self._path = os.path.expanduser(path)
        # A provider may count on one file for each key, and name it after the key alone.
        self._shuffles = bool(target.keys) and target.provider is not None
        self._parts: list[_Part] = []
        self._placed: list[SinkedPath] = []
        self._for_file_objects: list[tuple[Path, Any]] = []

    def describe(self) -> str:
        return f"sink {self._target.format} parts to {self._target.path} on every rank"

    def declare(self, exchanges: Exchanges) -> None:
        self._announcement = staging.Announcement(exchanges)
        if self._shuffles:
            self._by_key = exchanges.add(Kind.SHUFFLE, "rows by partition key")
        self._votes = exchanges.add(Kind.ALL_GATHER, "the parts that every rank has written")

    def begin(self, runtime: Runtime) -> None:
        self._base = Path(os.path.realpath(self._path))
        made = staging.stage_beside(self.transaction, self._base) if runtime.is_root else None
        shared = self._announcement.make(runtime, self.transaction, made)
        assert shared is not None
        self._staging = shared

    def write(self, runtime: Runtime, share: Share) -> None:
        if self._shuffles:
            share = with_keys_together(runtime, self._by_key, share, self._target)
        if runtime.is_root or not share.on_root:
            self._write_parts(runtime, share)

    def _write_parts(self, runtime: Runtime, share: Share) -> None:
        keys: dict[str, pl.DataFrame] = {}

        def stage(part: FileProviderArgs) -> str:
            name = part_name(part.index_in_partition, f"{uuid.uuid4().hex}.{_STAGED_EXTENSION}")
            keys[name] = part.partition_keys
            return name

        written: list[SinkedPath] = []
        naming = _STAGED_EXTENSION if self._target.provider is None else stage
        with staging.pinned(self._own_directory(runtime)) as directory:
            for rows in few_partitions_at_a_time(runtime, share, self._target):
                run_sink(
                    runtime, self._target.redirect(rows, directory, written.extend, naming=naming)
                )
        for each in sorted(written, key=lambda each: each.path):
            name = os.path.relpath(each.path, directory)
            staged = f"{runtime.rank}/{name}"
            self._parts.append(_Part(staged, each.num_rows, each.num_bytes, keys.get(name)))

    def _own_directory(self, runtime: Runtime) -> Path:
        directory = self._staging / str(runtime.rank)
        try:
            directory.mkdir()
        except FileNotFoundError:
            raise SPMDError(
                f"rank {runtime.rank} does not see the directory that rank 0 has made for "
                f"{self._target.path}. With pl.PartitionBy every rank writes, so use a file system "
                "that all ranks share, or object storage; a single file needs neither"
            ) from None
        return directory

    def vote(self, runtime: Runtime) -> None:
        parts = [part for theirs in runtime.allgather(self._votes, self._parts) for part in theirs]
        # Without keys, Polars writes one file even for no rows; so has every rank without rows.
        self._parts = [part for part in parts if part.num_rows] or parts[:1]

    def commit(self, runtime: Runtime) -> None:
        if not runtime.is_root:
            return
        by_path = self._name_parts()
        if self._target.provider is None:
            for old in earlier_parts.surplus_parts(self._base, by_path, self._target.extension):
                self.transaction.delete(old, self._staging)
        else:
            earlier_parts.check_provided_paths(self._base, by_path)
        for path, part in by_path.items():
            self.transaction.place(self._staging / part.staged, path, self._staging)
            as_given = os.path.join(self._target.path, path.relative_to(self._base))
            self._placed.append(
                SinkedPath(path=as_given, num_rows=part.num_rows, num_bytes=part.num_bytes)
            )

    def _name_parts(self) -> dict[Path, _Part]:
        by_path: dict[Path, _Part] = {}
        counts: Counter[str] = Counter()
        for part in self._parts:
            # After a shuffle, one rank has numbered all parts of a partition.
            name = self._name(part, part.index if self._shuffles else counts[part.partition])
            counts[part.partition] += 1
            if not isinstance(name, str | Path):
                self._for_file_objects.append((self._staging / part.staged, name))
            elif by_path.setdefault(self._under_base(str(name)), part) is not part:
                raise ValueError(
                    f"the file_path_provider gave '{name}' for two parts, and one would overwrite "
                    "the other; make index_in_partition and every key a part of the path"
                )
        return by_path

    def _name(self, part: _Part, index: int) -> Any:
        if self._target.provider is None:
            return os.path.join(part.partition, part_name(index, self._target.extension))
        assert part.keys is not None
        arguments = FileProviderArgs(index_in_partition=index, partition_keys=part.keys)
        return self._target.provider(arguments)

    def _under_base(self, provided: str) -> Path:
        """With Polars' own checks of a provided path."""
        base = self._target.path
        is_absolute = os.path.isabs(provided) or provided.startswith("file:/")
        joined = Path(provided if is_absolute else os.path.join(base, provided))
        if not joined.is_relative_to(base):
            raise pl.exceptions.ComputeError(
                f"provided path '{provided}' is absolute but does not start with base path '{base}'"
            )
        if ".." in Path(provided).parts:
            raise pl.exceptions.ComputeError(
                f"provided path '{provided}' contained parent dir component '..'"
            )
        return self._base / joined.relative_to(base)

    def upload(self, runtime: Runtime) -> None:
        if self._for_file_objects and self._target.report is not None:
            raise pl.exceptions.ComputeError(
                "paths callback was set but encountered non-path sink target"
            )
        for staged, file in self._for_file_objects:
            with staged.open("rb") as part:
                is_text = isinstance(file, io.TextIOBase)
                source: Any = codecs.getreader("utf-8")(part) if is_text else part
                shutil.copyfileobj(source, file)
            if hasattr(file, "flush"):
                file.flush()

    def report(self, runtime: Runtime) -> None:
        if runtime.is_root and self._target.report is not None:
            self._target.report(sorted(self._placed, key=lambda each: each.path))
