"""Cuts the power before each file-system call of a sink, on ext4. Needs root, for loop devices.

A copy of the mounted image holds what a disk would: only what has been synced or written back.

python -m tests.streaming.storage.power_cuts
"""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from tests.streaming.sinks.test_recovery import (
    add_one,
    is_tidy,
    read_by_others,
    runs_in,
    scan,
    start,
)
from tests.streaming.storage.support import before_each_call


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


@contextmanager
def mounted(image, folder):
    run("mount", "-o", "loop,commit=600,noauto_da_alloc", image, folder)
    try:
        yield folder / "root"
    finally:
        run("umount", "--lazy", folder)


def cut_before_each_call(scratch):
    image, folder, copies = scratch / "image", scratch / "mount", []
    folder.mkdir()
    run("mkfs.ext4", "-q", image, "8M")

    def cut(*_):
        copies.append(scratch / f"copy{len(copies)}")
        run("cp", "--sparse=always", image, copies[-1])

    with mounted(image, folder) as root:
        base = start(root)
        os.sync()
        with before_each_call(cut):
            add_one(base)
        cut()
    for copy in copies:
        with mounted(copy, folder) as root:
            list(read_by_others(base, "parquet"))
            runs = runs_in(scan(base))
            assert runs == runs_in(pl.read_parquet(base))
            assert is_tidy(root)
        yield runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = list(cut_before_each_call(Path(scratch)))
    assert results == sorted(results)
    assert results[-1] == 1
    print(f"Wholly old after {results.count(0)} cuts, and wholly new after {results.count(1)}")
