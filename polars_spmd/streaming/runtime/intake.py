"""Writes what an exchange receives into a store, without blocking the progress thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.collectives.algorithms.all_to_all import AllToAll
from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.workspace import Workspace

# A store that divides its rows writes in bursts, which should not stop the senders.
_QUEUED_BATCHES = 4
_MAX_QUEUED_BYTES = 64 << 20


class Intake:
    """Once the store needs the disk, a thread writes to it. While that is behind, senders wait."""

    def __init__(
        self,
        store: BatchStore | BatchQueue,
        workspace: Workspace,
        fail: Callable[[BaseException], None],
    ) -> None:
        self.exchange: AllToAll | None = None
        self._store = store
        self._workspace = workspace
        self._fail = fail
        self._most_queued = min(_QUEUED_BATCHES * workspace.batch_bytes, _MAX_QUEUED_BYTES)
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, pl.DataFrame, int]] = deque()
        self._queued_bytes = 0
        self._writer: threading.Thread | None = None
        self._is_paused = False
        self._is_closed = False

    def deliver(self, source: int, batch: pl.DataFrame) -> None:
        if self._writer is None and self._store.keep(source, batch):
            return
        size = bytes_of(batch)
        with self._changed:
            if self._is_closed:
                return
            self._queue.append((source, batch, size))
            self._queued_bytes += size
            self._changed.notify_all()
            if self._writer is None:
                writer = threading.Thread(target=self._write, name="spmd-spill", daemon=True)
                writer.start()
                self._writer = writer
            self._set_pace()

    def send(self, batch: pl.DataFrame, ranks: Sequence[int]) -> None:
        """In parts so small that a receiver has room for one from every rank at once."""
        if (exchange := self.exchange) is None:  # The disk has failed.
            raise QueryAborted
        height = max(1, batch.height * exchange.frame_bytes // max(1, bytes_of(batch)))
        for part in batch.iter_slices(height) if height < batch.height else [batch]:
            exchange.send(part, ranks)
            # This rank's own batches wait for the disk, as the exchange has other ranks' do.
            if self._is_paused:
                with self._changed:
                    self._changed.wait_for(lambda: not self._is_paused or self._is_closed)
                self._workspace.check()

    def close(self) -> None:
        """Wait until all is written, or the query has failed."""
        with self._changed:
            self._is_closed = True
            self.exchange = None  # It refers back to this object.
            self._changed.notify_all()
        if self._writer is not None:
            self._writer.join()

    def abandon(self) -> None:
        with self._changed:
            self._is_closed = True
            self.exchange = None
            self._queue.clear()
            self._changed.notify_all()

    def _set_pace(self) -> None:
        # Senders go on once half is written, and not for each batch.
        is_behind = self._queued_bytes > self._most_queued // (2 if self._is_paused else 1)
        if is_behind != self._is_paused and self.exchange is not None:
            self._is_paused = is_behind
            self.exchange.pause_senders(is_behind)

    def _write(self) -> None:
        try:
            while self._write_one():
                pass
        except BaseException as error:
            self._fail(error)
            self.abandon()

    def _write_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if not self._queue:
                return False
            source, batch, size = self._queue.popleft()
        self._store.add(source, batch)
        with self._changed:
            self._queued_bytes -= size
            self._set_pace()
            self._changed.notify_all()
        return True
