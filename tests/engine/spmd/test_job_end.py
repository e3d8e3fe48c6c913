"""A job whose engine is never closed succeeds or fails with its program."""

import subprocess
import sys

import polars as pl
import pytest

from tests.engine.cli.support import write_script

SCRIPT = """
    import os, sys
    import polars as pl
    import polars_spmd as spmd

    if __name__ == "__main__":
        engine = spmd.{engine}(checkpoint_dir="saved", resume=True)
        pl.scan_parquet("counter").select(pl.col("n") + 1).sink_parquet("counter", engine=engine)
        if "FAILS" in os.environ:
            {failure}
"""


@pytest.mark.parametrize(
    ("engine", "failure"), [("SPMDEngine", "raise KeyError"), ("ProcessEngine", "sys.exit(1)")]
)
def test_tokens_outlast_a_failure_and_not_a_success(tmp_path, monkeypatch, engine, failure):
    def count_after_run():
        job = subprocess.run([sys.executable, script], cwd=tmp_path, timeout=60, check=False)
        return job.returncode, pl.read_parquet(tmp_path / "counter").item()

    script = write_script(tmp_path, SCRIPT.format(engine=engine, failure=failure))
    pl.select(n=0).write_parquet(tmp_path / "counter")
    with monkeypatch.context() as patch:
        patch.setenv("FAILS", "1")
        assert count_after_run() == (1, 1)

    assert [count_after_run(), count_after_run()] == [(0, 1), (0, 2)]
    assert [*tmp_path.glob("saved/*"), *tmp_path.glob(".spmd-*")] == []
