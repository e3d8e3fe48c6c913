"""A job whose engine is never closed succeeds or fails with its program."""

import sys

import polars as pl
import pytest

from polars_spmd.engine.launcher.mpiexec import find_launcher
from tests.engine.cli.support import write_script
from tests.support.mpi_launch import run_command

SCRIPT = """
    import os, sys
    from sys import exit as leave
    import polars as pl
    import polars_spmd as spmd

    if __name__ == "__main__":
        engine = spmd.{engine}(checkpoint_dir="saved", resume=True)
        pl.scan_parquet("counter").select(pl.col("n") + 1).sink_parquet("counter", engine=engine)
        if "FAILS" in os.environ:
            {failure}
        else:
            try:
                raise SystemExit(1)
            except SystemExit as caught:
                caught.code -= 1
            {success}
"""


def check_tokens(folder, command):
    def count_after_run(**env):
        job = run_command(command, env=env, check=False)
        return job.returncode != 0, pl.read_parquet(folder / "counter").item()

    pl.select(n=0).write_parquet(folder / "counter")
    assert count_after_run(FAILS="1") == (True, 1)
    assert count_after_run() == (False, 1)
    assert [*folder.glob("saved/*"), *folder.glob(".spmd-*")] == []
    assert count_after_run() == (False, 2)


@pytest.mark.parametrize(
    ("engine", "failure", "success"),
    [
        ("SPMDEngine", "raise KeyError", "pass"),
        ("ProcessEngine", "sys.exit(1)", "sys.exit()"),
        ("SPMDEngine", "raise SystemExit(1)", "raise SystemExit(0)"),
        ("SPMDEngine", "exit('no input')", "exit()"),
        ("SPMDEngine", "leave(1)", "leave(0)"),
        ("SPMDEngine", "sys.excepthook = print; raise KeyError", "sys.excepthook = print"),
    ],
)
def test_tokens_outlast_a_failure_and_not_a_success(
    tmp_path, monkeypatch, engine, failure, success
):
    monkeypatch.chdir(tmp_path)
    source = SCRIPT.format(engine=engine, failure=failure, success=success)
    check_tokens(tmp_path, [sys.executable, write_script(tmp_path, source)])


@pytest.mark.mpi
def test_tokens_outlast_the_failure_of_another_rank_than_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failure = "raise SystemExit(engine.rank)"
    source = SCRIPT.format(engine="SPMDEngine", failure=failure, success="pass")
    script = write_script(tmp_path, source)
    check_tokens(tmp_path, [*find_launcher().command(2), sys.executable, script])
