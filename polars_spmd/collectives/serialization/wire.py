"""Encodes values for sending: frames as Arrow IPC, arrays as their memory, the rest pickled."""

import io
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.collectives.protocol.messages import Buffer, Buffers
from polars_spmd.collectives.protocol.streams import Parcel
from polars_spmd.collectives.serialization import flat_frames, frame_encoding, packing

# A large frame is encoded piece by piece: that bounds the extra memory, overlaps encoding with
# sending, and keeps each piece in the processor's cache.
PIECE_BYTES = 2 << 20
# Larger, as these are hardly copied.
_FLAT_PIECE_BYTES = 4 << 20

# Builds a received value on the thread that is to have it, since unpickling can run any code.
Loader = Callable[[], Any]


class Tag(IntEnum):
    """Says how a parcel is encoded."""

    PICKLE = 0
    FRAME = 1
    LEADING_PIECE = 2  # More rows of the same frame follow.
    ARRAY = 3  # An array's spec.
    ARRAY_PIECE = 4  # Some of its bytes.


def encode(value: object, large_bytes: int | None = None) -> Iterator[Parcel]:
    """At least one parcel.

    They share no memory with `value`, unless it is a frame of `large_bytes` or more.
    """
    if not isinstance(value, pl.DataFrame):
        chunks = frame_encoding.Chunks()
        _WirePickler(chunks, pickle.HIGHEST_PROTOCOL).dump(value)
        yield _parcel(Tag.PICKLE, chunks.parts)
        return
    frame_encoding.refuse_objects(value)
    is_flat = large_bytes is not None and flat_frames.can_write(value, large_bytes)
    write = flat_frames.write if is_flat else frame_encoding.write_frame
    pieces = -(-int(value.estimated_size()) // (_FLAT_PIECE_BYTES if is_flat else PIECE_BYTES))
    rows = max(1, -(-value.height // max(1, pieces)))
    offset = 0
    while offset + rows < value.height:
        yield _parcel(Tag.LEADING_PIECE, write(value.slice(offset, rows)))
        offset += rows
    yield _parcel(Tag.FRAME, write(value.slice(offset) if offset else value))


def encode_for_send(value: object) -> list[Parcel]:
    """Like `encode`, for a value that has a stream to itself. An array is copied only once."""
    spec = packing.spec_of(value)
    if spec is None:
        return list(encode(value))
    return list(encode_array(packing.pack(value, spec).copy(), spec))


def encode_array(data: packing.Bytes, spec: packing.ArraySpec) -> Iterator[Parcel]:
    """The spec, and then pieces that share the memory of `data`."""
    yield _parcel(Tag.ARRAY, [pickle.dumps(spec)])
    for start in range(0, len(data), PIECE_BYTES):
        yield _parcel(Tag.ARRAY_PIECE, [data.data[start : start + PIECE_BYTES]])


@dataclass(frozen=True, eq=False)
class _ArrayLoader:
    """The `Loader` of an array, which can also be told the GPU to put it on."""

    data: packing.Bytes
    spec: packing.ArraySpec

    def __call__(self, near: object = None) -> Any:
        return packing.unpack(self.data, self.spec, near)


class Decoder:
    """Turns one sender's parcels back into values."""

    def __init__(self) -> None:
        self._rows: pl.DataFrame | None = None
        self._array: Loader | None = None
        self._unfilled = np.empty(0, np.uint8)

    def feed(self, tag: int, payload: Buffer) -> pl.DataFrame | Loader | None:
        """The value that this parcel completes, if it completes one."""
        if tag == Tag.PICKLE:
            return partial(pickle.loads, payload)
        if tag == Tag.ARRAY:
            spec = pickle.loads(payload)
            self._unfilled = np.empty(spec.nbytes, np.uint8)
            self._array = _ArrayLoader(self._unfilled, spec)
            return None if spec.nbytes else self._array
        if tag == Tag.ARRAY_PIECE:
            self._unfilled[: len(payload)] = np.frombuffer(payload, np.uint8)
            self._unfilled = self._unfilled[len(payload) :]
            return None if len(self._unfilled) else self._array
        frame = _read_frame(payload)
        if self._rows is not None:
            frame = self._rows.vstack(frame, in_place=True)
        self._rows = frame if tag == Tag.LEADING_PIECE else None
        return None if tag == Tag.LEADING_PIECE else frame


def must_copy(tag: int, payload: Buffer) -> bool:
    """Whether `Decoder.feed` takes time in proportion to the payload."""
    return tag != Tag.PICKLE and not flat_frames.is_flat_frame(payload)


def _read_frame(payload: Buffer) -> pl.DataFrame:
    if flat_frames.is_flat_frame(payload):
        return flat_frames.read(payload)
    return frame_encoding.read_frame(bytes(payload))


def unwrap(value: pl.DataFrame | Loader, near: object = None) -> Any:
    """The value itself. `near` chooses the GPU for an array, as in `packing.unpack`."""
    if isinstance(value, _ArrayLoader):
        return value(near)
    return value if isinstance(value, pl.DataFrame) else value()


def dumps(value: object) -> bytes:
    """A value in one piece, for those small enough to travel inside a message."""
    buffer = io.BytesIO()
    _WirePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def frame_bytes(
    frame: pl.DataFrame, compression: frame_encoding.Compression = "uncompressed"
) -> bytes:
    """A frame in one piece, for `read_frame`."""
    frame_encoding.refuse_objects(frame)
    return b"".join(frame_encoding.write_frame(frame, compression))


def to_inline(parcel: Parcel) -> bytes:
    return b"".join((bytes([parcel.tag]), *parcel.parts))


def from_inline(data: bytes) -> Any:
    return pickle.loads(data[1:]) if data[0] == Tag.PICKLE else _read_frame(data[1:])


class _WirePickler(pickle.Pickler):
    """Gives frames and arrays inside other values the encoding and the checks of bare ones."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pl.DataFrame):
            return frame_encoding.read_frame, (frame_bytes(value),)
        if isinstance(value, pl.Series):
            return pl.DataFrame.to_series, (value.to_frame(),)
        # Their own pickles name the sender's GPU, and a tensor's holds all that it is a view of.
        if (spec := packing.spec_of(value)) and spec.library != "numpy":
            return packing.unpack_copy, (packing.pack(value, spec).tobytes(), spec)
        return NotImplemented


def _parcel(tag: Tag, parts: Buffers) -> Parcel:
    return Parcel(tag.value, parts, sum(map(len, parts)))
