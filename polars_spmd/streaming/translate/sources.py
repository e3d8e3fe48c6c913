"""Translates in-memory frames, Python sources, databases, and steps that cannot be decoded."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.schemas import schema_of
from polars_spmd.common.secrets import redact_error
from polars_spmd.streaming.dsl.fingerprint import spread_table, spread_table_in
from polars_spmd.streaming.dsl.references import KEY_PATTERN, References
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.cached import ExecutedScan, ExecutedTable
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.sources import Partitioned, PlainFrame
from polars_spmd.streaming.scans.database import DatabaseScan
from polars_spmd.streaming.scans.items import ItemScan
from polars_spmd.streaming.scans.unsplit import ArrowStream, OpenFileQuery, UnsplitSource
from polars_spmd.streaming.udfs.item_loader import item_loader_in
from polars_spmd.streaming.udfs.summary import reason_for_one_rank, udfs_of


def translate_frame(step: Step) -> Operator:
    assert step.frame is not None
    return PlainFrame(step.frame)


def translate_python_source(step: Step) -> Operator:
    if table := spread_table(step):
        return _scan_of(table)
    if loader := item_loader_in(step.objects.values()):
        if state := reason_for_one_rank(step):
            return UnsplitSource(step.on(), "from_map", state)
        return ItemScan(loader, schema_of(step.on()))
    kind = ArrowStream if any(each.reads_arrow_stream for each in udfs_of(step)) else UnsplitSource
    return kind(step.on(), "Python source", "it cannot be asked for a part of its rows")


def translate_database(step: Step) -> Operator:
    try:
        return DatabaseScan(step.on(), step.encoded_fields)
    except Exception as error:
        redact_error(error)  # Here too, since `explain` runs outside any query.
        raise


def _scan_of(table: SpreadTable) -> Operator:
    return ExecutedScan(table) if isinstance(table, ExecutedTable) else Partitioned(table)


def translate_unknown(step: Step) -> Operator:
    """Run the step and all under it on rank 0, after gathering the spread tables it may read."""
    found = {key: spread_table_in(target) for key, target in step.objects.items()}
    tables = {key: table for key, table in found.items() if table is not None}

    def subplan(*gathered: pl.LazyFrame) -> pl.LazyFrame:
        keys = [source_key(step.document.references, frame) for frame in gathered]
        return step.subplan(dict(zip(tables, keys, strict=True)))

    inputs = [_scan_of(table) for table in tables.values()]
    schema = schema_of(step.subplan())
    whole = Fallback(inputs, schema, step.kind, subplan, step.reason, hides_scans=True)
    if step.outline is not None and step.outline.scans_open_file:
        return OpenFileQuery(whole, "a Python function" if step.outline.calls_python else None)
    return whole


def source_key(references: References, frame: pl.LazyFrame) -> bytes:
    """The key of a Python source that yields `frame`."""

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, rows: int | None, _batch: Any
    ) -> Iterator[pl.DataFrame]:
        part = frame if rows is None else frame.head(rows)
        part = part if predicate is None else part.filter(predicate)
        yield (part if columns is None else part.select(columns)).collect(engine="in-memory")

    source = register_io_source(read, schema=frame.collect_schema())
    (key,) = KEY_PATTERN.findall(references.serialize(source))
    return bytes(key)
