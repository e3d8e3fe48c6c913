"""Implements `TableProvider`: asks Polars which files a scan reads, and scans some of them."""

import copy
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.caching import cached_property
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema, schema_of
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.listing import ListedScan
from polars_spmd.streaming.scans.records import TextDialect
from polars_spmd.streaming.scans.table import count_rows
from polars_spmd.streaming.storage.scan_sources import options_of
from polars_spmd.streaming.translate import scan_options
from polars_spmd.streaming.translate.scan_frames import (
    BUFFER_PATH,
    fields_of,
    named_files,
    pointed_at,
    scan_node,
    scan_of,
    unopened,
)

_HIVE_KEY = re.compile(r"(?:^|(?<=/))([^/=]*)=[^/=]*/")
_STATISTICS = {"Parquet": "use_statistics", "Ipc": "record_batch_statistics"}


class _SerialisedScan:
    """What the table providers of all formats have in common."""

    has_statistics = False

    def __init__(self, step: Step, scan: Callable[[], pl.LazyFrame]) -> None:
        self._step = step
        self._options = scan_options.unified_options(step.fields)
        index = self._options["row_index"]
        self._as_written = scan
        self._listed = listed = _listing_of(step)
        self.serialised = step.fields
        self.schema = listed.schema if listed else schema_of(scan())
        self.row_index: tuple[str, int] | None = index and (index["name"], index["offset"])
        self.n_rows = scan_options.row_limit(self._options)
        self.path_column: str | None = self._options["include_file_paths"]
        self.adapts_files = scan_options.adapts_files(self._options)
        added = (self.path_column, index and index["name"])
        # Those that come from the files and their hive keys.
        self.columns = {name: dtype for name, dtype in self.schema.items() if name not in added}
        # A row for each file, or no columns.
        self.hive_table = pl.DataFrame()
        if listed and listed.hive_values is not None:
            self.hive_table = listed.hive_values

        kind, sources = variant(step.fields["sources"])
        self.names: Sequence[str]
        if kind == "Buffers":
            self.names = [f"{len(sources)} in memory"]
            self._files = [File(BUFFER_PATH, len(each), bytes(each)) for each in sources]
        elif kind == "Paths":
            self.names = list(map(redacted, scan_options.named_paths(step.fields)))
            self._files = _listed_files(step) or named_files(step) or self._expanded()
        else:
            raise Unsupported("it reads neither paths nor buffers")

    @cached_property
    def scan(self) -> pl.LazyFrame:
        if self._listed is None:
            return self._as_written()
        if self._listed.scan is not None:
            return self._listed.scan
        if list(self._listed.urls) == scan_options.named_paths(self.serialised):
            return scan_of(self._step, self._files)
        kept = {name: self._options[name] for name in ("row_index", "pre_slice")}
        return pointed_at(
            self._step, self._files, self.serialised["scan_type"], **self._keys, **kept
        )

    @cached_property
    def _keys(self) -> dict[str, Any]:
        """The options that give a scan of single files the hive keys of the whole."""
        return {}

    def _expanded(self) -> list[File]:
        node = scan_node(self._listable)
        if node is None:
            return []
        if node.hive_parts is not None:
            self.hive_table = polars_compat.wrap_df(node.hive_parts)
        sizes = getattr(node, "source_sizes", None) or [None] * len(node.paths)
        return list(map(File.at, node.paths, sizes))

    @cached_property
    def _listable(self) -> pl.LazyFrame:
        """A scan of the same paths whose resolved form Polars will show."""
        return self.scan

    def files(self, conditions: Sequence[Expression] = ()) -> Sequence[File]:
        keys = set(self.hive_table.columns)
        on_keys = [c.polars for c in conditions if c.columns and c.columns <= keys]
        if not on_keys:
            return self._files
        node = scan_node(self._listable.filter(*on_keys))
        kept = set() if node is None else set(node.paths)
        return [file for file in self._files if file.path in kept]

    def hive_values(self, name: str, files: Sequence[File]) -> pl.Series | None:
        if name not in self.hive_table or len(self.hive_table) != len(self._files):
            return None
        positions = {file.path: at for at, file in enumerate(self._files)}
        return self.hive_table[name].gather([positions[file.path] for file in files])

    def without_statistics(self) -> Self:
        return self

    def _is_scan_itself(self, files: Sequence[File]) -> bool:
        return list(files) == self._files and self.row_index is None and self.n_rows is None


