"""`allreduce`, `reduce` and `reducescatter`."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from polars_spmd.collectives.algorithms import places, routes
from polars_spmd.collectives.algorithms.folds import Fold, fold_for
from polars_spmd.collectives.algorithms.relay import Transfer, cut, relay, split
from polars_spmd.collectives.algorithms.routes import Algorithm, Hosts
from polars_spmd.collectives.algorithms.scalars import is_scalar, reduce_scalars
from polars_spmd.collectives.algorithms.torch_backend import backend_of
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.protocol.signature import Signature
from polars_spmd.collectives.serialization import packing
from polars_spmd.collectives.serialization.packing import Bytes, Form

# Communicators whose ranks have turned out to compute alike.
_alike: WeakSet[Channel] = WeakSet()


class _Way(IntEnum):
    """What a rank proposes. Unless all propose the same, the array is relayed."""

    RELAY = 0
    INLINE = 1  # Its bytes follow.
    BACKEND = 2


class _Block(NamedTuple):
    """Some bytes of the result, and the rank that gets them, or `None` for all ranks."""

    span: range
    owner: int | None


def reduce_to(
    operation: Operation, a: Any, op: str, root: int | None, algorithm: Algorithm | None
) -> Any:
    """The result is for `root`, or for all ranks if that is `None`."""
    kind = "allreduce" if root is None else f"reduce(root={root})"
    if is_scalar(a):
        result = reduce_scalars(operation, kind, a, op, algorithm)
        return result if root in (None, operation.rank) else None
    array, form = _operand(a, kind)
    blocks = [_Block(range(form.nbytes), root)]
    return _reduce(operation, kind, array, form, op, algorithm, blocks, form.shape)


def reduce_scatter(operation: Operation, a: Any, op: str, algorithm: Algorithm | None) -> Any:
    if is_scalar(a) or getattr(a, "shape", None) == ():
        raise ValueError("reducescatter splits the first axis, so it needs an array that has one")
    array, form = _operand(a, "reducescatter")
    row_bytes = form.itemsize * math.prod(form.shape[1:])
    rows = split(range(form.shape[0]), operation.size)
    blocks = [
        _Block(range(each.start * row_bytes, each.stop * row_bytes), rank)
        for rank, each in enumerate(rows)
    ]
    shape = (len(rows[operation.rank]), *form.shape[1:])
    return _reduce(operation, "reducescatter", array, form, op, algorithm, blocks, shape)


def _operand(a: Any, kind: str) -> tuple[Any, Form]:
    if packing.is_tensor(a):
        a = a.detach()
    form = packing.form_of(a)
    if form is not None:
        return a, form._replace(order="C")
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
    array: Any,
    form: Form,
    op: str,
    algorithm: Algorithm | None,
    blocks: Sequence[_Block],
    shape: tuple[int, ...],
) -> Any:
    """This rank's block as an array of `shape`, or `None` if it gets none."""
    fold = fold_for(op, form)
    routes.check_algorithm(algorithm)
    mine = next((span for span, owner in blocks if owner in (None, operation.rank)), None)
    result_form = form._replace(shape=shape)
    limit = operation.channel.link.settings.eager_bytes // operation.size
    backend = backend_of(operation.channel) if algorithm is None else None
    ticket, own, weight = None, None, Weight.STREAMING
    if backend is not None and backend.can_reduce(array, form, op):
        proposal = bytes([_Way.BACKEND])
        ticket = backend.reduce(operation, array, op, blocks, lambda said: set(said) == {proposal})
    else:
        own = packing.pack(array, form)
        proposal = bytes([_Way.RELAY])
        if operation.size == 1 or (algorithm is None and form.nbytes <= limit):
            proposal = bytes([_Way.INLINE]) + (own.tobytes() if operation.size > 1 else b"")
            # Only an operation that is not brief can still turn to the relay.
            weight = Weight.BRIEF if operation.channel in _alike else weight
    dtype = form.dtype if form.library == "torch" else _name_of(form.dtype)
    text = f"op {op!r}\ndtype {dtype}\nshape {form.shape}\nalgorithm {algorithm!r}"
    operation.enter(Signature(kind, text, lambda: text), weight, places.with_place(proposal))
    hosts, is_alike, proposals = places.take_apart(operation.wait_for_start())
    if is_alike:
        _alike.add(operation.channel)

    if ticket is not None and (reduced := ticket.result()) is not None:
        if mine is None:
            return None
        data = reduced if len(mine) == form.nbytes else reduced[mine.start : mine.stop].clone()
        return packing.unpack_tensor(data, result_form, array)
    own = packing.pack(array, form) if own is None else own
    out = None if mine is None else np.empty(len(mine), np.uint8)
    if not is_alike or any(each[0] != _Way.INLINE for each in proposals):
        transfers = _plan(operation.rank, hosts, algorithm, blocks, form.itemsize, own, out)
        relay(operation, hosts, list(transfers), fold)
    elif out is not None and mine:
        shares = [np.frombuffer(each, np.uint8)[1:] for each in proposals]
        shares[operation.rank] = own
        _fold_all(fold, [each[mine.start : mine.stop] for each in shares], out)
    return None if out is None else packing.unpack(out, result_form, array)


def _fold_all(fold: Fold, shares: Sequence[Bytes], out: Bytes) -> None:
    out[:] = shares[0]
    for share in shares[1:]:
        # The copy is aligned, and NumPy picks its loops by that too.
        fold(out, share.copy(), out)


def _plan(
    rank: int,
    hosts: Hosts,
    algorithm: Algorithm | None,
    blocks: Sequence[_Block],
    itemsize: int,
    own: Bytes,
    out: Bytes | None,
) -> Iterator[Transfer]:
    """Each element is folded along one path and then copied, so all ranks get the same bits."""
    everyone = range(len(hosts))
    is_ring = (algorithm or routes.choose(len(own), hosts)) == "ring"
    for span, owner in blocks:
        if not is_ring:
            trees = routes.double_tree(hosts, rank, owner)
            ways = [(up, up if owner is None else routes.star(rank, owner, ())) for up in trees]
        elif owner is None:
            ways = [
                (routes.ring(hosts, rank, root, inward=True), routes.ring(hosts, rank, root))
                for root in everyone
            ]
        else:
            ways = [(routes.ring(hosts, rank, owner, inward=True), routes.star(rank, owner, ()))]
        target = out if owner in (None, rank) else None
        for part, (up, down) in zip(split(span, len(ways), itemsize), ways, strict=True):
            yield Transfer(len(part), cut(own, part), cut(target, part, span.start), down, up)


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes longer over this than a small collective spends on anything else."""
    return str(dtype)
