"""Combines two runs of bytes element by element."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polars_spmd.collectives.serialization.packing import ArraySpec, Bytes

# Takes two operands and the place for the result, which may be the first operand.
Fold = Callable[[Bytes, Bytes, Bytes], None]

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
# By NumPy's letter for a kind of dtype.
_OPS_OF_KIND = {
    **dict.fromkeys("biufc", tuple(_UFUNCS)),
    "m": ("sum", "min", "max"),
    "M": ("min", "max"),
}


def check_op(op: object) -> None:
    if not isinstance(op, str) or op not in _UFUNCS:
        raise ValueError(f"op must be 'sum', 'prod', 'min' or 'max', not {op!r}")


def fold_for(op: str, spec: ArraySpec) -> Fold:
    check_op(op)
    if spec.library == "torch" and spec.dtype == "bfloat16":
        return partial(_fold_bfloat16, _UFUNCS[op])
    dtype = _numpy_dtype(spec.dtype) if spec.library == "torch" else spec.dtype
    if dtype is None or op not in _OPS_OF_KIND.get(dtype.kind, ()):
        raise TypeError(
            f"cannot take the {op} of arrays of dtype {spec.dtype}; "
            "cast them to a boolean, integer, float or complex dtype"
        )
    return partial(_fold, _UFUNCS[op], dtype)


def _numpy_dtype(name: str) -> np.dtype[Any] | None:
    dtype = np.dtype(name) if name in np.sctypeDict else None
    # Other packages register dtypes with NumPy, so ranks could disagree about those.
    return dtype if dtype is not None and dtype.isbuiltin == 1 else None


# Overflow would warn on whichever rank happened to fold that element.
@np.errstate(all="ignore")
def _fold(ufunc: np.ufunc, dtype: np.dtype[Any], left: Bytes, right: Bytes, out: Bytes) -> None:
    ufunc(left.view(dtype), right.view(dtype), out=out.view(dtype))


@np.errstate(all="ignore")
def _fold_bfloat16(ufunc: np.ufunc, left: Bytes, right: Bytes, out: Bytes) -> None:
    """A bfloat16 is the upper half of a float32."""
    a, b = (np.left_shift(each.view(np.uint16), 16, dtype=np.uint32) for each in (left, right))
    ufunc(a.view(np.float32), b.view(np.float32), out=a.view(np.float32))
    # Rounds to nearest, ties to even. A NaN has only zeros in its lower half here, so it stays one.
    a += 0x7FFF + ((a >> 16) & 1)
    out.view(np.uint16)[:] = a >> 16
