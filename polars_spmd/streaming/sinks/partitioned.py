"""`pl.PartitionBy`, in object storage or in a file system that all ranks share.

Every rank stages its own rows. Rank 0 then numbers the parts of each partition in rank order, which
is the table's order, and commits them.
"""

import codecs
import errno
import io
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.files import digest
from polars_spmd.streaming.sinks import earlier_parts
from polars_spmd.streaming.sinks.base import run_sink
from polars_spmd.streaming.sinks.kept_files import KeptFiles
from polars_spmd.streaming.sinks.parts import ByOutputPartition, few_partitions_at_a_time, part_name
from polars_spmd.streaming.sinks.staged import StagedSink
from polars_spmd.streaming.sinks.targets import PartsTarget
from polars_spmd.streaming.storage.local import LOCAL, os_error
from polars_spmd.streaming.storage.paths import EVERYTHING, FOLDER, RESERVED, is_url
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.store import Target

# Polars' number for a part thus becomes a directory, and its file gets a name that no scan reads.
_STAGED_EXTENSION = f"staged/{RESERVED}part"


@dataclass(frozen=True)
class _Part:
    # In the staging directory: the rank's own, the partition's directories, a number and a name.
    staged: str
    num_rows: int
    num_bytes: int
    # What to tell the user's provider, if there is one.
    keys: pl.DataFrame | None

    @property
    def partition(self) -> str:
        return "/".join(self.staged.split("/")[1:-2])

    @property
    def key_texts(self) -> list[str]:
        return [] if self.keys is None or self.keys.is_empty() else [*map(str, self.keys.row(0))]

    @property
    def index(self) -> int:
        """Among its rank's parts of the partition."""
        return int(self.staged.split("/")[-2].partition(".")[0], 16)


