"""A slow UDF that counts its calls in a file and fails on request, and jobs that call it."""

import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

from polars_spmd.streaming.executor.checkpoints import stages
from polars_spmd.streaming.executor.checkpoints.folder import WriteSpeed
from tests.support.ranks import on_ranks

ROWS = 400


def count_call(folder, rows=1):
    """It keeps no state in the process, which would make the step fall back."""
    with open(f"{folder}/calls", "ab") as calls:
        limit = Path(folder, "limit")
        if limit.exists() and calls.tell() >= int(limit.read_text()):
            raise ZeroDivisionError("a bad row")
        calls.write(b"." * rows)
    time.sleep(0.0005 * rows)


def save_everything(patch):
    """As if writing took no time. `patch` is `setattr` or its like."""
    patch(WriteSpeed, "latency", 0.0)
    patch(WriteSpeed, "seconds_for", lambda _self, _size: 0.0)
    patch(stages, "_LEAST_SECONDS", -1e9)
    patch(stages, "_LEAST_SECONDS_OF_SCAN", -1e9)


@contextmanager
def awaiting_queries():
    """A UDF may run on after its query has failed, and its calls would count for the next run."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            if thread.name.startswith("query "):
                thread.join(60)


class Job:
    """Runs a program on thread ranks, with its input, output and checkpoints under one folder."""

    def __init__(self, folder):
        self.folder, self.checkpoints = folder, folder / "checkpoints"
        self.input, self.output = folder / "input.parquet", folder / "output.parquet"
        self.rows = pl.select(id=pl.int_range(ROWS)).with_columns(key=pl.col("id") * 7 % 50)
        self.rows.write_parquet(self.input, row_group_size=20)

    def tripled(self, name="id"):
        folder = str(self.folder)

        def triple(value):
            count_call(folder)
            return 3 * value

        return pl.col(name).map_elements(triple, pl.Int64)

    def scored(self):
        return pl.scan_parquet(self.input).with_columns(score=self.tripled())

    @property
    def expected(self):
        return self.rows.with_columns(score=3 * pl.col("id"))

    @property
    def calls(self):
        """In the last run."""
        return (self.folder / "calls").stat().st_size

    def fail_after(self, calls):
        (self.folder / "calls").write_bytes(b"")
        (self.folder / "limit").unlink(missing_ok=True)
        if calls is not None:
            (self.folder / "limit").write_text(str(calls))

    def run(self, program, ranks=3, *, fails_after=None, **options):
        """Rank 0's result."""
        self.fail_after(fails_after)
        options = {"checkpoint_dir": self.checkpoints, "progress": False, **options}
        return on_ranks(program, ranks, **options)[0]

    def resume(self, program, ranks=2, **options):
        return self.run(program, ranks, resume=True, **options)

    def interrupt(self, program, ranks=3, *, after=int(0.8 * ROWS), **options):
        """By an error after so many calls of the UDF."""
        with pytest.raises(ZeroDivisionError), awaiting_queries():
            self.run(program, ranks, fails_after=after, **options)

    def stop_after(self, program, ranks=3, **options):
        """By an error once the whole program has run. Returns what rank 0 has got."""
        results = {}

        def then_fail(engine):
            results[engine.rank] = program(engine)
            engine.comm.barrier()
            raise ZeroDivisionError

        self.interrupt(then_fail, ranks, after=None, **options)
        return results[0]

    def pieces(self):
        return sorted(self.checkpoints.rglob("*.arrow*"))

    def leftovers(self):
        """Checkpoints, tokens and staged files."""
        found = [*self.checkpoints.glob("*"), *self.folder.rglob(".spmd-*")]
        return [os.path.relpath(each, self.folder) for each in found]
