"""Serialises plans for another process, with their Python objects and large frames set apart."""

import hashlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import cloudpickle
import msgspec
import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.graph import dicts_in
from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.document import Document, document_of, read_frame_slot
from polars_spmd.streaming.dsl.fingerprint import spread_table_in
from polars_spmd.streaming.dsl.held_frames import HeldFrame, held_frame_in
from polars_spmd.streaming.dsl.node_specs import PlanNode, spec_of
from polars_spmd.streaming.dsl.references import KEY_PATTERN, References, referenced, wrapped
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.storage.paths import is_stream, local_path

# What a sink calls a function for: to take batches, to name a part, to hear what was written, or
# to serve a `ShippedSink`. A table's scan calls one to agree on its version.
Role = Literal["batches", "provider", "report", "server", "version"]

# A smaller frame stays in the plan, where a byte costs about 100 ns on every rank.
_LARGE_FRAME = 1 << 16
_BARE_FRAME = re.compile(r"DF \[.*\]; PROJECT \*/\d+ COLUMNS")


class ShippedSink(ABC):
    """The function of a `sink_batches` that ranks get a copy of, which may ask the original."""

    @abstractmethod
    def serve(self, request: Any) -> Any: ...

    @abstractmethod
    def ask_through(self, ask: Callable[[Any], Any]) -> None:
        """Tells a copy how to reach the original's `serve`."""


class PortablePlans:
    """Serialised plans, and the functions, callbacks and tables that they refer to by key.

    Raises `Unsupported` for a plan that cannot leave this process. A large in-memory frame becomes
    a table without an owner, which holds all its rows, unless every rank is to have it `whole`.
    """

    def __init__(self, frames: Sequence[pl.LazyFrame], *, whole: bool = False) -> None:
        self._whole = whole
        self._references = References()
        self._frames: dict[bytes | HeldFrame, PlanNode] = {}
        self.encoded: list[bytes] = []
        # The kinds of sink in each plan, such as "File" and "Callback".
        self.sinks: list[set[str]] = []
        self.roles: dict[bytes, Role] = {}
        # The keys of Python sources.
        self.sources: set[bytes] = set()
        self._credentials: set[bytes] = set()
        self.relative_paths: list[str] = []
        for frame in frames:
            self._add(frame)
        found = {key: each for plan in self.encoded for key, each in referenced(plan).items()}
        self.tables = {key: t for key, each in found.items() if (t := spread_table_in(each))}
        self.callbacks = {key: found[key] for key in self.roles}
        taken = self.tables.keys() | self.callbacks.keys()
        self.functions = {
            key: polars_tables.portable(each) if polars_tables.format_of(each) else each
            for key, each in found.items()
            if key not in taken
        }
        for key, callback in [*self.callbacks.items()]:
            for sink in (each for each in wrapped(callback) if isinstance(each, ShippedSink)):
                self.roles[key], self.callbacks[key] = "server", sink.serve
                self.functions[key] = sink
                self._credentials.add(key)
        for key, each in self.functions.items():
            if polars_tables.format_of(each) and each is found[key]:  # It has not been loaded.
                self.roles[key] = "version"
                self.callbacks[key] = partial(polars_tables.keep_version, each)

    @property
    def udfs(self) -> dict[bytes, Any]:
        """The functions without the credential providers, and with the Python sources."""
        return {key: each for key, each in self.functions.items() if key not in self._credentials}

    def _add(self, frame: pl.LazyFrame) -> None:
        document = document_of(frame, self._references)
        nodes = list(document.all_nodes())
        self.sinks.append({self._note_sink(node["Sink"]) for node in nodes if "Sink" in node})
        for node in nodes:
            if "Scan" in node or "Sink" in node:
                for fields in dicts_in(node):
                    if options := fields.get("cloud_options"):
                        self._credentials.update(_keys_in(options))
            if "Scan" in node:
                # Polars' own handle on a Delta or Iceberg table, whose caches are no result.
                self._credentials.update(_keys_in(node["Scan"]["scan_type"]))
                paths = node["Scan"]["sources"].get("Paths", ())
                _refuse_streams(paths)
                self._note_paths(paths)
            elif "PythonScan" in node:
                self.sources.update(_keys_in(node["PythonScan"]["options"]["scan_fn"]))
        # A node that is not known may refer to a frame too.
        may_edit = not self._whole and all(map(spec_of, nodes))
        is_edited = may_edit and self._take_out_frames(document, nodes)
        self.encoded.append(document.encode() if is_edited else document.encoded)

    def _note_sink(self, sink: PlanNode) -> str:
        kind, options = variant(sink["payload"])
        if kind in ("Callback", "File", "Partitioned"):
            self._note_paths(options[name] for name in ("target", "base_path") if name in options)
            report = options.get("unified_sink_args", {}).get("sinked_paths_callback")
            self.roles |= dict.fromkeys(_keys_in(options.get("function")), "batches")
            self.roles |= dict.fromkeys(_keys_in(options.get("file_path_provider")), "provider")
            self.roles |= dict.fromkeys(_keys_in(report), "report")
        return kind

    def _note_paths(self, paths: Any) -> None:
        for each in paths:
            if (path := local_path(each["inner"])) and not os.path.isabs(path):
                self.relative_paths.append(path)

    def _take_out_frames(self, document: Document, nodes: Sequence[PlanNode]) -> bool:
        staying = {node["Pivot"]["on_columns"]["idx"] for node in nodes if "Pivot" in node}
        sources: dict[int, PlanNode | None] = dict.fromkeys(staying)
        for node in [node for node in nodes if "DataFrameScan" in node]:
            key = node["DataFrameScan"]["df"]
            if key["idx"] not in sources:
                sources[key["idx"]] = self._source_for(document.frame_bytes(key))
            if source := sources[key["idx"]]:
                document.empty_frame(key["idx"])
                node.clear()
                node.update(source)
        is_edited = any(sources.values())
        for node in nodes:
            if held := _held_frame(node):
                node.clear()
                node.update(self._source_of(held, held.rows))
                is_edited = True
        return is_edited

    def _source_for(self, encoded: msgspec.Raw) -> PlanNode | None:
        if len(encoded) < _LARGE_FRAME:
            return None
        digest = hashlib.sha256(encoded).digest()
        if digest in self._frames:
            return self._frames[digest]
        rows = read_frame_slot(encoded)
        # Plans may count on knowing that a table has one row.
        return None if rows.height < 2 else self._source_of(digest, rows)

    def _source_of(self, identity: bytes | HeldFrame, rows: pl.DataFrame) -> PlanNode:
        if identity not in self._frames:
            table = SpreadTable(f"frame {len(self._frames)}", None, rows, rows.schema)
            self._frames[identity] = Document(table.lazy(), self._references).root
        return self._frames[identity]


