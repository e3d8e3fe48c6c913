"""Implements `TableProvider`: asks Polars which files a scan reads, and scans some of them."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import msgspec
import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.caching import cached_property
from polars_spmd.common.dtypes import has_categories
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema, schema_of
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.footers import footer_bytes
from polars_spmd.streaming.scans.listing import ListedScan
from polars_spmd.streaming.scans.metadata_cache import remembered
from polars_spmd.streaming.scans.records import TextDialect
from polars_spmd.streaming.scans.table import count_rows
from polars_spmd.streaming.storage.paths import GLOB, for_scan
from polars_spmd.streaming.translate import scan_options

_BUFFER_PATH = "in-mem"  # What `include_file_paths` shows for a buffer.
_HIVE_KEY = re.compile(r"(?:^|(?<=/))([^/=]*)=[^/=]*/")
_MOST_RESOLVED_FILES = 8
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
            self._files = [File(_BUFFER_PATH, len(each), bytes(each)) for each in sources]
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
        return _pointed_at(
            self._step, self._files, self.serialised["scan_type"], **self._keys, **kept
        )

    @cached_property
    def _keys(self) -> dict[str, Any]:
        """The options that give a scan of single files the hive keys of the whole."""
        return {}

    def _expanded(self) -> list[File]:
        node = _scan_node(self._listable)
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
        node = _scan_node(self._listable.filter(*on_keys))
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
            return _unopened(self._step, self.columns, self._files, **self._keys)
        kind, contents = variant(self._step.fields["scan_type"])
        if kind == "Parquet" and contents["options"].get("decryption") is None:
            return self.scan
        # Polars shows no IPC or encrypted scan.
        return _unopened(self._step, self.columns)

    @cached_property
    def _keys(self) -> dict[str, Any]:
        hive: dict[str, Any] = {"enabled": False, "schema": None}
        if self.hive_table.width:
            dtypes: Schema = dict.fromkeys(self._outer_keys, pl.String())
            dtypes |= {key: self.columns[key] for key in self.hive_table.columns}
            hive = {"enabled": True, "schema": _fields(pl.LazyFrame(schema=dtypes))["schema"]}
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
        return _pointed_at(self._step, files, self._scan_type, **self._keys)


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
        frame = _pointed_at(self._step, files, _fields(self._parse(b""))["scan_type"])
        added: Schema = {} if self.path_column is None else {self.path_column: pl.String()}
        return self._aligned(frame, self.columns | added)

    def _aligned(self, frame: pl.LazyFrame, schema: Schema) -> pl.LazyFrame:
        """Some of a scan's CSV files can have fewer columns than the whole, or more."""
        if list(schema_of(frame).items()) == list(schema.items()):
            return frame
        return frame.match_to_schema(schema, **self._policies)


def look_for_damage(step: Step, search: DamageSearch) -> None:
    """After Polars has failed to find the schema of a scan."""
    kind, sources = variant(step.fields["sources"])
    options = step.fields["unified_scan_args"]
    no_hive = {"hive_options": options["hive_options"] | {"enabled": False, "schema": None}}
    if kind not in ("Buffers", "Paths") or variant(step.fields["scan_type"])[0] == "PythonDataset":
        return

    def read(files: Sequence[File], _gives_up: Callable[[], bool]) -> None:
        for file in files:  # Of several, Polars may open only the first.
            _pointed_at(step, [file], step.fields["scan_type"], **no_hive).collect_schema()

    with contextlib.suppress(*READ_ERRORS):  # Then it is the listing that has failed.
        if kind == "Buffers":
            files = [File(_BUFFER_PATH, len(each), bytes(each)) for each in sources]
        else:
            node = _scan_node(_unopened(step, {"": pl.Int8()}, **no_hive))
            files = [] if node is None else list(map(File.at, node.paths))
        search.look_at(files, read)


def _listing_of(step: Step) -> ListedScan | None:
    listed = step.resolution
    return listed if isinstance(listed, ListedScan) and listed.urls else None


