"""Ways to stop a worker at an exact point of its work."""

import itertools
import os
import pkgutil
import signal
import time

import polars as pl

from polars_spmd.engine.remote.backend import gather


def workers_of(engine):
    return list(engine._pool.workers)


def on_worker(engine, rank, function, *arguments):
    """`function(the Worker, *arguments)`, outside a query, so without the tests' modules."""
    backend = engine._pool.backend
    return gather(backend, [backend.call(workers_of(engine)[rank], function, *arguments)])[0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at(engine, rank, where, call=1):
    """Make the rank's worker die as it enters that call of `module:Class.function`."""
    pl.LazyFrame({"a": [1]}).collect(engine=engine)  # Replaces what an earlier test has killed.

    def plant(_worker):
        owner, _, name = where.rpartition(".")
        owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
        original = getattr(owner, name)

        def fatal(*arguments, **options):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(owner, name, fatal)

    on_worker(engine, rank, plant)
    return workers_of(engine)[rank]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gated(frame, folder):
    """`frame`, whose rows wait for the file `open`. The file `reached` says that they do."""

    def gate(batch):
        (folder / "reached").touch()
        wait_until((folder / "open").exists)
        return batch

    return frame.with_columns(pl.col("id").map_batches(gate, pl.Int64, is_elementwise=True))


def hidden_files(folder):
    return list(folder.rglob(".spmd-*"))
