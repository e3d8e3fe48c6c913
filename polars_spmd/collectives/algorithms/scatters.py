"""Implements alltoall and scatter, in which each item is addressed to one rank."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.collectives.algorithms.all_to_all import DEFAULT_OPTIONS, AllToAll
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.protocol.streams import Parcel
from polars_spmd.collectives.serialization import packing, wire
from polars_spmd.collectives.serialization.frame_encoding import refuse_objects


def scatter_items(
    operation: Operation, kind: str, items: Any, *, source: int | None = None
) -> list[Any]:
    """Give each rank its item of `source`, and return those for this rank in rank order.

    `None` stands for all ranks.
    """
    rank, size = operation.rank, operation.size
    is_source = source in (None, rank)
    own = None
    if is_source:
        _check_items(items, size)
        own = items[rank]
        if isinstance(own, pl.DataFrame):
            refuse_objects(own)
    # Not even small items are piggybacked on `Enter`, since all ranks get that payload.
    operation.start(Signature(kind), Weight.STREAMING)

    received: dict[int, pl.DataFrame | wire.Loader] = {}
    exchange = AllToAll(operation, 0, received.__setitem__)
    if is_source:
        # Each rank begins with its successor, so that they do not all send to one at a time.
        for peer in (*range(rank + 1, size), *range(rank)):
            exchange.send_parcels(_encode(items[peer]), [peer])
    exchange.finish()

    values = {peer: wire.unwrap(value, near=own) for peer, value in received.items()}
    spec = packing.spec_of(own)
    values[rank] = own if spec is None else packing.copy_of(own, spec)
    return [values.get(each) for each in range(size)]


def _check_items(items: Any, size: int) -> None:
    if isinstance(items, np.ndarray) or packing.is_tensor(items) or packing.spec_of(items):
        if items.ndim == 0:
            raise TypeError("items must have one item for each rank, but this array has no axes")
    elif not isinstance(items, Sequence) or isinstance(items, str | bytes | bytearray):
        raise TypeError(
            "items must be a list, tuple or array with one item for each rank, "
            f"not {type(items).__name__}"
        )
    if len(items) != size:
        raise ValueError(f"items must have one item for each rank: {size}, not {len(items)}")


def _encode(item: object) -> Iterator[Parcel]:
    if spec := packing.spec_of(item):
        return wire.encode_array(packing.pack(item, spec), spec)
    return wire.encode(item, DEFAULT_OPTIONS.large_bytes)
