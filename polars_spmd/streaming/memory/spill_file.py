"""Writes batches to a rank's own disk, encrypted, and reads them back."""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from polars_spmd.collectives.serialization.frame_encoding import (
    read_frame,
    refuse_objects,
    write_frame,
)
from polars_spmd.common.errors import QueryAborted, SPMDError
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.compression import SpillCompression
from polars_spmd.streaming.memory.pool import MemoryPool

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import CipherContext

# The cipher wants this much more room than it fills.
_BLOCK_BYTES = 16


class Extent(NamedTuple):
    """Where one batch lies, and which of its rows are meant."""

    offset: int
    length: int
    height: int
    bytes_in_memory: int
    skip: int = 0

    def slice(self, start: int, height: int) -> "Extent":
        size = self.bytes_in_memory * height // self.height
        return Extent(self.offset, self.length, height, size, self.skip + start)


class SpillFile:
    """Any thread may use it. The space is freed by `close`, or when nothing refers to the file.

    It is encrypted under a key that is only in memory, so the disk never shows a row.
    """

    def __init__(self, pool: MemoryPool, compression: SpillCompression) -> None:
        self._pool = pool
        self._compression = compression
        self._lock = threading.Lock()
        self._end = 0
        self._key = os.urandom(32)
        self._file = _unnamed_file(pool.spill_dir)
        pool.count_spill(files=1)
        # Whoever keeps this function does not keep the file. It returns once the file is gone.
        self.close = partial(_close, self._file, self._lock, pool)
        weakref.finalize(self, self.close)

    def write(self, batch: pl.DataFrame, bytes_in_memory: int) -> Extent:
        refuse_objects(batch)
        with self._lock, _explaining("write", self._pool.spill_dir):
            self._check_open()
            compresses = self._compression.pays(self._file.fileno())
        parts = write_frame(batch, "lz4" if compresses else "uncompressed")
        with self._lock:
            extent = Extent(self._end, sum(map(len, parts)), batch.height, bytes_in_memory)
            self._end += extent.length
        data, cipher = np.empty(extent.length + _BLOCK_BYTES, np.uint8).data, self._cipher(extent)
        filled = 0
        for part in parts:
            filled += cipher.update_into(part, data[filled:])
        data = data[:filled]
        with self._lock, _explaining("write", self._pool.spill_dir):
            self._check_open()
            began = time.monotonic()
            self._file.seek(extent.offset)
            while data:
                data = data[self._file.write(data) :]
        self._compression.count_write(extent.length, time.monotonic() - began)
        self._pool.count_spill(written=extent.length)
        return extent

    def write_in_parts(self, rows: pl.DataFrame, most_bytes: int) -> Iterator[Extent]:
        """So that they can be read back a little at a time."""
        size = bytes_of(rows)
        height = max(1, rows.height * most_bytes // max(size, 1))
        for part in rows.iter_slices(height) if height < rows.height else [rows]:
            yield self.write(part, size * part.height // rows.height)

    def read(self, extent: Extent, columns: list[int] | None = None) -> pl.DataFrame:
        """`columns` are positions, in ascending order."""
        parts, missing = [], extent.length
        with self._lock, _explaining("read", self._pool.spill_dir):
            self._check_open()
            self._file.seek(extent.offset)
            while missing and (part := self._file.read(missing)):
                parts.append(part)
                missing -= len(part)
        self._pool.count_spill(read=extent.length)
        rows = read_frame(self._cipher(extent).update(b"".join(parts)), columns=columns)
        return rows.slice(extent.skip, extent.height)

    def _cipher(self, extent: Extent) -> "CipherContext":
        """In counter mode one step does both ways. No two batches have one offset."""
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        counter = modes.CTR((extent.offset << 64).to_bytes(16))
        return Cipher(algorithms.AES(self._key), counter).encryptor()

    def _check_open(self) -> None:
        if self._file.closed:
            raise QueryAborted


def _unnamed_file(folder: str) -> IO[bytes]:
    """No other user can open it, and not even a killed job leaves it behind."""
    with _explaining("create", folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        return tempfile.TemporaryFile(buffering=0, prefix="polars-spmd-", dir=folder)


@contextmanager
def _explaining(action: str, folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SPMDError(
            f"cannot {action} a spill file in {folder}: {error.strerror or error}. Make room "
            "there, give SPMDEngine a spill_dir that is writable and has more space, or raise "
            "memory_limit"
        ) from None


def _close(file: IO[bytes], lock: "threading.Lock", pool: MemoryPool) -> None:
    with lock:
        if not file.closed:
            with suppress(OSError):  # A late report of a failed write, which nobody will read.
                file.close()
            pool.count_spill(files=-1)
