"""Saved rows: Arrow files, each named by the rows that it stands for and by its checksum."""

import hashlib
import logging
import os
import re
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from polars_spmd.collectives.serialization.frame_encoding import needs_stand_in, write_frame
from polars_spmd.common.dtypes import holds
from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.gate import WriteGate
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob, Say
from polars_spmd.streaming.runtime.context import ExecutionContext

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Work is saved if it takes this many times as long as saving it.
PAYOFF = 30

_NAME = re.compile(r"(\d+)-(\d+)-(\w+)-([0-9a-f]{8})\.arrow(\.aes)?")
_NONCE_BYTES = 12
_LARGEST_PIECE = 64 << 20


class SavedPiece(NamedTuple):
    """One file, which stands for the positions from `start` to `stop` of a table."""

    start: int
    stop: int
    # What else it has to match: a hash of its input rows, or the table that it is a part of.
    tag: str
    path: str

    def overlap(self, span: range) -> range:
        return range(max(self.start, span.start), min(self.stop, span.stop))


def piece_bytes(context: ExecutionContext) -> int:
    return min(context.workspace.batch_bytes, _LARGEST_PIECE)


def can_be_saved(dtypes: Sequence[pl.DataType]) -> bool:
    """Whether Polars reads a file of these types back as it was."""
    return bool(dtypes) and not any(needs_stand_in(e) or holds(e, pl.Object) for e in dtypes)


def find_pieces(folder: CheckpointFolder, jobs: Iterable[str], key: str) -> list[SavedPiece]:
    """Those of the first job first."""
    found = []
    for place in (f"{job}/rows-{key}" for job in jobs):
        names = filter(None, map(_NAME.fullmatch, folder.names_in(place)))
        found += sorted(SavedPiece(int(m[1]), int(m[2]), m[3], f"{place}/{m[0]}") for m in names)
    return found


class PieceStore:
    """Writes and reads one query's pieces on one rank. With a `secret` they are encrypted."""

    def __init__(self, job: CheckpointJob, gate: WriteGate, secret: bytes | None, say: Say) -> None:
        self._job, self.gate, self._secret, self.say = job, gate, secret, say
        self.speed = job.folder.speed
        # The time that UDFs have taken for the work that is now saved.
        self.saved_seconds = 0.0

    def seconds_for(self, size: float) -> float:
        return self.speed.latency + self.speed.seconds_for(size)

    def report_damage(self, context: ExecutionContext) -> None:
        context.recorder.note("found a damaged checkpoint")
        if context.is_root:
            self.say(logging.WARNING, "a checkpoint is damaged, so its rows are computed again")

    def report_reuse(self, context: ExecutionContext, reused: int, total: int, unit: str) -> None:
        if reused:
            text = f"reused the saved results for {reused:,} of {total:,} {unit}"
        else:
            text = f"reused no saved results, which are damaged or for other {unit}"
        context.recorder.note(text)
        if context.is_root:
            self.say(logging.INFO if reused else logging.WARNING, f"a step {text}")

    def tag_of(self, checksum: int) -> str:
        """The checksum of a few rows would give them away."""
        data = (checksum % 2**64).to_bytes(8)
        return hashlib.blake2b(data, key=self._secret or b"", digest_size=8).hexdigest()

    def write(self, key: str, span: range, tag: str, rows: pl.DataFrame) -> bool:
        if self._job.is_paused or not can_be_saved(rows.dtypes):
            return False
        began, stem = time.monotonic(), f"rows-{key}/{span.start}-{span.stop}-{tag}"
        content, suffix = b"".join(write_frame(rows, as_file=True)), ".arrow"
        if self._secret:
            nonce, suffix = os.urandom(_NONCE_BYTES), ".arrow.aes"
            content = nonce + self._cipher().encrypt(nonce, content, None)
        path = f"{self._job.id}/{stem}-{_checksum(stem, content)}{suffix}"
        write = partial(self._job.folder.write, path, content)
        if is_written := self.gate.let_through(lambda: self._job.try_to(write, self.say)):
            self.speed.count(len(content), time.monotonic() - began)
        return is_written

    def is_sound(self, context: ExecutionContext, piece: SavedPiece) -> bool:
        context.check()
        return self._content(piece) is not None

    def read(self, piece: SavedPiece) -> pl.DataFrame:
        if (content := self._content(piece)) is None:
            raise SPMDError(
                f"the checkpoint {piece.path} in {self._job.folder} was changed or removed while "
                "the query used it. Resume the job again, which computes those rows anew"
            )
        if self._secret:
            content = self._cipher().decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None)
        return pl.read_ipc(content)

    def _content(self, piece: SavedPiece) -> bytes | None:
        stem, _, end = piece.path.partition("/")[2].rpartition("-")
        with suppress(OSError):
            content = self._job.folder.read(piece.path)
            return content if end.startswith(_checksum(stem, content)) else None
        return None

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        assert self._secret is not None
        return AESGCM(hashlib.blake2b(self._secret, person=b"rows", digest_size=32).digest())


def _checksum(stem: str, content: bytes) -> str:
    """CRC-32, of the name too, so that a file cannot stand for other rows."""
    return f"{zlib.crc32(content, zlib.crc32(stem.encode())):08x}"
