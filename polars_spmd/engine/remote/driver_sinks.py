"""Sinks whose target only the driver has: its files, its pipes, and its catalogs."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.engine.base.sinks import SinkCall
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.pool import MemoryPool
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.storage.paths import is_stream, local_path
from polars_spmd.streaming.translate.sink_steps import SinkStep, read_root

# The memory limit from which the size of a spooled batch follows.
_SPOOL_BYTES = 1 << 30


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


def write_table(
    sink: pl.LazyFrame, batches_of: Callable[[pl.LazyFrame], Iterator[pl.DataFrame]]
) -> pl.DataFrame:
    """Commit to a Delta or Iceberg table, once all rows are on the driver's disk."""
    step = read_root(StepReader(), sink)
    if not isinstance(step, SinkStep) or step.original is None:
        raise pl.exceptions.InvalidOperationError(
            "from a driver, a sink to a table cannot be combined with others into one plan; "
            "call collect_all without lazy=True"
        )
    rows = step.inputs[0].subplan()
    pool = MemoryPool(_SPOOL_BYTES, tempfile.gettempdir())
    with closing(Workspace(pool, always_spill=True)) as workspace:
        store = BatchStore(workspace)
        for batch in batches_of(rows):
            store.add(0, batch)
        return step.original.on(store.take(like=rows).lazy()).collect(engine="streaming")
