"""Encodes frames as Arrow IPC streams, even with dtypes that Polars cannot read back.

Those are arrays of width 0, and extension types that are not registered, which Polars 1 reads as
their storage. Such a column is written in a stand-in dtype, and its own goes before the stream.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import IO, Any, Literal, cast

import polars as pl

from polars_spmd.common.dtypes import holds, inner_dtypes, with_inner, with_strings_for

Compression = Literal["uncompressed", "lz4"]

# The commonest types, known at a glance to need nothing special: the checks run for every batch.
_PLAIN_TYPES = {
    *(pl.Int32, pl.Int64, pl.UInt32, pl.Float32, pl.Float64, pl.Decimal),
    *(pl.String, pl.Date, pl.Datetime),
}
# A mark that no stream starts with, and the length of the pickled dtypes.
_PREAMBLE = struct.Struct("<4sQ")
_MARK = b"type"


class Chunks:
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


def write_frame(
    frame: pl.DataFrame, compression: Compression = "uncompressed", *, as_file: bool = False
) -> list[bytes]:
    """With `as_file` it is in the IPC file format, which `read_frame` does not read."""
    # Writing locks the frame and then waits for the interpreter lock, which deadlocks with another
    # thread that so much as reads the same object's `dtypes`. A clone shares only the data.
    frame = frame.clone()
    replaced = {}
    for position, dtype in enumerate(frame.dtypes):
        if type(dtype) in _PLAIN_TYPES:
            continue
        if needs_stand_in(dtype):
            replaced[position] = _portable(dtype)
            frame.replace_column(position, _converted(frame.to_series(position), stand_in(dtype)))
        if holds(dtype, pl.Enum):
            frame.replace_column(position, _with_valid_codes(frame.to_series(position)))
    chunks = Chunks()
    file = cast(IO[bytes], chunks)
    if replaced:
        dtypes = pickle.dumps(replaced)
        file.write(_PREAMBLE.pack(_MARK, len(dtypes)) + dtypes)
    write = frame.write_ipc if as_file else frame.write_ipc_stream
    write(file, compression=compression, compat_level=pl.CompatLevel.newest())
    return chunks.parts


def read_frame(payload: bytes, columns: list[int] | None = None) -> pl.DataFrame:
    """`columns` are positions, in ascending order."""
    if not payload.startswith(_MARK):
        return pl.read_ipc_stream(payload, columns=columns)
    start = _PREAMBLE.size + _PREAMBLE.unpack_from(payload)[1]
    replaced = pickle.loads(payload[_PREAMBLE.size : start])
    frame = pl.read_ipc_stream(payload[start:], columns=columns)
    positions: Sequence[int] = range(frame.width) if columns is None else columns
    for at, position in enumerate(positions):
        if position in replaced:
            frame.replace_column(at, _converted(frame.to_series(at), replaced[position]))
    return frame


def refuse_objects(frame: pl.DataFrame) -> None:
    """Polars would write their addresses, and read them back as Binary."""
    for position, dtype in enumerate(frame.dtypes):
        if type(dtype) not in _PLAIN_TYPES and holds(dtype, pl.Object):
            raise TypeError(
                f"column {frame.columns[position]!r} has dtype Object, which cannot be sent to "
                "another rank; convert it to a Polars type or drop it"
            )


def needs_stand_in(dtype: Any) -> bool:
    is_lost = type(dtype) is pl.Extension or (isinstance(dtype, pl.Array) and dtype.size == 0)
    return is_lost or any(map(needs_stand_in, inner_dtypes(dtype)))


def stand_in(dtype: Any) -> Any:
    """`dtype` with storage for extension types, and lists for arrays of width 0."""
    inner = [stand_in(each) for each in inner_dtypes(dtype)]
    if isinstance(dtype, pl.BaseExtension):
        return inner[0]
    if isinstance(dtype, pl.Array) and dtype.size == 0:
        return pl.List(inner[0])
    return with_inner(dtype, inner)


def converted(values: pl.Expr, source: Any, target: Any) -> pl.Expr:
    """Between a dtype and its stand-in. Polars casts neither to nor from an extension type."""
    if source == target:
        return values
    if isinstance(source, pl.BaseExtension):
        return converted(values.ext.storage(), source.ext_storage(), target)
    if isinstance(target, pl.BaseExtension):
        return converted(values, source, target.ext_storage()).ext.to(target)
    if isinstance(source, pl.Struct):
        fields = [
            converted(values.struct[at], old.dtype, new.dtype).alias(old.name)
            for at, (old, new) in enumerate(zip(source.fields, target.fields, strict=True))
        ]
        return values.struct.with_fields(fields)
    (old,), (new,) = inner_dtypes(source), inner_dtypes(target)
    lists = values.cast(pl.List(old))
    lists = lists if old == new else lists.list.eval(converted(pl.element(), old, new))
    return lists.list.to_array(target.size) if isinstance(target, pl.Array) else lists.cast(target)


def _converted(values: pl.Series, target: Any) -> pl.Series:
    query = values.to_frame().lazy().select(converted(pl.first(), values.dtype, target))
    return query.collect(engine="in-memory").to_series().alias(values.name)


def _portable(dtype: Any) -> Any:
    """Without the user's classes, which need not pickle. Polars looks them up by name."""
    return with_inner(dtype, [_portable(each) for each in inner_dtypes(dtype)])


def _with_valid_codes(values: pl.Series) -> pl.Series:
    """`min` can leave a code that does not exist under an Enum's null, which readers refuse."""
    if not values.dtype.is_nested() and not values.has_nulls():
        return values
    return values.cast(with_strings_for(pl.Enum, values.dtype)).cast(values.dtype)
