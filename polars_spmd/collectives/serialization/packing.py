"""Converts NumPy, CuPy and torch arrays to flat bytes in host memory, and back."""

import importlib
import math
import sys
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
ArrayLibrary = Literal["numpy", "cupy", "torch"]


class ArraySpec(NamedTuple):
    """An array's library, dtype, shape, device and order: everything but its bytes."""

    library: ArrayLibrary
    # For torch, the dtype's name: NumPy has no equivalent of some.
    dtype: Any
    itemsize: int
    shape: tuple[int, ...]
    # Its type alone, such as "cuda": a device's number means nothing to another rank.
    device: str = "cpu"
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(f"this needs torch: install 'polars-spmd[torch]' ({error})") from error


def spec_of(x: Any) -> ArraySpec | None:
    """`None` unless `x` is an array that a spec and bytes describe in full."""
    if type(x) in (np.ndarray, np.memmap):
        if x.dtype.hasobject or not x.itemsize:
            return None
        order: Literal["C", "F"] = "F" if x.flags.fnc else "C"
        return ArraySpec("numpy", x.dtype, x.itemsize, x.shape, order=order)
    if type(x) is _loaded("cupy", "ndarray"):
        return ArraySpec("cupy", x.dtype, x.itemsize, x.shape, "cuda")
    if type(x) is _loaded("torch", "Tensor"):
        if x.layout != import_torch().strided or x.is_quantized or x.is_nested or x.is_meta:
            return None
        dtype = str(x.dtype).removeprefix("torch.")
        return ArraySpec("torch", dtype, x.element_size(), tuple(x.shape), x.device.type)
    return None


def is_tensor(x: object) -> bool:
    return isinstance(x, _loaded("torch", "Tensor") or ())


def pack(x: Any, spec: ArraySpec) -> Bytes:
    """The elements in `spec.order`. This is `x`'s own memory where it can be."""
    if not spec.nbytes:
        return np.empty(0, np.uint8)
    if spec.library == "torch":
        x = tensor_bytes(x).cpu().numpy()
    elif spec.library == "cupy":
        x = x.get(order="C")
    data: Bytes = np.asarray(x).ravel(spec.order).view(np.uint8)
    return data


def tensor_bytes(tensor: Any) -> Any:
    """A flat `uint8` tensor on the same device. Shares memory where it can."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous whatever its stride, but `view` wants a stride of one.
    return dense.as_strided((dense.numel(),), (1,)).view(import_torch().uint8)


def unpack(data: Bytes, spec: ArraySpec, near: object = None) -> Any:
    """An array that takes over `data`.

    If it belongs on a GPU, that is the one which holds `near`, or else the current one.
    """
    if spec.library == "torch":
        return unpack_tensor(import_torch().from_numpy(data), spec, near)
    array = np.ndarray(spec.shape, spec.dtype, data, order=spec.order)
    if spec.library == "numpy":
        return array
    cupy = importlib.import_module("cupy")
    with near.device if isinstance(near, cupy.ndarray) else nullcontext():
        return cupy.asarray(array)


def unpack_tensor(data: Any, spec: ArraySpec, near: Any = None) -> Any:
    torch = import_torch()
    device = near.device if is_tensor(near) and near.device.type == spec.device else spec.device
    dtype = getattr(torch, spec.dtype)
    if not spec.nbytes:
        return torch.empty(spec.shape, dtype=dtype, device=device)
    return data.view(dtype).reshape(spec.shape).to(device)


def unpack_copy(data: bytes, spec: ArraySpec, near: object = None) -> Any:
    return unpack(np.frombuffer(data, np.uint8).copy(), spec, near)


def copy_of(x: Any, spec: ArraySpec) -> Any:
    """What another rank would receive for `x`, but on the same device."""
    if spec.library == "torch":
        layout = import_torch().contiguous_format
        return x.detach().clone(memory_format=layout)
    if spec.library == "cupy":
        with x.device:  # CuPy copies to the current device.
            return x.copy(order="C")
    return np.array(x, order=spec.order)


def _loaded(module: str, name: str) -> Any:
    """Nobody can hold an array of a library that was never imported."""
    return getattr(sys.modules.get(module), name, None)
