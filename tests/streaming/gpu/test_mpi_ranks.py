"""Real processes take a device each."""

from tests.streaming.gpu.support import cudf_polars, gpu_count
from tests.support.mpi_launch import run_script

JOB = """
    import polars as pl, pytest, polars_spmd as spmd
    from tests.streaming.gpu.support import PretendedGpus

    if {pretends}:
        PretendedGpus(count=2).install(pytest.MonkeyPatch())
    with spmd.SPMDEngine(local_engine="gpu", fallback="raise") as engine:
        rows = engine.partitioned(pl.select(k=pl.int_range(5000) % 2, rank=engine.rank))
        sums = rows.group_by("k").agg(pl.col("rank").sum()).sort("k").collect(engine=engine)
        assert sums.rows() == [(0, 2500), (1, 2500)]
        devices = engine.comm.gather(engine._runner.settings.device.engine.device)
        if engine.rank == 0:
            print(devices)
"""


def test_with_pretended_gpus():
    cudf_polars()
    assert run_script(JOB.format(pretends=True), 2, timeout=100).stdout.strip() == "[0, 1]"


def test_on_a_device(device):
    job = run_script(JOB.format(pretends=False), 2, timeout=100)
    assert job.stdout.strip() == str([0, 1 % gpu_count()])
