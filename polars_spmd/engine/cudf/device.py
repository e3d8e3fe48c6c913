"""Gives this process its GPU.

cudf-polars' streaming engine always works on the first visible device, from many threads. So a
rank chooses by moving its own to the front of `CUDA_VISIBLE_DEVICES`. The others stay visible,
because UCX copies directly only between devices that both processes see.
"""

import os
from functools import cache

from polars_spmd.collectives.bootstrap.rank_process import rank_on_this_host
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.host import gpu_devices

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def claim() -> None:
    """Choose the device, once for the life of the process, and see that it works."""
    try:
        _move_own_device_first()
        activate()
    except SPMDError:
        raise
    except gpu_devices.GpuUnusableError as error:
        raise SPMDError(f"cudf_engine found no usable GPU for a rank: {error}") from error
    except Exception as error:
        raise SPMDError(
            f"cudf_engine found no usable GPU ({type(error).__name__}: {error}). "
            f"Check the NVIDIA driver and {_VISIBLE}, or use SPMDEngine to run on CPUs"
        ) from error


def activate() -> None:
    """Give the calling thread a CUDA context, which UCX looks for when it starts.

    cuDF allows one device in a process, so a later `SPMDEngine` has to keep this one.
    """
    gpu_devices.take(0)


@cache
def _move_own_device_first() -> None:
    local_rank = rank_on_this_host() or 0
    if local_rank == 0:
        return
    devices = _visible_devices()
    first = local_rank % len(devices) if devices else 0
    if first == 0:
        return
    if _has_cuda_started():
        raise SPMDError(
            f"cudf_engine cannot move this rank to GPU {devices[first]}, as CUDA has already "
            "started. Call cudf_engine() before anything else uses CUDA or MPI, or have the "
            f"launcher give each rank one device in {_VISIBLE}"
        )
    os.environ[_VISIBLE] = ",".join(devices[first:] + devices[:first])


def _visible_devices() -> list[str]:
    if _VISIBLE in os.environ:
        return [name.strip() for name in os.environ[_VISIBLE].split(",") if name.strip()]
    # Not CUDA's own count: asking for it starts CUDA, which reads the variable only once.
    import pynvml

    pynvml.nvmlInit()
    return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _has_cuda_started() -> bool:
    from cuda.bindings import driver

    status, _ = driver.cuDeviceGetCount()
    return bool(status == driver.CUresult.CUDA_SUCCESS)
