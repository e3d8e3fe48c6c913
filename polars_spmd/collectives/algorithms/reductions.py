"""Implements `allreduce`, `reduce` and `reducescatter`, for arrays and single numbers."""

import decimal
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np

from polars_spmd.collectives.algorithms import places, routes
from polars_spmd.collectives.algorithms.folds import Fold, check_op, fold_for
from polars_spmd.collectives.algorithms.gathers import gather_values
from polars_spmd.collectives.algorithms.relay import Transfer, cut, relay, split
from polars_spmd.collectives.algorithms.routes import Algorithm
from polars_spmd.collectives.algorithms.torch_backend import backend_of
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.serialization import packing
from polars_spmd.collectives.serialization.packing import ArraySpec, Bytes
from polars_spmd.common.errors import CollectiveMismatchError

# Communicators whose ranks have turned out to compute alike.
_alike: WeakSet[Channel] = WeakSet()

# Never rounds a sum or a product, whatever context each rank's thread has.
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


class _ReduceMode(IntEnum):
    """What a rank proposes. Unless all propose the same, the array is relayed."""

    RELAY = 0
    INLINE = 1  # Its bytes follow.
    BACKEND = 2


def reduce_to(
    operation: Operation, a: Any, op: str, root: int | None, algorithm: Algorithm | None
) -> Any:
    """The result is for `root`, or for all ranks if that is `None`."""
    kind = "allreduce" if root is None else f"reduce(root={root})"
    if _is_scalar(a):
        result = _reduce_scalars(operation, kind, a, op, algorithm)
        return result if root in (None, operation.rank) else None
    return _reduce(operation, kind, a, op, algorithm, [root])


def reduce_scatter(operation: Operation, a: Any, op: str, algorithm: Algorithm | None) -> Any:
    if _is_scalar(a) or getattr(a, "shape", None) == ():
        raise ValueError("reducescatter splits the first axis, so it needs an array that has one")
    return _reduce(operation, "reducescatter", a, op, algorithm, range(operation.size))


def _operand(a: Any, kind: str) -> tuple[Any, ArraySpec]:
    if packing.is_tensor(a):
        a = a.detach()
    spec = packing.spec_of(a)
    if spec is not None:
        return a, spec._replace(order="C")
    if type(a) is np.ndarray:
        problem = f"dtype {a.dtype}; cast it to a boolean, integer, float or complex dtype"
    elif packing.is_tensor(a):
        problem = "a sparse, quantized, nested, meta or subclassed tensor; make it a plain one"
    else:
        problem = f"{type(a).__name__}; convert it, for example with numpy.asarray or to_numpy"
    raise TypeError(f"{kind} takes a NumPy, CuPy or torch array of numbers, not {problem}")


