"""Encodes values for sending: frames as Arrow IPC, arrays as their memory, the rest pickled."""

import io
import pickle
from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Any, NamedTuple, cast

import numpy as np
import polars as pl

from polars_spmd.collectives.protocol.streams import Parcel
from polars_spmd.collectives.serialization import packing
from polars_spmd.collectives.serialization.frame_encoding import (
    Compression,
    read_frame,
    refuse_objects,
    write_frame,
)

# A large frame is encoded piece by piece: that bounds the extra memory, overlaps encoding with
# sending, and keeps each piece in the processor's cache.
PIECE_BYTES = 2 << 20


class Tag(IntEnum):
    """Says how a parcel is encoded."""

    PICKLE = 0
    FRAME = 1
    LEADING_PIECE = 2  # More rows of the same frame follow.
    ARRAY = 3  # An array's spec.
    ARRAY_PIECE = 4  # Some of its bytes.


def encode(value: object) -> Iterator[Parcel]:
    """At least one parcel. They share no memory that `value`'s owner could change."""
    if not isinstance(value, pl.DataFrame):
        chunks = _Chunks()
        _WirePickler(chunks, pickle.HIGHEST_PROTOCOL).dump(value)
        yield chunks.parcel(Tag.PICKLE)
        return
    refuse_objects(value)
    pieces = -(-int(value.estimated_size()) // PIECE_BYTES)
    rows = max(1, -(-value.height // max(1, pieces)))
    offset = 0
    while offset + rows < value.height:
        yield _write_frame(value.slice(offset, rows)).parcel(Tag.LEADING_PIECE)
        offset += rows
    yield _write_frame(value.slice(offset) if offset else value).parcel(Tag.FRAME)


def encode_for_send(value: object) -> list[Parcel]:
    """Like `encode`, for a value that has a stream to itself. An array is copied only once."""
    spec = packing.spec_of(value)
    if spec is None:
        return list(encode(value))
    data = packing.pack(value, spec).copy().data
    pieces = (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
    head = pickle.dumps(spec)
    return [
        Parcel(Tag.ARRAY.value, [head], len(head)),
        *(Parcel(Tag.ARRAY_PIECE.value, [piece], len(piece)) for piece in pieces),
    ]


class ArrayAssembler:
    """Turns the parcels of `encode_for_send` back into an array."""

    def __init__(self, head: bytes) -> None:
        self._spec: packing.ArraySpec = pickle.loads(head)
        self._data = np.empty(self._spec.nbytes, np.uint8)
        self._filled = 0

    def feed(self, piece: bytes) -> None:
        start, self._filled = self._filled, self._filled + len(piece)
        self._data[start : self._filled] = np.frombuffer(piece, np.uint8)

    def load(self) -> Any:
        return packing.unpack(self._data, self._spec)


class Pickled(NamedTuple):
    """A received value that its own thread unpickles, since that can run any code."""

    payload: bytes

    def load(self) -> Any:
        return pickle.loads(self.payload)


class Decoder:
    """Turns one sender's parcels back into values."""

    def __init__(self) -> None:
        self._rows: pl.DataFrame | None = None

    def feed(self, tag: int, payload: bytes) -> pl.DataFrame | Pickled | None:
        """The value that this parcel completes, if it completes one."""
        if tag == Tag.PICKLE:
            return Pickled(payload)
        frame = read_frame(payload)
        if self._rows is not None:
            frame = self._rows.vstack(frame, in_place=True)
        self._rows = frame if tag == Tag.LEADING_PIECE else None
        return None if tag == Tag.LEADING_PIECE else frame


def unwrap(value: pl.DataFrame | Pickled | ArrayAssembler) -> Any:
    return value.load() if isinstance(value, Pickled | ArrayAssembler) else value


def dumps(value: object) -> bytes:
    """A value in one piece, for those small enough to travel inside a message."""
    buffer = io.BytesIO()
    _WirePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def frame_bytes(frame: pl.DataFrame, compression: Compression = "uncompressed") -> bytes:
    """A frame in one piece, for `read_frame`."""
    refuse_objects(frame)
    return b"".join(_write_frame(frame, compression).parts)


def to_inline(parcel: Parcel) -> bytes:
    return b"".join((bytes([parcel.tag]), *parcel.parts))


def from_inline(data: bytes) -> Any:
    return pickle.loads(data[1:]) if data[0] == Tag.PICKLE else read_frame(data[1:])


class _Chunks:
    """A file that keeps what is written as it comes, many times faster than one that grows."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, data: Any) -> int:
        # Pickle hands over an array's own memory, in whatever layout it has.
        chunk = bytes(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        self.parts.append(chunk)
        return len(chunk)

    def flush(self) -> None:
        pass

    def parcel(self, tag: Tag) -> Parcel:
        return Parcel(tag.value, self.parts, sum(map(len, self.parts)))


class _WirePickler(pickle.Pickler):
    """Gives frames and arrays inside other values the encoding and the checks of bare ones."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pl.DataFrame):
            return read_frame, (frame_bytes(value),)
        if isinstance(value, pl.Series):
            return pl.DataFrame.to_series, (value.to_frame(),)
        # Their own pickles name the sender's GPU, and a tensor's holds all that it is a view of.
        if (spec := packing.spec_of(value)) and spec.library != "numpy":
            return packing.unpack_copy, (packing.pack(value, spec).tobytes(), spec)
        return NotImplemented


def _write_frame(frame: pl.DataFrame, compression: Compression = "uncompressed") -> _Chunks:
    chunks = _Chunks()
    write_frame(frame, cast(IO[bytes], chunks), compression)
    return chunks
