"""A machine with pretended GPUs. Polars' hook and cuDF's translator are real; no kernel runs."""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import polars as pl
import pytest

from polars_spmd.engine import gpu_devices
from polars_spmd.streaming.memory.sizes import bytes_of


def cudf_polars():
    return pytest.importorskip("cudf_polars", reason="needs the gpu extra: run make test-gpu")


def gpu_count():
    cudf_polars()
    try:
        return len(gpu_devices.visible_gpus())
    except gpu_devices.Unusable:
        return 0


@dataclass
class Launch:
    device: int
    # The kinds of node in cuDF's plan.
    nodes: set[str]
    # What its sources would load into the device.
    bytes: int


@dataclass
class PretendedGpus:
    count: int = 1
    memory: int = 1 << 34
    # What a launch can really load, if that is less.
    capacity: int | None = None
    launches: list[Launch] = field(default_factory=list)
    overflows: int = 0
    # Called while a launch holds the device.
    on_launch: object = lambda: None

    def install(self, monkeypatch):
        from cuda.bindings import runtime

        here = threading.local()

        def set_device(number):
            here.device = number

        def properties(number):
            uuid = SimpleNamespace(bytes=bytes([number]) * 16)
            return SimpleNamespace(uuid=uuid, totalGlobalMem=self.memory)

        def succeeding(function):
            def call(*arguments):
                value = function(*arguments)
                return runtime.cudaError_t.cudaSuccess, *([] if value is None else [value])

            return call

        for name, function in {
            "cudaGetDeviceCount": lambda: self.count,
            "cudaGetDeviceProperties": properties,
            "cudaGetDevice": lambda: getattr(here, "device", 0),
            "cudaSetDevice": set_device,
            "cudaFree": lambda _: None,
        }.items():
            monkeypatch.setattr(runtime, name, succeeding(function))
        monkeypatch.setattr(gpu_devices, "_taken", None)

        # The translator waits for a CUDA stream when it meets a join on a condition.
        stream = SimpleNamespace(synchronize=lambda: None)
        monkeypatch.setattr(cudf_polars().dsl.ir, "get_cuda_stream", lambda: stream)

        collect = pl.GPUEngine.collect

        def noting_frame(engine, frame, **options):
            here.frame = frame
            try:
                return collect(engine, frame, **options)
            finally:
                del here.frame

        def kernels(plan, *_, config_options, **__):
            assert config_options.raise_on_fail
            assert config_options.executor.name == "in-memory"
            assert config_options.device == here.device
            self._launch(plan, here.device)
            return here.frame.collect(engine="in-memory")

        monkeypatch.setattr(pl.GPUEngine, "collect", noting_frame)
        monkeypatch.setattr(cudf_polars().callback, "_callback", kernels)

    def _launch(self, plan, device):
        from cudf_polars.dsl.traversal import traversal

        nodes = list(traversal([plan]))
        # Any other leaves columns marked as sorted that no longer are.
        assert all(node.stable for node in nodes if type(node).__name__ == "Distinct")
        size = sum(bytes_of(_loaded_by(node)) for node in nodes if not node.children)
        if size > (self.capacity or self.memory):
            self.overflows += 1
            raise MemoryError("std::bad_alloc: out_of_memory")
        self.launches.append(Launch(device, {type(node).__name__ for node in nodes}, size))
        self.on_launch()

    @property
    def nodes(self):
        return {kind for launch in self.launches for kind in launch.nodes}


def _loaded_by(source):
    match type(source).__name__:
        case "DataFrameScan":
            return pl.DataFrame._from_pydf(source.df).select(source.projection or pl.all())
        case "Scan":
            rows = pl.scan_parquet(source.paths).select(source.with_columns or pl.all())
            return rows.slice(
                source.skip_rows, None if source.n_rows < 0 else source.n_rows
            ).collect()
        case "PythonScan":
            return pl.concat(
                source.run_source_function(source.options, source.schema, context=None)[1]
            )
    return pl.DataFrame()
