"""Which device a rank takes, and what all ranks say if one has none."""

import sys
import threading

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.engine.cudf import device as cudf_device
from polars_spmd.engine.host.gpu_devices import Gpu, VisibleGpus, assign
from tests.streaming.gpu.support import gpu_count
from tests.support.ranks import on_ranks

A, B, C = (Gpu(name, 600) for name in (b"a", b"b", b"c"))
QUERY = pl.LazyFrame({"x": range(9)}).select(pl.col("x").sum())


@pytest.mark.parametrize(
    ("sightings", "expected"),
    [
        pytest.param(
            [VisibleGpus(host, at, (A, B)) for at, host in enumerate("xyxy")],
            [(0, 600), (0, 600), (1, 600), (1, 600)],
            id="hosts take turns",
        ),
        pytest.param(
            [VisibleGpus("x", at, (A, B)) for at in range(3)],
            [(0, 300), (1, 600), (0, 300)],
            id="more ranks than devices",
        ),
        pytest.param(
            [VisibleGpus("x", 1, (A,)), VisibleGpus("x", 2, (B,))],
            [(0, 600), (0, 600)],
            id="each sees only its own",
        ),
        pytest.param(
            [VisibleGpus("x", 1, (A, B)), VisibleGpus("x", 2, (A,)), VisibleGpus("x", 3, (B, C))],
            [(1, 600), (0, 600), (1, 600)],
            id="views overlap",
        ),
        pytest.param(
            [VisibleGpus("x", 1, (A, B))] * 3, [(0, 600)] * 3, id="threads share one and take turns"
        ),
        pytest.param(
            [VisibleGpus("x", 1, (A, B)), VisibleGpus("x", 2, (A, B), fixed=0)],
            [(1, 600), (0, 600)],
            id="one names its device",
        ),
        pytest.param(
            [VisibleGpus("x", at, (A, B, C), preferred=at) for at in (1, 2)],
            [(1, 600), (2, 600)],
            id="a part of the job",
        ),
    ],
)
def test_assignment(sightings, expected):
    assert [(each.number, each.memory) for each in assign(sightings)] == expected


def test_another_version_of_cudf_polars_is_refused(gpus, monkeypatch):
    monkeypatch.setattr("cudf_polars.__version__", "26.12.00")
    with pytest.raises(spmd.SPMDError, match=r"26\.12\.00.*known only for 26\.10"):
        on_ranks(lambda engine: None, local_engine="gpu")


def errors_of(engine_for_rank, ranks=3):
    """What creating the engine raises, which must be the same on all ranks."""

    def run(comm):
        with pytest.raises(spmd.SPMDError) as caught:
            spmd.SPMDEngine(comm, local_engine=engine_for_rank(comm.rank))
        return str(caught.value)

    (message,) = set(spmd.run_threads(run, ranks))
    return message


def test_missing_packages_or_polars_2_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf_polars", None)
    cause = "cannot be imported" if pl.__version__.startswith("1.") else "only with Polars 1"
    message = errors_of(lambda _: "gpu")
    assert message.startswith("rank 0 on ")
    assert cause in message
    assert "pip install 'polars-spmd[gpu]'" in message


def test_ranks_must_agree_on_using_a_gpu():
    message = errors_of(lambda rank: pl.GPUEngine() if rank else "streaming")
    assert "'streaming' on rank 0 but 'gpu' on rank 1" in message


def test_a_host_without_a_gpu_says_what_cuda_said():
    if gpu_count():
        pytest.skip("this host has a GPU")
    assert "cannot use a GPU: CUDA says" in errors_of(lambda _: "gpu")


@pytest.mark.parametrize("function", ["cudaGetDeviceCount", "cudaFree"])
def test_one_rank_without_a_usable_gpu_fails_all(gpus, monkeypatch, function):
    from cuda.bindings import runtime

    here, works = threading.local(), getattr(runtime, function)

    def failing(*arguments):
        return (runtime.cudaError_t.cudaErrorNoDevice, 0) if here.rank == 1 else works(*arguments)

    def gpu(rank):
        here.rank = rank
        return "gpu"

    monkeypatch.setattr(runtime, function, failing)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    message = errors_of(gpu)
    assert message.startswith("rank 1 on ")
    assert "no CUDA-capable device is detected\" with CUDA_VISIBLE_DEVICES='7'" in message
    assert "nvidia-smi" in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"device": 2}, "asks for device 2, but it sees 2 GPU(s)"),
        ({"executor": "streaming"}, "use spmd.cudf_engine()"),
        ({"colour": "green"}, "colour"),
        ({"raise_on_fail": True}, "raise_on_fail is False on rank 0 but True on rank 2"),
    ],
)
def test_one_ranks_bad_gpu_engine_fails_all(gpus, options, expected):
    gpus.count = 2
    message = errors_of(lambda rank: pl.GPUEngine(**options) if rank == 2 else "gpu")
    assert "rank 2" in message
    assert expected in message


def test_threads_cannot_use_two_devices(gpus):
    gpus.count = 2
    assert "one process for each GPU" in errors_of(lambda rank: pl.GPUEngine(device=rank), 2)


def test_the_launchers_rank_on_the_host_decides_and_the_process_keeps_its_device(gpus, monkeypatch):
    gpus.count = 4
    for local_rank in "60":
        monkeypatch.setenv("MPI_LOCALRANKID", local_rank)
        on_ranks(lambda engine: QUERY.collect(engine=engine), local_engine="gpu")
    assert {launch.device for launch in gpus.launches} == {2}


def test_the_device_of_an_earlier_cudf_engine_is_kept(gpus, monkeypatch):
    gpus.count = 2
    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    monkeypatch.setattr(cudf_device, "_move_own_device_first", lambda: None)
    cudf_device.claim()
    on_ranks(lambda engine: QUERY.collect(engine=engine), local_engine="gpu")
    assert {launch.device for launch in gpus.launches} == {0}


def test_cudf_engine_refuses_a_process_that_is_on_another_device(gpus, monkeypatch):
    gpus.count = 2
    monkeypatch.setattr(cudf_device, "_move_own_device_first", lambda: None)
    on_ranks(lambda _: None, local_engine=pl.GPUEngine(device=1))
    with pytest.raises(spmd.SPMDError, match="its process already uses device 1"):
        cudf_device.claim()


def test_a_gpu_engines_options_reach_cudf(gpus):
    gpus.count, resource = 2, object()
    given = pl.GPUEngine(device=1, memory_resource=resource, parquet_options={"chunked": False})
    (used,) = on_ranks(lambda engine: engine._runner.settings.device.engine, 1, local_engine=given)
    assert (used.device, used.memory_resource) == (1, resource)
    assert used.config["parquet_options"] == {"chunked": False}
