"""Makes Polars' scans of some of a step's files, with the options that the user gave."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.dtypes import has_categories
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.footers import footer_bytes
from polars_spmd.streaming.scans.metadata_cache import remembered
from polars_spmd.streaming.storage.paths import GLOB, for_scan
from polars_spmd.streaming.translate import scan_options

BUFFER_PATH = "in-mem"  # What `include_file_paths` shows for a buffer.
_MOST_RESOLVED_FILES = 8


def look_for_damage(step: Step, search: DamageSearch) -> None:
    """After Polars has failed to find the schema of a scan."""
    kind, sources = variant(step.fields["sources"])
    options = step.fields["unified_scan_args"]
    no_hive = {"hive_options": options["hive_options"] | {"enabled": False, "schema": None}}
    if kind not in ("Buffers", "Paths") or variant(step.fields["scan_type"])[0] == "PythonDataset":
        return

    def read(files: Sequence[File], _gives_up: Callable[[], bool]) -> None:
        for file in files:  # Of several, Polars may open only the first.
            pointed_at(step, [file], step.fields["scan_type"], **no_hive).collect_schema()

    with contextlib.suppress(*READ_ERRORS):  # Then it is the listing that has failed.
        if kind == "Buffers":
            files = [File(BUFFER_PATH, len(each), bytes(each)) for each in sources]
        else:
            node = scan_node(unopened(step, {"": pl.Int8()}, **no_hive))
            files = [] if node is None else list(map(File.at, node.paths))
        search.look_at(files, read)


def unopened(
    step: Step, columns: Schema, files: Sequence[File] = (), **changes: Any
) -> pl.LazyFrame:
    """A Parquet scan of the same paths, or of `files`. With a schema, Polars opens none of them."""
    parquet = fields_of(pl.scan_parquet(b"", schema=columns))["scan_type"]
    if files:
        return step.on(**_reading(step, files, changes), scan_type=parquet)
    options = scan_options.without_staged_files(step.fields["unified_scan_args"])
    options |= {"row_index": None, "pre_slice": None, **changes}
    return step.on(unified_scan_args=options, scan_type=parquet)


def pointed_at(step: Step, files: Sequence[File], scan_type: Any, **changes: Any) -> pl.LazyFrame:
    return _resolved(step, files, **_reading(step, files, changes), scan_type=scan_type)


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
    return _resolved(step, named, unified_scan_args=arguments)


def _resolved(step: Step, files: Sequence[File], **changes: Any) -> pl.LazyFrame:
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


def fields_of(frame: pl.LazyFrame) -> dict[str, Any]:
    """How Polars serialises a source, which saves spelling out schemas and options here."""
    return dict(StepReader().read(frame).fields)


def scan_node(frame: pl.LazyFrame) -> Any:
    """The optimised scan under `frame`, or `None` if Polars has found that it reads nothing."""
    plan = polars_compat.visit(frame)
    while inputs := plan.get_inputs():
        plan.set_node(inputs[0])
    with References().instead_of_pickles():  # Of the credential provider.
        node = plan.view_current_node()
    return node if hasattr(node, "paths") else None
