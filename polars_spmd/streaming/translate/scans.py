"""Translates a file scan into the operator that partitions it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema
from polars_spmd.common.secrets import redact_error
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.scans.columnar import Columnar, Parquet
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.scans.records import TextDialect
from polars_spmd.streaming.scans.text import TextFormat
from polars_spmd.streaming.scans.unsplit import UnsplitSource
from polars_spmd.streaming.translate import scan_options
from polars_spmd.streaming.translate.scan_tables import ColumnarTable, TextTable, look_for_damage

_NAMES = {
    "Csv": "CSV",
    "Ipc": "IPC",
    "Lines": "lines",
    "NDJson": "NDJSON",
    "PythonDataset": "a Delta, Iceberg or similar table",
}


def translate_scan(step: Step) -> Operator:
    try:
        return _translate(step)
    except (Exception, pl.exceptions.PanicException) as error:
        if isinstance(error, READ_ERRORS):
            look_for_damage(step, DamageSearch(error))
        redact_error(error)  # Here too, since `explain` runs outside any query.
        raise


def _translate(step: Step) -> Operator:
    scan = step.on(
        unified_scan_args=scan_options.without_staged_files(step.fields["unified_scan_args"])
    )
    kind = variant(step.fields["scan_type"])[0]
    name = _NAMES.get(kind, kind)
    try:
        return _split_scan(step, scan, name)
    except Unsupported as reason:
        return UnsplitSource(scan, f"scan of {name}", str(reason))


def _split_scan(step: Step, scan: pl.LazyFrame, name: str) -> Operator:
    kind, options = scan_options.format_options(step.fields)
    if kind in ("Parquet", "Ipc"):
        table = ColumnarTable(step, scan)
        if kind == "Ipc":
            return FileScan(table, Columnar(table))
        return FileScan(table, Parquet(table, uses_statistics=options["use_statistics"]))
    parser = functools.partial(_parser, kind, options, step.fields["unified_scan_args"])
    text = TextTable(step, scan, parser)
    dialect = scan_options.csv_dialect(options) if kind == "Csv" else TextDialect()
    return FileScan(text, TextFormat(name, text, dialect, text.parse))


def _parser(
    kind: str, options: Mapping[str, Any], shared: Mapping[str, Any], columns: Schema
) -> Callable[..., pl.LazyFrame]:
    """Through Polars' functions, which take text without the copy that a serialised plan makes."""
    if kind == "Csv":
        return functools.partial(
            pl.scan_csv, **scan_options.csv_arguments(options, shared, columns)
        )
    if kind == "NDJson":
        ignore_errors = options["ignore_errors"]
        return functools.partial(pl.scan_ndjson, schema=columns, ignore_errors=ignore_errors)
    return functools.partial(pl.scan_lines, name=options["name"])
