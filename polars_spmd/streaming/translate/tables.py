"""Resolves and translates the steps that read or write Delta and Iceberg tables."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.steps import Step, TableScanStep
from polars_spmd.streaming.lakehouse import scan
from polars_spmd.streaming.lakehouse.provider import SnapshotProvider, TableScan
from polars_spmd.streaming.lakehouse.snapshot import UnsplitTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.scans.unsplit import UnsplitSource
from polars_spmd.streaming.translate.sink_steps import TableWriteStep
from polars_spmd.streaming.translate.table_writes import resolve_write


def is_table_step(step: Step) -> bool:
    return isinstance(step, TableScanStep | TableWriteStep)


def resolve(step: Step, roots: Sequence[Step]) -> Any:
    """Its inputs must have been resolved."""
    if isinstance(step, TableWriteStep):
        return resolve_write(step)
    assert isinstance(step, TableScanStep)
    steps = inputs_first(roots)
    # A filter on a column may reach the scan under another name, or from a join's other side.
    has_filter = any(each.kind in ("Filter", "Join") for each in steps)
    text = b"".join(each.encoded_fields for each in steps if has_filter and each.inputs)
    return scan.resolve(step, lambda name: name.encode() in text)


def translate_table_scan(step: TableScanStep) -> Operator:
    found = step.resolution
    if isinstance(found, UnsplitTable):
        label = f"scan of a {polars_tables.format_of(step.handle)} table"
        return UnsplitSource(step.on(), label, found.reason)
    name = redacted(polars_tables.location_of(step.handle))
    index = step.fields["unified_scan_args"]["row_index"]
    if index is not None:
        if index["name"] in found.schema:
            raise pl.exceptions.DuplicateError(
                f"the row index {index['name']!r} is a column already"
            )
        index = index["name"], index["offset"]
    return TableScan(SnapshotProvider(found, name, scan.access_for(step, found), row_index=index))
