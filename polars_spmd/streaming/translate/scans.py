"""Translates a file scan into the operator that partitions it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl

from polars_spmd.common.polars_compat import variant
from polars_spmd.common.secrets import redact_error
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.scans.columnar import Columnar, Parquet
from polars_spmd.streaming.scans.damage import READ_ERRORS, DamageSearch
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.scans.text import TextFormat
from polars_spmd.streaming.scans.unsplit import UnsplitSource
from polars_spmd.streaming.translate import scan_options
from polars_spmd.streaming.translate.scan_frames import look_for_damage, named_files, scan_of
from polars_spmd.streaming.translate.scan_tables import ColumnarTable, TextTable

_NAMES = {
    "Csv": "CSV",
    "Ipc": "IPC",
    "Lines": "lines",
    "NDJson": "NDJSON",
    "PythonDataset": "a Delta, Iceberg or similar table",
}
_COLUMNAR = {"Ipc": Columnar, "Parquet": Parquet}


def translate_scan(step: Step) -> Operator:
    with explaining_errors(step):
        return _translate(step)


@contextmanager
def explaining_errors(step: Step) -> Iterator[None]:
    """Around whatever makes Polars resolve the scan."""
    try:
        yield
    except (Exception, pl.exceptions.PanicException) as error:
        if isinstance(error, READ_ERRORS):
            look_for_damage(step, DamageSearch(error))
        redact_error(error)  # Here too, since `explain` runs outside any query.
        raise


def _translate(step: Step) -> Operator:
    kind = variant(step.fields["scan_type"])[0]
    name = _NAMES.get(kind, kind)
    scan = functools.cache(lambda: scan_of(step, named_files(step)))
    try:
        table = table_of(step, scan)
    except Unsupported as reason:
        return UnsplitSource(scan(), f"scan of {name}", str(reason))
    if isinstance(table, TextTable):
        return FileScan(TextFormat(name, table, table.dialect, table.parse))
    return FileScan(_COLUMNAR[kind](name, table))


def table_of(step: Step, scan: Callable[[], pl.LazyFrame]) -> ColumnarTable | TextTable:
    """Raises `Unsupported` for a scan that is not safe to split."""
    kind = variant(step.fields["scan_type"])[0]
    options = scan_options.format_options(step.fields)
    return ColumnarTable(step, scan) if kind in _COLUMNAR else TextTable(step, scan, kind, options)
