"""Remembers which files the rows of a spread table come from, so that no sink doubles them."""

import weakref
from collections.abc import Hashable
from contextlib import suppress

import polars as pl

from polars_spmd.common.schemas import refuse_objects
from polars_spmd.streaming.dsl.document import Document
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.spread_table import SourceFiles, SpreadTable
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot, on_one_version
from polars_spmd.streaming.translate.scan_options import without_staged_files

# By the `id` of a result of `collect_local`, while that frame lives.
_origins: dict[int, SourceFiles] = {}


def remember(rows: pl.DataFrame, origin: SourceFiles) -> pl.DataFrame:
    if origin:
        _origins[id(rows)] = origin
        weakref.finalize(rows, _origins.pop, id(rows), None)
    return rows


def spread(name: Hashable, owner: object, data: pl.DataFrame | pl.LazyFrame) -> SpreadTable:
    """This rank's `data` as its part of a table."""
    rows, files, references = data.clone(), list[InputFile](), References()
    if isinstance(data, pl.LazyFrame) and _may_scan(data):
        rows, files = _listed_afresh(data, references)
    schema = rows.collect_schema()
    refuse_objects(schema)
    origin = _origins.get(id(data)) or {file.url: file.format for file in files}
    return SpreadTable(name, owner, rows, schema, origin, files, references, is_users=True)


def _listed_afresh(
    data: pl.LazyFrame, references: References
) -> tuple[pl.LazyFrame, list[InputFile]]:
    """A copy that reads one version of its files. A scan keeps the first list that it has made."""
    try:
        document = Document(data, references)
    except (Unsupported, pl.exceptions.ComputeError):  # As when it reads an open file.
        return data.clone(), []
    for scan in (scans := document.scans()):
        scan["unified_scan_args"] = without_staged_files(scan["unified_scan_args"])

    def resolve(snapshot: Snapshot) -> tuple[pl.LazyFrame, list[InputFile]]:
        for scan in scans:
            snapshot.add_scan(scan)
        snapshot.raise_error()
        rows = document.subplan(document.root)
        rows.collect_schema()
        return rows, snapshot.files

    return on_one_version(resolve, Snapshot)


def _may_scan(data: pl.LazyFrame) -> bool:
    """Saves serialising a plan that holds only frames, which may be large."""
    with suppress(OSError, pl.exceptions.PolarsError):  # Perhaps the markers of a commit.
        return " SCAN " in data.clone().explain(optimized=False)
    return True
