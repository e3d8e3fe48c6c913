"""Gives every rank the same number of a scan's rows, for tests on small files.

Cuts by size leave a rank without rows if the files have few, or cannot be cut. These cuts are
exact, at the price that every rank may decode the files from their start.
"""

import polars as pl

from polars_spmd.streaming.exchange.movement import even_spans
from polars_spmd.streaming.scans.table import FileFormat, ScanPart, ScanRequest, Split, count_rows


def split_evenly(file_format: FileFormat, request: ScanRequest) -> Split:
    """Stands in for `FileFormat.split`. It does not communicate."""
    rank, size = request.context.rank, request.context.size
    whole = request.table.of_files(request.files)
    if request.limit is not None:
        whole = whole.head(request.limit)
    rows = count_rows(whole)
    if not file_format.is_columnar:
        whole = _closed_to_slices(whole)
    span = even_spans(rows, size)[rank]
    # The last rank has the rest, since Polars counts text without parsing it.
    return Split(rows, [ScanPart(whole.slice(span.start, None if rank == size - 1 else len(span)))])


def _closed_to_slices(scan: pl.LazyFrame) -> pl.LazyFrame:
    """In a scan of text, a slice miscounts behind some blank lines."""
    return scan.map_batches(
        lambda rows: rows,
        streamable=True,
        projection_pushdown=True,
        slice_pushdown=False,
        validate_output_schema=False,
    )