def _held_frame(node: PlanNode) -> HeldFrame | None:
    callbacks = referenced(msgspec.msgpack.encode(node.get("PipeWithSchema", {}).get("callback")))
    return next(map(held_frame_in, callbacks.values()), None)


def _keys_in(field: Any) -> list[bytes]:
    return KEY_PATTERN.findall(msgspec.msgpack.encode(field))


def _refuse_streams(paths: Any) -> None:
    """Elsewhere such a path means another file, and a second reading finds other rows."""
    for each in paths:
        with suppress(OSError):  # Only the ranks need to see it.
            if (path := local_path(each["inner"])) and (path == "/dev/stdin" or is_stream(path)):
                raise Unsupported(f"{path!r} is a pipe or an open file of this process")


def restore(
    encoded: Sequence[bytes], objects: Mapping[bytes, Any], references: References
) -> list[pl.LazyFrame]:
    """The plans in this process, with an object or a `SpreadTable` for each of their keys.

    Polars loads a function only when it needs it, so keep `references` until the plans have run.
    """
    with references.instead_of_pickles():
        pickles = {
            key: each.lazy().serialize()
            if isinstance(each, SpreadTable)
            else cloudpickle.dumps(each)
            for key, each in objects.items()
        }
    keys = {key: KEY_PATTERN.findall(pickled)[0] for key, pickled in pickles.items()}
    plans = (KEY_PATTERN.sub(lambda match: keys[match[0]], plan) for plan in encoded)
    return [pl.LazyFrame.deserialize(io.BytesIO(plan)) for plan in plans]


def large_frame_behind(frame: pl.LazyFrame) -> pl.DataFrame | None:
    """The frame, if the plan is nothing else. Unlike reading the plan, this copies no rows."""
    file: Any = _SmallFile()
    references = References()
    try:
        with references.instead_of_pickles():
            frame.serialize(file)
    except pl.exceptions.ComputeError:
        # Asked only now, because Polars opens the files of a scan to answer.
        with suppress(OSError, pl.exceptions.PolarsError):  # Only the ranks need to see them.
            if file.is_full and _BARE_FRAME.fullmatch(frame.explain(optimized=False)):
                return frame.collect(engine="in-memory")
        return None
    with suppress(Unsupported):
        if held := _held_frame(document_of(frame, references).root):
            return held.rows
    return None


class _SmallFile(io.RawIOBase):
    is_full = False
    _size = 0

    def write(self, data: Any) -> int:
        self._size += len(data)
        self.is_full = self._size > _LARGE_FRAME
        if self.is_full:
            raise OSError("the plan is large")
        return len(data)