class ColumnarTable(_SerialisedScan):
    """A Parquet or IPC scan, with the types of its first file and of all files' hive keys."""

    def __init__(self, step: Step, scan: Callable[[], pl.LazyFrame]) -> None:
        super().__init__(step, scan)
        self._scan_type = step.fields["scan_type"]
        kind, contents = variant(self._scan_type)
        self.has_statistics = bool(contents["options"].get(_STATISTICS[kind]))
        # Given files instead of their directory, Polars also takes keys from the path above it.
        keys = _HIVE_KEY.findall(self._files[0].path) if self.hive_table.width else []
        self._outer_keys = keys[: max(0, len(keys) - self.hive_table.width)]
        names = [*self._outer_keys, *self.schema]
        if len(set(names)) < len(names):
            raise Unsupported(
                "a directory above it is named like a hive key for one of its columns"
            )

    @cached_property
    def _listable(self) -> pl.LazyFrame:
        if self._listed is not None:
            return unopened(self._step, self.columns, self._files, **self._keys)
        kind, contents = variant(self._step.fields["scan_type"])
        if kind == "Parquet" and contents["options"].get("decryption") is None:
            return self.scan
        # Polars shows no IPC or encrypted scan.
        return unopened(self._step, self.columns)

    @cached_property
    def _keys(self) -> dict[str, Any]:
        hive: dict[str, Any] = {"enabled": False, "schema": None}
        if self.hive_table.width:
            dtypes: Schema = dict.fromkeys(self._outer_keys, pl.String())
            dtypes |= {key: self.columns[key] for key in self.hive_table.columns}
            hive = {"enabled": True, "schema": fields_of(pl.LazyFrame(schema=dtypes))["schema"]}
        return {"hive_options": self._options["hive_options"] | hive}

    def without_statistics(self) -> Self:
        kind, contents = variant(self._scan_type)
        table = copy.copy(self)
        table._scan_type = {kind: {"options": contents["options"] | {_STATISTICS[kind]: False}}}
        return table

    def of_files(self, files: Sequence[File]) -> pl.LazyFrame:
        if self._is_scan_itself(files) and self._scan_type is self._step.fields["scan_type"]:
            return self.scan
        frame = self._unaligned(files)
        if files[0] == self._files[0]:
            return frame
        found = schema_of(frame)
        for name in (*self._outer_keys, self.path_column):
            found.pop(name or "", None)
        if found == self.columns:
            return frame
        # Lead with the first file, so that Polars aligns the others to it, and skip its rows.
        first = self._files[0]
        return self._unaligned([first, *files]).slice(count_rows(self._unaligned([first])))

    def _unaligned(self, files: Sequence[File]) -> pl.LazyFrame:
        return pointed_at(self._step, files, self._scan_type, **self._keys)


class TextTable(_SerialisedScan):
    """A text scan. Its types are inferred once, as Polars does, and then given to every part."""

    _parse: Callable[..., pl.LazyFrame]

    def __init__(
        self, step: Step, scan: Callable[[], pl.LazyFrame], kind: str, options: Any
    ) -> None:
        super().__init__(step, scan)
        # Through Polars' functions, which take text without the copy that a serialised plan makes.
        if kind == "Csv":
            arguments = scan_options.csv_arguments(options, self._options, self.columns)
            self._parse = partial(pl.scan_csv, **arguments)
        elif kind == "NDJson":
            ignore_errors = options["ignore_errors"]
            self._parse = partial(pl.scan_ndjson, schema=self.columns, ignore_errors=ignore_errors)
        else:
            self._parse = partial(pl.scan_lines, name=options["name"])
        self.dialect = scan_options.csv_dialect(options) if kind == "Csv" else TextDialect()
        self._policies = scan_options.column_policies(self._options)

    def parse(self, text: bytes, width_rows: int) -> pl.LazyFrame | None:
        if not width_rows:
            return self._aligned(self._parse(text), self.columns)
        frame = self._parse(text, infer_schema_length=width_rows)
        return frame if list(schema_of(frame)) == list(self.columns) else None

    def of_files(self, files: Sequence[File]) -> pl.LazyFrame:
        if self._is_scan_itself(files):
            return self.scan
        frame = pointed_at(self._step, files, fields_of(self._parse(b""))["scan_type"])
        added: Schema = {} if self.path_column is None else {self.path_column: pl.String()}
        return self._aligned(frame, self.columns | added)

    def _aligned(self, frame: pl.LazyFrame, schema: Schema) -> pl.LazyFrame:
        """Some of a scan's CSV files can have fewer columns than the whole, or more."""
        if list(schema_of(frame).items()) == list(schema.items()):
            return frame
        return frame.match_to_schema(schema, **self._policies)


def _listing_of(step: Step) -> ListedScan | None:
    listed = step.resolution
    return listed if isinstance(listed, ListedScan) and listed.urls else None


def _listed_files(step: Step) -> list[File]:
    if (listed := _listing_of(step)) is None:
        return []
    options = options_of(step.fields)
    return [File.listed(*each, options) for each in zip(listed.urls, listed.stamps, strict=True)]
