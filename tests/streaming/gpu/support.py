"""A machine with pretended GPUs. Polars' hook and cuDF's translator are real; `kernels` is not."""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import polars as pl
import pytest

from polars_spmd.common import polars_compat
from polars_spmd.common.sizes import bytes_of
from polars_spmd.engine.host import gpu_devices


def cudf_polars():
    return pytest.importorskip("cudf_polars", reason="needs the gpu extra: run make test-gpu")


def gpu_count():
    cudf_polars()
    try:
        return len(gpu_devices.visible_gpus())
    except gpu_devices.GpuUnusableError:
        return 0


def plain_translation(frame, optimizations=None):
    """What cuDF alone makes of a query, or nothing if it refuses it."""
    visitor = polars_compat.visit(frame, optimizations or pl.QueryOptFlags())
    translator = cudf_polars().Translator(visitor, pl.GPUEngine(executor="in-memory"))
    plan = translator.translate_ir()
    return None if translator.errors else plan


@dataclass
class Launch:
    device: int
    plan: object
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

        from tests.streaming.gpu import kernels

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

        def callback(plan, *_, config_options, **__):
            assert config_options.raise_on_fail
            assert config_options.executor.name == "in-memory"
            assert config_options.device == here.device
            self._launch(plan, here.device)
            return kernels.run(plan)

        monkeypatch.setattr(cudf_polars().callback, "_callback", callback)

    def _launch(self, plan, device):
        from cudf_polars.dsl.traversal import traversal

        from tests.streaming.gpu.kernels import loaded_by

        nodes = list(traversal([plan]))
        # Any other leaves columns marked as sorted that no longer are.
        assert all(node.stable for node in nodes if type(node).__name__ == "Distinct")
        size = sum(bytes_of(loaded_by(node)) for node in nodes if not node.children)
        if size > (self.capacity or self.memory):
            self.overflows += 1
            raise MemoryError("std::bad_alloc: out_of_memory")
        self.launches.append(Launch(device, plan, {type(node).__name__ for node in nodes}, size))
        self.on_launch()

    @property
    def nodes(self):
        return {kind for launch in self.launches for kind in launch.nodes}
