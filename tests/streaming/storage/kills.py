"""Kills a job that updates a table in place, at random moments, and checks the table after each.

python -m tests.streaming.storage.kills --count 200 --seed 0
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import polars as pl

from polars_spmd.engine.launcher.mpiexec import find_launcher
from polars_spmd.engine.launcher.supervision import ProcessTree
from tests.engine.cli.support import is_running
from tests.support.mpi_launch import environment

JOB = """
import os, sys
import polars_spmd as spmd
import polars as pl

os.chdir(sys.argv[1])
with spmd.SPMDEngine(progress=False) as engine:
    open(f"pid-{engine.rank}-{os.getpid()}", "w").close()
    for _ in range(int(sys.argv[2])):
        rows = pl.scan_parquet("data/table").with_columns(pl.col("v") + 1)
        parts = pl.PartitionBy("data/table", key="k", max_rows_per_file=int(sys.argv[3]))
        total = rows.select(pl.max("v")).sink_csv("data/total.csv", lazy=True)
        pl.collect_all([rows.sink_parquet(parts, lazy=True), total], engine=engine)
"""


def runs_in(table, rows):
    assert sorted(table["n"]) == list(range(rows)), "rows are lost or doubled"
    (count,) = set(table["v"])
    return count


def wait_for(job, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None, "the job has failed"
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start(root, repeats, rows_per_file):
    for old in root.glob("pid-*"):
        old.unlink()
    arguments = [sys.executable, "-c", JOB, root, str(repeats), str(rows_per_file)]
    quiet = subprocess.DEVNULL if repeats > 1 else None
    command = [*find_launcher().command(3), *arguments]
    return subprocess.Popen(command, env=environment(), stdout=quiet, stderr=quiet)


def kill_one(root, draw):
    """At any time after the ranks have joined, or soon after a commit has begun."""
    job = start(root, 1000, draw.randint(7, 25))
    tree = ProcessTree(job.pid)
    try:
        wait_for(job, lambda: len([*root.glob("pid-*")]) == 3)
        everyone = set(tree.members())
        if (moment := draw.choice(["any", "locked", "marked", "marked"])) == "any":
            time.sleep(draw.uniform(0, 1.5))
        else:
            sign = ".spmd-commit*/*/journal" if moment == "locked" else "k=0/*INCOMPLETE*"
            before = {*root.glob(f"data/table/{sign}")}
            wait_for(job, lambda: {*root.glob(f"data/table/{sign}")} - before)
            time.sleep(draw.expovariate(1 / 0.02))
        ranks = [int(path.name.split("-")[2]) for path in sorted(root.glob("pid-*"))]
        victims = draw.choice([everyone, ranks[:1], ranks[:1], ranks[2:]])
        number = draw.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
        for victim in victims:
            try:
                os.kill(victim, number)
            except ProcessLookupError:
                continue
        job.wait(60)
    finally:
        tree.kill()
        job.kill()
        job.wait()
    while any(map(is_running, ranks)):
        time.sleep(0.01)


def run(root, count, seed, rows=2000, partitions=100):
    """How often other programs found the table readable after a kill, and how often not."""
    draw, seen, data = random.Random(seed), Counter(), root / "data"
    table = pl.select(n=pl.int_range(rows)).with_columns(k=pl.col("n") % partitions, v=0)
    table.lazy().sink_parquet(pl.PartitionBy(data / "table", key="k"))
    table.select(pl.max("v")).write_csv(data / "total.csv")
    runs = 0
    for _ in range(count):
        kill_one(root, draw)
        try:
            found = pl.read_parquet(data / "table/*/*.parquet")
        except pl.exceptions.ComputeError:
            seen["unreadable"] += 1
        else:
            seen["readable"] += 1
            runs, earlier = runs_in(found, rows), runs
            assert runs >= earlier
        if draw.random() < 0.5:  # Otherwise the next job has to recover it.
            command = [sys.executable, "-m", "polars_spmd", "recover", data]
            subprocess.run(command, check=True, env=environment(), capture_output=True)
            runs = check(data, rows, runs)
    assert start(root, 1, 20).wait(120) == 0
    check(data, rows, runs + 1)
    return seen


def check(data, rows, at_least):
    runs = runs_in(pl.read_parquet(data / "table"), rows)
    assert runs == pl.read_csv(data / "total.csv").item() >= at_least
    assert [*data.parent.rglob(".spmd*"), *data.rglob("*INCOMPLETE*")] == []
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"count": 200, "seed": 0, "rows": 2000, "partitions": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        print(
            "No row was lost. The table was:", dict(run(Path(folder), **vars(parser.parse_args())))
        )
