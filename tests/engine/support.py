"""Shared by the tests of this folder, and by the scripts that they run under `mpirun`."""

import gc
import threading
from contextlib import contextmanager

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.collectives.api.communicator import endpoint_of
from tests.collectives.support import PATIENCE, eventually


def own_numbers(engine, rows=4):
    """A table with the numbers from 0 in `n`, `rows` of them on each rank."""
    start = engine.rank * rows
    return engine.partitioned(pl.DataFrame({"n": range(start, start + rows)}))


def table_from(engine, batches):
    """A table with a column `n`, whose part on this rank comes from a generator function.

    Polars lets such a source block, which makes it the place to hold a query or watch it.
    """

    def source(columns, predicate, _rows, _batch_size):
        for numbers in batches():
            batch = pl.DataFrame({"n": numbers}, schema={"n": pl.Int64})
            yield batch if predicate is None else batch.filter(predicate)

    return engine.partitioned(register_io_source(source, schema={"n": pl.Int64}))


def held_table(engine, wait):
    """Each rank's number, once `wait(seconds)` has returned there."""
    rank = engine.rank

    def batches():
        assert wait(PATIENCE) is not False
        yield [rank]

    return table_from(engine, batches)


class Endless:
    """A query that keeps every rank busy in an aggregation until it is stopped."""

    def __init__(self, engine, on_start=lambda: None):
        self.started, self._stopped = threading.Event(), threading.Event()
        started, stopped = self.started, self._stopped

        def batches():
            try:
                started.set()
                on_start()
                while True:
                    yield range(10_000)
            finally:
                stopped.set()

        self.query = table_from(engine, batches).group_by(pl.col("n") % 7).len()

    def wait_until_stopped(self):
        # Polars lets go of a source that it has dropped only when it is next called.
        eventually(lambda: pl.Series([0]).len() and self._stopped.is_set())


def fails_on(engine, rank):
    """A query whose strict cast fails on one rank only."""
    text = "x" if engine.rank == rank else "1"
    return engine.partitioned(pl.DataFrame({"text": [text]})).cast(pl.Int64)


def assert_usable(engine):
    assert own_numbers(engine).collect(engine=engine)["n"].to_list() == [*range(4 * engine.size)]


def rotated(items, rank):
    """An order of `items` that differs between ranks, and is reversed on odd ones."""
    items = list(items)
    shift = rank // 2 * len(items) // 2
    return (items[shift:] + items[:shift])[:: -1 if rank % 2 else 1]


@contextmanager
def until_id_is_taken(engine):
    """Fixes the order in which threads start their queries, without waiting for results."""
    counters = endpoint_of(engine.comm).tree.root.counters
    before = sum(counters.copy().values())
    yield
    eventually(lambda: sum(counters.copy().values()) > before)


def query_threads():
    """Those of engines over the launcher's ranks."""
    return [thread for thread in threading.enumerate() if thread.name.startswith("query job")]


def frames_with_rows():
    frames = (each for each in gc.get_objects() if type(each) is pl.DataFrame)
    return [frame for frame in frames if hasattr(frame, "_df") and frame.height]
