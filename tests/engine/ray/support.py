"""Ways to stop an actor at an exact point of its work."""

import itertools
import os
import pkgutil
import signal
import time

import polars as pl

from tests.support.local_ray import started_ray


def on_actor(actor, function, *arguments):
    return started_ray().get(actor.__ray_call__.remote(function, *arguments), timeout=60)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at(engine, rank, where, call=1):
    """Make the rank's actor die as it enters that call of `module:Class.function`."""
    pl.LazyFrame({"a": [1]}).collect(engine=engine)  # Replaces what an earlier test has killed.
    actor = engine.actors[rank]
    on_actor(actor, _plant_death, where, call)
    return actor


def _plant_death(_actor, where, call):
    owner, _, name = where.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    original = getattr(owner, name)

    def fatal(*arguments, **options):
        if next(calls) == call:
            die()
        return original(*arguments, **options)

    setattr(owner, name, fatal)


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
