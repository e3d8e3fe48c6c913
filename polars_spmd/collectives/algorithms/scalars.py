"""Reduces single numbers with Python's own arithmetic, as mpi4py does, so none wraps around."""

import decimal
import numbers
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polars_spmd.collectives.algorithms.folds import check_op, fold_for
from polars_spmd.collectives.algorithms.gathers import gather_values
from polars_spmd.collectives.algorithms.routes import Algorithm
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.serialization.packing import ArraySpec
from polars_spmd.common.errors import CollectiveMismatchError

# Never rounds a sum or a product, whatever context each rank's thread has.
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


def is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number | np.generic)


def reduce_scalars(
    operation: Operation, kind: str, value: Any, op: str, algorithm: Algorithm | None
) -> Any:
    """Every rank folds all values, so all raise if they do not go together."""
    check_op(op)
    if isinstance(value, np.generic):
        fold_for(op, ArraySpec("numpy", value.dtype, value.itemsize, ()))
    by_rank = gather_values(
        operation, f"{kind} of a scalar with op {op!r}", value, algorithm=algorithm
    )
    values = _of_one_library([by_rank[rank] for rank in range(operation.size)], kind)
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