def _reduce(
    operation: Operation,
    kind: str,
    a: Any,
    op: str,
    algorithm: Algorithm | None,
    owners: Sequence[int | None],
) -> Any:
    """This rank's block of the result, if it gets one.

    The first axis is split into a block for each of `owners`, where `None` means all ranks.
    """
    array, spec = _operand(a, kind)
    fold = fold_for(op, spec)
    routes.check_algorithm(algorithm)
    blocks, result_spec = {owners[0]: range(spec.nbytes)}, spec
    if len(owners) > 1:
        rows = split(range(spec.shape[0]), len(owners))
        row_bytes = spec.itemsize * math.prod(spec.shape[1:])
        for owner, each in zip(owners, rows, strict=True):
            blocks[owner] = range(each.start * row_bytes, each.stop * row_bytes)
        result_spec = spec._replace(shape=(len(rows[operation.rank]), *spec.shape[1:]))
    mine = blocks.get(None, blocks.get(operation.rank))
    limit = operation.channel.link.settings.eager_bytes // operation.size
    backend = backend_of(operation.channel) if algorithm is None else None
    call, own, weight = None, None, Weight.STREAMING
    if backend is not None and backend.can_reduce(array, spec, op):
        proposal = bytes([_ReduceMode.BACKEND])
        call = backend.reduce(operation, array, op, blocks)
    else:
        own = packing.pack(array, spec)
        proposal = bytes([_ReduceMode.RELAY])
        if operation.size == 1 or (algorithm is None and spec.nbytes <= limit):
            proposal = bytes([_ReduceMode.INLINE]) + (own.tobytes() if operation.size > 1 else b"")
            # Only an operation that is not brief can still turn to the relay.
            weight = Weight.BRIEF if operation.channel in _alike else weight
    dtype = spec.dtype if spec.library == "torch" else _name_of(spec.dtype)
    text = f"op {op!r}\ndtype {dtype}\nshape {spec.shape}\nalgorithm {algorithm!r}"
    signature = Signature(kind, text, lambda: text)
    hosts, is_alike, proposals = places.start(operation, signature, weight, proposal)
    if is_alike:
        _alike.add(operation.channel)

    if call is not None and (reduced := call.result()) is not None:
        if mine is None:
            return None
        data = reduced if len(mine) == spec.nbytes else reduced[mine.start : mine.stop].clone()
        return packing.unpack_tensor(data, result_spec, array)
    own = packing.pack(array, spec) if own is None else own
    out = None if mine is None else np.empty(len(mine), np.uint8)
    if not is_alike or any(each[0] != _ReduceMode.INLINE for each in proposals):
        transfers = []
        for owner, span in blocks.items():
            ways = routes.for_reduction(hosts, operation.rank, owner, len(own), algorithm)
            target = out if owner in (None, operation.rank) else None
            for part, (up, down) in zip(split(span, len(ways), spec.itemsize), ways, strict=True):
                piece = cut(target, part, span.start)
                transfers.append(Transfer(len(part), cut(own, part), piece, down, up))
        relay(operation, hosts, transfers, fold)
    elif out is not None and mine:
        operands = [np.frombuffer(each, np.uint8)[1:] for each in proposals]
        operands[operation.rank] = own
        _fold_all(fold, [each[mine.start : mine.stop] for each in operands], out)
    return None if out is None else packing.unpack(out, result_spec, array)


def _fold_all(fold: Fold, operands: Sequence[Bytes], out: Bytes) -> None:
    out[:] = operands[0]
    for operand in operands[1:]:
        # The copy is aligned, and NumPy picks its loops by that too.
        fold(out, operand.copy(), out)


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes longer over this than a small collective spends on anything else."""
    return str(dtype)


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number | np.generic)


def _reduce_scalars(
    operation: Operation, kind: str, value: Any, op: str, algorithm: Algorithm | None
) -> Any:
    """By Python's own arithmetic, as in mpi4py, so that no integer wraps around.

    Every rank folds all values, so all raise if they do not go together.
    """
    check_op(op)
    if isinstance(value, np.generic):
        fold_for(op, ArraySpec("numpy", value.dtype, value.itemsize, ()))
    label = f"{kind} of a scalar with op {op!r}"
    values = _of_one_library(gather_values(operation, label, value, algorithm=algorithm), kind)
    with np.errstate(all="ignore"), decimal.localcontext(_EXACT):
        # Neighbours first, which rounds floats as mpi4py's tree does.
        while len(values) > 1:
            pairs = map(_FOLDS[op], values[::2], values[1::2])
            values = [*pairs, *values[len(values) // 2 * 2 :]]
    return values[0]


def _of_one_library(values: list[Any], kind: str) -> list[Any]:
    """A rank without rows may well pass a plain 0 where the others pass NumPy's numbers."""
    if not all(isinstance(each, np.generic) for each in values):
        return [_as_python(each) for each in values]
    for rank, each in enumerate(values):
        if each.dtype != values[0].dtype:
            raise CollectiveMismatchError(
                f"{kind} got the dtype {values[0].dtype} on rank 0 and {each.dtype} on rank "
                f"{rank}; cast the values to one dtype, or pass Python numbers"
            )
    return values


def _as_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufc" else value


def _best(is_better: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """As for arrays, NaN spreads, and complex numbers compare by their real parts first."""
    if left != left or right != right:
        return left if left != left else right
    if isinstance(left, complex) or isinstance(right, complex):
        return right if is_better((right.real, right.imag), (left.real, left.imag)) else left
    return right if is_better(right, left) else left


_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": partial(_best, operator.lt),
    "max": partial(_best, operator.gt),
}