class PartitionedSink(StagedSink):
    needs_origin = True

    def __init__(self, source: Operator, target: PartsTarget, *, in_order: bool) -> None:
        super().__init__(source, target, in_order=in_order)
        self._target = target
        # A provider may count on one file for each key, and name it after the key alone. In object
        # storage, each further part costs requests.
        self._shuffles = bool(target.keys) and (
            target.provider is not None or target.store != LOCAL
        )
        self._parts: list[_Part] = []
        self._for_file_objects: list[tuple[Path, Any]] = []

    def describe(self) -> str:
        return f"sink {self._target.format} parts to {self.shown_path} on every rank"

    def strategies(self) -> Strategies:
        return {"shuffled": [ByOutputPartition(self._target.keys)]} if self._shuffles else {}

    def declare(self, exchanges: Exchanges) -> None:
        super().declare(exchanges)
        self._votes = exchanges.add(Kind.ALL_GATHER, "the parts that every rank has written")
        self._origins = exchanges.add_minor("the files that the rows come from")

    def locate(self, context: ExecutionContext) -> tuple[Target, ListedSource]:
        store = self._target.store
        base = store.resolve(self._target.store_path)
        return Target(store, base, FOLDER), ListedSource(store, base, EVERYTHING)

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        if context.is_root or not partition.on_root:
            self._write_parts(context, partition)

    def _write_parts(self, context: ExecutionContext, partition: Partition) -> None:
        keys: dict[str, pl.DataFrame] = {}

        def stage(part: pl.FileProviderArgs) -> str:
            name = part_name(part.index_in_partition, f"{uuid.uuid4().hex}.{_STAGED_EXTENSION}")
            keys[name] = part.partition_keys
            return name

        written: list[polars_compat.SinkedPath] = []
        naming = _STAGED_EXTENSION if self._target.provider is None else stage
        own = f"{self.name}-{context.rank}"
        with ExitStack() as stack:
            try:
                directory = stack.enter_context(self.staging.writing(own))
            except FileNotFoundError:
                raise SPMDError(
                    f"rank {context.rank} does not see the directory that rank 0 has made for "
                    f"{self.shown_path}. With pl.PartitionBy every rank writes, so use a file "
                    "system that all ranks share, or object storage; a single file needs neither"
                ) from None
            for rows in few_partitions_at_a_time(context, partition, self._target):
                run_sink(
                    context, self._target.redirect(rows, directory, written.extend, naming=naming)
                )
        for each in sorted(written, key=lambda each: each.path):
            name = each.path.removeprefix(f"{directory}/")
            self._parts.append(
                _Part(f"{own}/{name}", each.num_rows, each.num_bytes, keys.get(name))
            )

    def vote(self, context: ExecutionContext) -> None:
        inputs = sorted(url for url, kind in self.origin.items() if kind == self._target.format)
        votes = context.allgather(self._votes, (self._parts, digest(inputs)))
        parts = [part for theirs, _ in votes for part in theirs]
        # Without keys, Polars writes one file even for no rows; so has every rank without rows.
        self._parts = [part for part in parts if part.num_rows] or parts[:1]
        digests = [theirs for _, theirs in votes]
        if len(set(digests)) > 1:  # As after `partitioned`. Each list travels once.
            own = inputs if digests.index(digests[context.rank]) == context.rank else []
            inputs = [url for theirs in context.allgather(self._origins, own) for url in theirs]
        self._inputs = inputs

    def prepare(self, context: ExecutionContext) -> None:
        if context.is_root:
            by_path = self._name_parts()
            self.transaction.add(self.staging.target, partial(self._choose, by_path))
            self.written = [
                polars_compat.SinkedPath(
                    path=os.path.join(self._target.path, path),
                    num_rows=part.num_rows,
                    num_bytes=part.num_bytes,
                )
                for path, part in sorted(by_path.items())
            ]
        super().prepare(context)

    def _choose(
        self, new: Mapping[str, _Part], found: Collection[str], new_since: Collection[str]
    ) -> dict[str, str | None]:
        target, surplus = self._target, set()
        if target.provider is None:
            surplus = earlier_parts.surplus_parts(self.shown_path, found, new, target.extension)
        files = KeptFiles(
            target,
            self.staging.target.folder,
            kept=set(found) - surplus - new.keys(),
            replaced=sorted(surplus.union(path for path in new if path in found)),
            staged_urls={
                p: target.store.url(f"{self.staging.path}/{e.staged}") for p, e in new.items()
            },
            new_rows=sum(part.num_rows for part in new.values()),
        )
        files.check_inputs(self._inputs, new_since)
        files.refuse_other_partitions()
        files.refuse_other_programs_parts()
        if target.provider is not None:
            keys = {path: part.key_texts for path, part in new.items()}
            earlier_parts.check_provided_paths(self.shown_path, found, keys)
        return {path: part.staged for path, part in new.items()} | dict.fromkeys(sorted(surplus))

    def _name_parts(self) -> dict[str, _Part]:
        by_path: dict[str, _Part] = {}
        counts: Counter[str] = Counter()
        for part in self._parts:
            # After a shuffle, one rank has numbered all parts of a partition.
            name = self._name(part, part.index if self._shuffles else counts[part.partition])
            counts[part.partition] += 1
            if not isinstance(name, str | Path):
                self._keep_for_file_object(part, name)
            elif by_path.setdefault(self._under_base(str(name)), part) is not part:
                raise ValueError(
                    f"the file_path_provider gave {str(name)!r} for two parts, and one would "
                    "overwrite the other; make index_in_partition and every key a part of the path"
                )
        return by_path

    def _keep_for_file_object(self, part: _Part, file: Any) -> None:
        if self._target.store != LOCAL:
            raise SPMDError(
                "under a base path in object storage, a file_path_provider must return paths; "
                "for file objects, give a local base path"
            )
        if self._target.report is not None:
            raise pl.exceptions.ComputeError(
                "paths callback was set but encountered non-path sink target"
            )
        self._for_file_objects.append((Path(self.staging.path, part.staged), file))

    def _name(self, part: _Part, index: int) -> Any:
        if self._target.provider is None:
            return os.path.join(part.partition, part_name(index, self._target.extension))
        assert part.keys is not None
        arguments = pl.FileProviderArgs(index_in_partition=index, partition_keys=part.keys)
        return self._target.provider(arguments)

    def _under_base(self, provided: str) -> str:
        """With Polars' own checks of a provided path."""
        base = self._target.path
        is_absolute = os.path.isabs(provided) or is_url(provided)
        joined = Path(provided if is_absolute else os.path.join(base, provided))
        if not joined.is_relative_to(base):
            raise pl.exceptions.ComputeError(
                f"provided path '{provided}' is absolute but does not start with base path '{base}'"
            )
        if ".." in Path(provided).parts:
            raise pl.exceptions.ComputeError(
                f"provided path '{provided}' contained parent dir component '..'"
            )
        if not (relative := joined.relative_to(base)).parts:
            raise os_error(errno.EISDIR, self.shown_path)
        return str(relative)

    def publish(self, context: ExecutionContext) -> None:
        for staged, file in self._for_file_objects:
            with staged.open("rb") as part:
                is_text = isinstance(file, io.TextIOBase)
                source: Any = codecs.getreader("utf-8")(part) if is_text else part
                shutil.copyfileobj(source, file)
            if hasattr(file, "flush"):
                file.flush()
