"""Sinks on ranks that are separate processes."""

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.mpi_launch import run_script

ROWS = 600_000
JOB = f"""
    import os
    import polars_spmd as spmd
    import polars as pl

    os.chdir(os.environ["OUTPUT"])
    with spmd.SPMDEngine(fallback="raise") as engine:
        start, stop = [(0, 10), (10, 10), (10, {ROWS})][engine.rank]
        table = engine.partitioned(pl.select(n=pl.int_range(start, stop)))
        table = table.with_columns(key=pl.col("n") % 2)
        parts = pl.PartitionBy("parts", key="key", max_rows_per_file=100_000)
        table.sink_parquet("one.parquet", engine=engine)
        table.sink_parquet(parts, engine=engine)
        for target in ("one.parquet", parts):
            try:
                table.cast(pl.Int8).sink_parquet(target, engine=engine)
            except pl.exceptions.InvalidOperationError:
                assert sorted(os.listdir()) == ["one.parquet", "parts"]
            else:
                raise AssertionError("rank 2 has rows that do not fit")
            engine.comm.barrier()
        table.slice(9, 2).sink_csv("/dev/stdout", engine=engine)
"""


def test_files_parts_a_failure_and_standard_output(tmp_path):
    job = run_script(JOB, 3, env={"OUTPUT": str(tmp_path)})
    assert job.stdout == "n,key\n9,1\n10,0\n"
    table = pl.select(n=pl.int_range(ROWS)).with_columns(key=pl.col("n") % 2)
    assert_frame_equal(pl.read_parquet(tmp_path / "one.parquet"), table)
    assert_frame_equal(pl.read_parquet(tmp_path / "parts"), table.sort("key", maintain_order=True))
