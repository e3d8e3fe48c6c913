"""The sink to a `pl.PartitionBy`, in object storage or in a file system that all ranks share.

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
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.collectives.serialization.partitioning import destination
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.schemas import empty_frame, row_bytes, schema_of
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Distribution, Strategies
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.out_of_core.pieces import in_groups
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.scans.files import digest
from polars_spmd.streaming.sinks.base import rows_of
from polars_spmd.streaming.sinks.earlier_parts import check_provided_paths, part_name, surplus_parts
from polars_spmd.streaming.sinks.kept_files import KeptFiles
from polars_spmd.streaming.sinks.sink_run import SinkRun
from polars_spmd.streaming.sinks.staged import StagedSink
from polars_spmd.streaming.sinks.targets import PartsTarget
from polars_spmd.streaming.storage.local import LOCAL, os_error
from polars_spmd.streaming.storage.paths import EVERYTHING, FOLDER, RESERVED, is_url
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.store import Target

# Polars' number for a part thus becomes a directory, and its file gets a name that no scan reads.
_STAGED_EXTENSION = f"staged/{RESERVED}part"
# Polars keeps this many partitions open, and holds up to a row group of each.
_OPEN_PARTITIONS = 128
_ROW_GROUP_ROWS = 1 << 17


class ByOutputPartition(Distribution):
    """Each output partition is on one rank, in order, and is cut into files as in plain Polars."""

    def __init__(self, keys: Sequence[pl.Expr]) -> None:
        super().__init__("rows by partition key")
        self._keys = keys

    def is_met_by(self, partition: Partition) -> bool:
        return partition.on_root

    def _move(self, context: ExecutionContext, partition: Partition) -> Partition:
        if context.size == 1:
            return partition
        dtypes = partition.frame.select(self._keys).collect_schema().dtypes()
        rank_of_row = destination(self._keys, dtypes, context.size)
        return movement.route(context, self._exchange, partition, rank_of_row, in_order=True)


@dataclass(frozen=True)
class _Part:
    """One staged file."""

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
    """Writes parts on every rank, and replaces an earlier run's in the partitions it writes."""

    needs_origin = True
    _target: PartsTarget

    def __init__(self, source: Operator, target: PartsTarget) -> None:
        super().__init__(source, target)
        # A provider may count on one file for each key, and name it after the key alone. In object
        # storage, each further part costs requests.
        wants_few_parts = target.provider is not None or target.store != LOCAL
        self._shuffles = bool(target.keys) and wants_few_parts
        self._parts: list[_Part] = []
        self._for_file_objects: list[tuple[Path, Any]] = []

    def describe(self) -> str:
        return f"sink {self._target.format} parts to {self.shown_target} on every rank"

    @property
    def writes_file_objects(self) -> bool:
        return bool(self._for_file_objects)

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
        if partition.on_root and not context.is_root:
            return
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
                    f"{self.shown_target}. With pl.PartitionBy every rank writes, so use a file "
                    "system that all ranks share, or object storage; a single file needs neither"
                ) from None
            for rows in self._few_partitions_at_a_time(context, partition):
                sink = SinkRun(context, self.staging.uploads(own))
                sink.run(self._target.redirect(sink.input(rows), directory, written.extend, naming))
        for each in sorted(written, key=lambda each: each.path):
            name = each.path.removeprefix(f"{directory}/")
            part = _Part(f"{own}/{name}", each.num_rows, each.num_bytes, keys.get(name))
            self._parts.append(part)

    def _few_partitions_at_a_time(
        self, context: ExecutionContext, partition: Partition
    ) -> Iterator[pl.LazyFrame]:
        """The inputs of one or more runs of the sink, which have no output partition in common."""
        keys, schema = self._target.keys, schema_of(partition.frame)
        rows = partition.estimated_rows / (1 if partition.on_root else context.size)
        held = min(rows, _OPEN_PARTITIONS * _ROW_GROUP_ROWS) * row_bytes(schema)
        room = context.workspace.reserve(held) if keys else None
        if room or not keys:
            yield rows_of(context, partition)
            return
        is_empty = True
        for (table,) in in_groups(context, [partition], [keys], streams_hot_keys=True):
            is_empty = False
            yield table.lazy()
        if is_empty:
            yield empty_frame(schema).lazy()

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
            surplus = surplus_parts(self.shown_target, found, new, target.extension)
        staging_url = target.store.url(self.staging.path)
        files = KeptFiles(
            target,
            self.staging.target.folder,
            kept=set(found) - surplus - new.keys(),
            replaced=sorted(surplus.union(path for path in new if path in found)),
            staged_urls={path: f"{staging_url}/{part.staged}" for path, part in new.items()},
            new_rows=sum(part.num_rows for part in new.values()),
        )
        files.check_inputs(self._inputs, new_since)
        files.check_contents()
        if target.provider is not None:
            keys = {path: part.key_texts for path, part in new.items()}
            check_provided_paths(self.shown_target, found, keys)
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
        if self._target.callback is not None:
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
            raise os_error(errno.EISDIR, self.shown_target)
        return str(relative)

    def publish(self, context: ExecutionContext) -> None:
        for staged, file in self._for_file_objects:
            with staged.open("rb") as part:
                is_text = isinstance(file, io.TextIOBase)
                source: Any = codecs.getreader("utf-8")(part) if is_text else part
                shutil.copyfileobj(source, file)
            if hasattr(file, "flush"):
                file.flush()