def _listed_files(step: Step) -> list[File]:
    if (listed := _listing_of(step)) is None:
        return []
    options = scan_options.cloud_options(step.fields)
    return [File.listed(*each, options) for each in zip(listed.urls, listed.stamps, strict=True)]


def _unopened(
    step: Step, columns: Schema, files: Sequence[File] = (), **changes: Any
) -> pl.LazyFrame:
    """A Parquet scan of the same paths, or of `files`. With a schema, Polars opens none of them."""
    parquet = _fields(pl.scan_parquet(b"", schema=columns))["scan_type"]
    if files:
        return step.on(**_reading(step, files, changes), scan_type=parquet)
    options = scan_options.without_staged_files(step.fields["unified_scan_args"])
    options |= {"row_index": None, "pre_slice": None, **changes}
    return step.on(unified_scan_args=options, scan_type=parquet)


def _pointed_at(step: Step, files: Sequence[File], scan_type: Any, **changes: Any) -> pl.LazyFrame:
    return resolved(step, files, **_reading(step, files, changes), scan_type=scan_type)


def _reading(step: Step, files: Sequence[File], changes: dict[str, Any]) -> dict[str, Any]:
    """The fields that make the scan read all rows of `files`, with `changes` to its options."""
    sources: dict[str, Any] = {"Paths": [{"inner": for_scan(file.path)} for file in files]}
    if files[0].buffer is not None:
        sources = {"Buffers": [file.buffer for file in files]}
    cleared = dict.fromkeys(["row_index", "pre_slice", "hidden_file_prefix"])
    options = {**step.fields["unified_scan_args"], **cleared, "glob": False, **changes}
    if "source_sizes" in options and all(file.is_listed for file in files):
        # Polars 2 then asks neither whether each is a folder, nor for its size.
        options |= {"expand_paths": False, "source_sizes": [file.size for file in files]}
    return {"sources": sources, "unified_scan_args": options}


def named_files(step: Step) -> list[File]:
    """The files of a scan that names local ones and needs no listing. Of another, none."""
    options = step.fields["unified_scan_args"]
    hive, paths = options["hive_options"], scan_options.named_paths(step.fields)
    is_plain = not (hive["enabled"] or hive["schema"] or options["hidden_file_prefix"])
    if is_plain and all(os.path.isfile(each) and not GLOB.search(each) for each in paths):
        return list(map(File.at, paths))
    return []


def scan_of(step: Step, named: Sequence[File]) -> pl.LazyFrame:
    """The user's scan. `named` has its files if it names each of them."""
    arguments = scan_options.without_staged_files(step.fields["unified_scan_args"])
    return resolved(step, named, unified_scan_args=arguments)


def resolved(step: Step, files: Sequence[File], **changes: Any) -> pl.LazyFrame:
    """`step.on(**changes)`, which reads `files`. Polars keeps their footers in it once read."""
    kind, contents = variant(changes.get("scan_type", step.fields["scan_type"]))
    is_plain = kind == "Parquet" and not contents["options"].get("decryption") and not step.objects
    if not is_plain or not 0 < len(files) <= _MOST_RESOLVED_FILES:
        return step.on(**changes)

    def find() -> pl.LazyFrame | None:
        scan = step.on(**changes)
        # A Categorical type keeps all the categories that the process has seen.
        return None if any(map(has_categories, scan.collect_schema().values())) else scan

    question = step.encoded_fields, msgspec.msgpack.encode(changes), polars_compat.extension_types
    scan = remembered(files, question, find, lambda _: sum(map(footer_bytes, files)))
    return step.on(**changes) if scan is None else scan.clone()


def _fields(frame: pl.LazyFrame) -> dict[str, Any]:
    """How Polars serialises a source, which saves spelling out schemas and options here."""
    return dict(StepReader().read(frame).fields)


def _scan_node(frame: pl.LazyFrame) -> Any:
    """The optimised scan under `frame`, or `None` if Polars has found that it reads nothing."""
    plan = polars_compat.visit(frame)
    while inputs := plan.get_inputs():
        plan.set_node(inputs[0])
    with References().instead_of_pickles():  # Of the credential provider.
        node = plan.view_current_node()
    return node if hasattr(node, "paths") else None
