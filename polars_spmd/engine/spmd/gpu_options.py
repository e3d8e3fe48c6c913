"""Gives every rank a usable device for `local_engine="gpu"`, or raises one error on all."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.engine.base.options import require_equal
from polars_spmd.engine.host import gpu_devices
from polars_spmd.engine.host.gpu_devices import GpuUnusableError, VisibleGpus
from polars_spmd.streaming.gpu.context import COPIES
from polars_spmd.streaming.gpu.device import CUDF_VERSION, CudfDevice
from polars_spmd.streaming.runtime.settings import Settings

T = TypeVar("T")

_INSTALL = "pip install 'polars-spmd[gpu]'"
# The rest is for CUDA itself, for fragmentation, and for guesses that are too low.
_PLANNED_FRACTION = 0.5


def agree_on_gpus(comm: Communicator, local_engine: object, gather_bytes: int) -> Settings:
    """Collective. `gather_bytes` is what the ranks' hosts have room for."""
    given = local_engine if isinstance(local_engine, pl.GPUEngine) else pl.GPUEngine()
    forbids_cpu = given.config.get("raise_on_fail", False)

    def observe() -> tuple[dict[str, object], VisibleGpus]:
        shared = {"the version of cudf-polars": _version(), "raise_on_fail": forbids_cpu}
        return shared, _visible_gpus(given)

    shared, visible = zip(*_on_all_ranks(comm, observe), strict=True)
    require_equal(shared, "with another, ranks would disagree on what runs on the GPU")
    assignments = gpu_devices.assign(visible)
    number = assignments[comm.rank].number
    _on_all_ranks(comm, lambda: gpu_devices.take(number))
    rooms = [int(each.memory * _PLANNED_FRACTION) for each in assignments]
    return Settings(
        device=CudfDevice(_engine(given, number), rooms[comm.rank], forbids_cpu),
        # A gathered table stands beside every piece, and leaves it half the room.
        gather_bytes=min(gather_bytes, min(rooms) // COPIES // 2),
    )


def _on_all_ranks(comm: Communicator, attempt: Callable[[], T]) -> list[T]:
    """Every rank's value, or on all ranks the first rank's failure."""
    value: Any = None
    failure = None
    try:
        value = attempt()
    except Exception as error:
        cause = error if isinstance(error, GpuUnusableError) else f"{type(error).__name__}: {error}"
        failure = f"rank {comm.rank} on {socket.gethostname()} cannot use a GPU: {cause}"
    values, failures = zip(*comm.allgather((value, failure)), strict=True)
    if found := [*filter(None, failures)]:
        others = f". Nor can {len(found) - 1} other rank(s)" if len(found) > 1 else ""
        raise SPMDError(f'{found[0]}{others}. To run on the CPU, use local_engine="streaming"')
    return [*values]


def _version() -> str:
    if not IS_POLARS_1:
        raise GpuUnusableError(
            f"it has Polars {pl.__version__}, and cudf-polars works only with Polars 1. "
            f"This installs both: {_INSTALL}"
        )
    try:
        import cudf_polars
    except ImportError as error:
        raise GpuUnusableError(
            f"cudf-polars cannot be imported ({error}). Run {_INSTALL}"
        ) from None
    if not cudf_polars.__version__.startswith(f"{CUDF_VERSION}."):
        raise GpuUnusableError(
            f"it has cudf-polars {cudf_polars.__version__}, and where cuDF's answers equal "
            f"Polars' is known only for {CUDF_VERSION}. Run {_INSTALL}"
        )
    return str(cudf_polars.__version__)


def _visible_gpus(given: pl.GPUEngine) -> VisibleGpus:
    from cudf_polars.utils.config import ConfigOptions

    if given.config.get("executor") not in (None, "in-memory"):
        raise GpuUnusableError(
            f"its GPUEngine has executor={given.config['executor']!r}, but SPMDEngine divides "
            "the work itself. Leave `executor` out, or use spmd.cudf_engine() for cuDF's own"
        )
    ConfigOptions.from_polars_engine(_engine(given, 0))  # It checks the other options.
    wanted = given.device
    if wanted is None and given.memory_resource is not None:
        wanted = gpu_devices.current_device()  # The one that the resource was made for.
    return gpu_devices.observe(wanted)


def _engine(given: pl.GPUEngine, number: int) -> pl.GPUEngine:
    config: dict[str, Any] = {**given.config, "executor": "in-memory", "raise_on_fail": True}
    return pl.GPUEngine(device=number, memory_resource=given.memory_resource, **config)
