"""Sinks whose target only the driver has: its files, its pipes, and its catalogs."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.engine.sinks import SinkCall
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.reader.sink_steps import SinkStep, read_root
from polars_spmd.streaming.sinks.single_file import is_stream
from polars_spmd.streaming.sinks.targets import local_path


def belongs_to_driver(sink: SinkCall) -> bool:
    if sink.method == "sink_batches" or isinstance(sink.target, pl.PartitionBy):
        return False
    if sink.is_to_file_object:
        return True
    path = local_path(str(sink.target))
    try:
        return path is not None and is_stream(path)
    except OSError:  # The actors may see it, and will otherwise say what is wrong.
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


def write_table(
    sink: pl.LazyFrame, write: Callable[[pl.LazyFrame, SinkCall], None]
) -> pl.DataFrame:
    """Commit to a Delta or Iceberg table, once all rows are on the driver's disk."""
    step = read_root(StepReader(), sink)
    if not isinstance(step, SinkStep) or step.original is None:
        raise pl.exceptions.InvalidOperationError(
            "on Ray a sink to a table cannot be combined with others into one plan; "
            "call collect_all without lazy=True"
        )
    with tempfile.TemporaryFile(prefix="polars-spmd-") as spool:
        options = {"compression": "lz4", "maintain_order": True}
        write(step.inputs[0].subplan(), SinkCall("sink_ipc", spool, options))
        spool.seek(0)
        return step.original.on(pl.scan_ipc(spool)).collect(engine="streaming")
