"""Sinks whose target only the driver has: its files, its pipes, and its catalogs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.errors import RankLostError
from polars_spmd.engine.base.sinks import SinkCall
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.storage.paths import is_stream, local_path
from polars_spmd.streaming.translate.sink_steps import TableWriteStep, read_root


def belongs_to_driver(sink: SinkCall) -> bool:
    if sink.method == "sink_batches" or isinstance(sink.target, pl.PartitionBy):
        return False
    if sink.is_to_file_object:
        return True
    path = local_path(str(sink.target))
    try:
        return path is not None and is_stream(path)
    except OSError:  # The workers may see it, and will otherwise say what is wrong.
        return False


def write_batches(lf: pl.LazyFrame, batches: Iterator[pl.DataFrame], sink: SinkCall) -> None:
    """Write the batches of `lf` with plain Polars, as they come."""
    first = next(batches, None)
    if first is None:
        sink.attach(pl.LazyFrame(schema=lf.collect_schema()), lazy=False)
        return
    errors: list[Exception] = []

    def source(*_scan_options: Any) -> Iterator[pl.DataFrame]:
        try:
            yield from itertools.chain([first], batches)
        except Exception as error:  # Polars would change its type.
            errors.append(error)
            raise

    try:
        sink.attach(register_io_source(source, schema=first.schema), lazy=False)
    except Exception:
        if errors:
            raise errors.pop() from None
        raise


def table_write_of(frame: pl.LazyFrame) -> TableWriteStep:
    """For the plan of Polars' own `sink_delta` or `sink_iceberg`."""
    step = read_root(StepReader(), frame)
    if not isinstance(step, TableWriteStep):
        raise pl.exceptions.InvalidOperationError(
            "from a driver, a sink to a table cannot be combined with others into one plan"
        )
    return step


def finish_table_write(write: TableWrite, run: Callable[[], object]) -> None:
    """Run its query, and then bring the user's objects up to date."""
    target = write.target
    try:
        run()
    except RankLostError:  # A query that could not be run again may have got as far as its commit.
        table = target.load()
        if table is None or target.committed_attempt(table, write.token) is None:
            raise
    target.finish_on_driver()
