"""Reads the footers of Parquet files; in object storage, with ranged requests."""

from typing import Any, NamedTuple

import pyarrow

from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.metadata_cache import remembered

# A file ends with the length of its footer and four magic bytes.
_TRAILER = 8
_MAGIC = b"PAR1"
# The first request asks for this share of an object, so that a second is rarely needed.
_TAIL_SHARE = 1 / 512
_SHORTEST_TAIL = 1 << 16
_LONGEST_TAIL = 1 << 22
# A footer takes about this many times its stored size once it is parsed.
_PARSED = 8


class _Footer(NamedTuple):
    metadata: Any = None
    stored_bytes: int = 0


def footer_of(file: File) -> Any:
    """PyArrow's `FileMetaData`. `None` if it is encrypted or broken, or only Polars can get it.

    A failed request raises, since ranks that differ on a footer would cut the file differently.
    """
    return _footer(file).metadata


def footer_bytes(file: File) -> int:
    """About what its footer takes in memory."""
    if file.is_at_hand:
        return _PARSED * _stored_bytes(file.contents()[-_TRAILER:])
    return _PARSED * _first_tail(file)


def _footer(file: File) -> _Footer:
    return remembered([file], "footer", lambda: _read(file), lambda e: _PARSED * e.stored_bytes)


def _read(file: File) -> _Footer:
    from pyarrow import parquet

    source: Any
    if file.is_at_hand:
        source = file.local_path if file.buffer is None else pyarrow.BufferReader(file.buffer)
    elif file.is_object:
        source = pyarrow.BufferReader(_tail(file))
    else:
        return _Footer()
    try:
        metadata = parquet.ParquetFile(source).metadata
    except (pyarrow.ArrowException, OSError):  # Polars will say what is wrong.
        return _Footer()
    return _Footer(metadata, metadata.serialized_size)


def _tail(file: File) -> bytes:
    """An end of the object that holds its whole footer, if it has one."""
    size = file.size or 0
    tail = file.fetch(size - _first_tail(file), size)
    needed = _stored_bytes(tail) + _TRAILER
    if tail.endswith(_MAGIC) and len(tail) < needed <= size:
        return file.fetch(size - needed, size - len(tail)) + tail
    return tail


def _first_tail(file: File) -> int:
    size = file.size or 0
    return min(size, max(_SHORTEST_TAIL, int(size * _TAIL_SHARE)), _LONGEST_TAIL)


def _stored_bytes(tail: bytes) -> int:
    return int.from_bytes(tail[-_TRAILER : -len(_MAGIC)], "little")
