"""Finds this process's GPUs, and divides those of a host among its ranks."""

import os
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polars_spmd.collectives.bootstrap.rank_process import rank_on_this_host


class GpuUnusableError(Exception):
    """Raised when this rank cannot use a GPU. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Gpu:
    """One CUDA device, and its memory in bytes."""

    # The same in every process, unlike a device's number.
    uuid: bytes
    memory: int


@dataclass(frozen=True)
class VisibleGpus:
    """The GPUs that a rank sees, in the order of `CUDA_VISIBLE_DEVICES`."""

    host: str
    process: int
    gpus: tuple[Gpu, ...]
    # The number of the one that it has to take.
    fixed: int | None = None
    # Among equally free ones, it starts here. That keeps separate communicators apart.
    preferred: int = 0


@dataclass(frozen=True)
class GpuAssignment:
    """The device that a rank is to use, by its number in that rank's process."""

    number: int
    # The device's memory, divided among the processes that have taken it.
    memory: int


_taken: int | None = None
_taking = threading.Lock()


def observe(wanted: int | None) -> VisibleGpus:
    gpus = visible_gpus()
    if wanted is not None and not 0 <= wanted < len(gpus):
        raise GpuUnusableError(
            f"its GPUEngine asks for device {wanted}, but it sees {len(gpus)} GPU(s){_visible()}. "
            "Leave `device` out to have one chosen"
        )
    fixed = _taken if wanted is None else wanted
    return VisibleGpus(socket.gethostname(), os.getpid(), gpus, fixed, rank_on_this_host() or 0)


def assign(by_rank: Sequence[VisibleGpus]) -> list[GpuAssignment]:
    """For each rank. Ranks that are threads of one process share a device, as libcudf demands."""
    users: Counter[tuple[str, bytes]] = Counter()
    numbers: dict[tuple[Any, ...], int] = {}

    def process(seen: VisibleGpus) -> tuple[Any, ...]:
        return seen.host, seen.process, seen.gpus  # Containers can repeat the first two.

    # Those with the least choice go first.
    for seen in sorted(by_rank, key=lambda each: len(each.gpus) if each.fixed is None else 0):
        if process(seen) not in numbers:
            count = len(seen.gpus)
            in_turn = [(seen.preferred + step) % count for step in range(count)]
            freest = min(in_turn, key=lambda at: users[seen.host, seen.gpus[at].uuid])
            numbers[process(seen)] = number = freest if seen.fixed is None else seen.fixed
            users[seen.host, seen.gpus[number].uuid] += 1

    def assignment(seen: VisibleGpus) -> GpuAssignment:
        number = numbers[process(seen)] if seen.fixed is None else seen.fixed
        gpu = seen.gpus[number]
        return GpuAssignment(number, gpu.memory // max(1, users[seen.host, gpu.uuid]))

    return [*map(assignment, by_rank)]


def take(number: int) -> None:
    """Start CUDA on the device, which is this process's from now on."""
    global _taken
    with _taking:
        if _taken not in (None, number):
            raise GpuUnusableError(
                f"it is to use device {number}, but its process already uses device {_taken}, "
                "and cuDF allows only one. Start one process for each GPU"
            )
        _cuda("cudaSetDevice", number)
        _cuda("cudaFree", 0)
        _taken = number


def current_device() -> int:
    return int(_cuda("cudaGetDevice"))


def visible_gpus() -> tuple[Gpu, ...]:
    """At least one: CUDA reports none as an error."""
    found = (_cuda("cudaGetDeviceProperties", at) for at in range(_cuda("cudaGetDeviceCount")))
    return tuple(Gpu(bytes(each.uuid.bytes), each.totalGlobalMem) for each in found)


def _cuda(function: str, *arguments: int) -> Any:
    from cuda.bindings import runtime

    status, *values = getattr(runtime, function)(*arguments)
    if status != runtime.cudaError_t.cudaSuccess:
        raise GpuUnusableError(
            f'CUDA says "{runtime.cudaGetErrorString(status)[1].decode()}"{_visible()}. It needs '
            "an NVIDIA GPU with a driver for CUDA 13: see what nvidia-smi shows on that host"
        )
    return values[0] if values else None


def _visible() -> str:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if value is None else f" with CUDA_VISIBLE_DEVICES={value!r}"
