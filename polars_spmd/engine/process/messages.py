"""Sends values on a `ByteStream`, with the frames in them apart from the pickle.

Those go piece by piece, as between ranks. Flat columns are written from their own memory and read
into memory that Polars then uses, so only the kernel copies them.
"""

import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import polars as pl

from polars_spmd.collectives.algorithms.all_to_all import DEFAULT_OPTIONS
from polars_spmd.collectives.serialization import wire
from polars_spmd.common.buffers import allocate
from polars_spmd.engine.process.streams import ByteStream
from polars_spmd.engine.remote.messages import FrameInTransit

# The number of a message that is no call, nor the answer to one.
OUTPUT = -1

# The call's number, the pickle's length, and how many frames follow.
_HEADER = struct.Struct("<qQI")
_PARCEL = struct.Struct("<BQ")


class CallMessage(NamedTuple):
    """A call, its answer, or a worker's output."""

    number: int
    pickled: bytes | bytearray
    frames: Sequence[pl.DataFrame]

    @staticmethod
    def of(number: int, value: object) -> "CallMessage":
        file = io.BytesIO()
        pickler = _MessagePickler(file)
        pickler.frames = []
        pickler.dump(value)
        return CallMessage(number, file.getvalue(), pickler.frames)

    def value(self) -> Any:
        unpickler = _MessageUnpickler(io.BytesIO(self.pickled))
        unpickler.frames = self.frames
        return unpickler.load()


def write_message(stream: ByteStream, message: CallMessage) -> None:
    header = _HEADER.pack(message.number, len(message.pickled), len(message.frames))
    stream.write_all([header, memoryview(message.pickled)])
    for frame in message.frames:
        for parcel in wire.encode(frame, DEFAULT_OPTIONS.large_bytes):
            stream.write_all([_PARCEL.pack(parcel.tag, parcel.size), *parcel.parts])


def read_message(stream: ByteStream) -> CallMessage:
    number, size, count = _HEADER.unpack(stream.read(_HEADER.size))
    pickled, frames, decoder = stream.read(size), list[pl.DataFrame](), wire.Decoder()
    while len(frames) < count:
        tag, size = _PARCEL.unpack(stream.read(_PARCEL.size))
        payload = allocate(size) if size >= DEFAULT_OPTIONS.large_bytes else bytearray(size)
        stream.fill(memoryview(payload))
        if isinstance(frame := decoder.feed(tag, memoryview(payload)), pl.DataFrame):
            frames.append(frame)
    return CallMessage(number, pickled, frames)


def _frame_at(position: int) -> pl.DataFrame:
    """Only names the unpickler's own function."""
    raise NotImplementedError


class _MessagePickler(cloudpickle.Pickler):  # type: ignore[misc]
    frames: list[pl.DataFrame]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FrameInTransit):
            self.frames.append(value.rows)
            return _frame_at, (len(self.frames) - 1,)
        return super().reducer_override(value)


class _MessageUnpickler(pickle.Unpickler):
    frames: Sequence[pl.DataFrame]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.frames.__getitem__ if found is _frame_at else found
