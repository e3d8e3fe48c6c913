"""NumPy, CuPy and torch arrays as flat bytes in host memory, and back."""

import importlib
import math
import sys
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
Library = Literal["numpy", "cupy", "torch"]


class Form(NamedTuple):
    """All that an array is, apart from its bytes."""

    library: Library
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


def form_of(x: Any) -> Form | None:
    """`None` unless `x` is an array that a form and bytes describe in full."""
    if type(x) in (np.ndarray, np.memmap):
        if x.dtype.hasobject or not x.itemsize:
            return None
        order: Literal["C", "F"] = "F" if x.flags.fnc else "C"
        return Form("numpy", x.dtype, x.itemsize, x.shape, order=order)
    if type(x) is _loaded("cupy", "ndarray"):
        return Form("cupy", x.dtype, x.itemsize, x.shape, "cuda")
    if type(x) is _loaded("torch", "Tensor"):
        if x.layout != import_torch().strided or x.is_quantized or x.is_nested or x.is_meta:
            return None
        dtype = str(x.dtype).removeprefix("torch.")
        return Form("torch", dtype, x.element_size(), tuple(x.shape), x.device.type)
    return None


def is_tensor(x: object) -> bool:
    return isinstance(x, _loaded("torch", "Tensor") or ())


def pack(x: Any, form: Form) -> Bytes:
    """The elements in `form.order`. This is `x`'s own memory where it can be."""
    if not form.nbytes:
        return np.empty(0, np.uint8)
    if form.library == "torch":
        x = tensor_bytes(x).cpu().numpy()
    elif form.library == "cupy":
        x = x.get(order="C")
    data: Bytes = np.asarray(x).ravel(form.order).view(np.uint8)
    return data


def tensor_bytes(tensor: Any) -> Any:
    """A flat `uint8` tensor on the same device. Shares memory where it can."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous whatever its stride, but `view` wants a stride of one.
    return dense.as_strided((dense.numel(),), (1,)).view(import_torch().uint8)


def unpack(data: Bytes, form: Form, near: object = None) -> Any:
    """An array that takes over `data`.

    If it belongs on a GPU, that is the one which holds `near`, or else the current one.
    """
    if form.library == "torch":
        return unpack_tensor(import_torch().from_numpy(data), form, near)
    array = np.ndarray(form.shape, form.dtype, data, order=form.order)
    if form.library == "numpy":
        return array
    cupy = importlib.import_module("cupy")
    with near.device if isinstance(near, cupy.ndarray) else nullcontext():
        return cupy.asarray(array)


def unpack_tensor(data: Any, form: Form, near: Any = None) -> Any:
    torch = import_torch()
    device = near.device if is_tensor(near) and near.device.type == form.device else form.device
    dtype = getattr(torch, form.dtype)
    if not form.nbytes:
        return torch.empty(form.shape, dtype=dtype, device=device)
    return data.view(dtype).reshape(form.shape).to(device)


def unpack_copy(data: bytes, form: Form, near: object = None) -> Any:
    return unpack(np.frombuffer(data, np.uint8).copy(), form, near)


def copy_of(x: Any, form: Form) -> Any:
    """What another rank would receive for `x`, but on the same device."""
    if form.library == "torch":
        layout = import_torch().contiguous_format
        return x.detach().clone(memory_format=layout)
    if form.library == "cupy":
        with x.device:  # CuPy copies to the current device.
            return x.copy(order="C")
    return np.array(x, order=form.order)


def _loaded(module: str, name: str) -> Any:
    """Nobody can hold an array of a library that was never imported."""
    return getattr(sys.modules.get(module), name, None)
