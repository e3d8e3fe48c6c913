"""Streams a table into one sink on rank 0, which holds only a few batches at a time.

An exchange takes whatever it is sent, so the pace is set here. Rank 0 asks the other ranks for
batches in turn, with a frame of one row for each. A frame without rows means "that was all" when
rank 0 receives it, and "no more" when it sends it.
"""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext, Send
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.base import Sink, rows_of
from polars_spmd.streaming.sinks.sink_run import SinkRun
from polars_spmd.streaming.sinks.targets import Attach
from polars_spmd.streaming.storage.uploads import Uploads

BATCHES_IN_FLIGHT = 4
# A rank computes this far ahead of its turn, so that the ranks do not work one after the other.
RUN_AHEAD_BYTES = 512 << 20

_MORE = pl.DataFrame({"more": [True]})
_END = _MORE.clear()

_Inbox = queue.SimpleQueue[pl.DataFrame]


class StreamSink(Sink):
    """Writes to a file object or a callback on rank 0, as the rows come."""

    is_read_as_a_stream = True

    def __init__(self, source: Operator, label: str, attach: Attach, *, in_order: bool) -> None:
        super().__init__(source, label, in_order=in_order)
        self._attach = attach

    def describe(self) -> str:
        return f"sink to {self.shown_target} on rank 0"

    def declare(self, exchanges: Exchanges) -> None:
        self._rows = exchanges.add(Kind.GATHER, "batches, as rank 0 asks for them")

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        write_on_root(context, self._rows, partition, self._attach)


def write_on_root(
    context: ExecutionContext,
    exchange: Exchange,
    partition: Partition,
    attach: Attach,
    uploads: Uploads | None = None,
) -> None:
    """Run the sink over the whole table, in order.

    Unless it makes `uploads` (see `SinkRun`), its input ends only when every rank's has.
    """
    sink = SinkRun(context, uploads)
    if context.size == 1 or partition.on_root or not partition.frame.collect_schema():
        whole = partition if context.size == 1 else movement.gather(context, exchange, partition)
        if context.is_root:
            sink.run(attach(sink.input(rows_of(context, whole))))
        return
    inboxes: list[_Inbox] = [queue.SimpleQueue() for _ in range(context.size)]
    with context.sending(exchange, lambda source, frame: inboxes[source].put(frame)) as send:
        if not context.is_root:
            _Supplier(context, exchange, send, inboxes[ROOT]).supply(partition)
            return
        collector = _Collector(context, send, inboxes)
        others = register_io_source(collector.batches, schema=partition.frame.collect_schema())
        sink.run(attach(sink.input(pl.concat([rows_of(context, partition), others]))))
        collector.close()


class _Collector:
    """Rank 0's side: asks each other rank in turn for its batches."""

    def __init__(self, context: ExecutionContext, send: Send, inboxes: list[_Inbox]) -> None:
        self._context = context
        self._send = send
        self._inboxes = inboxes
        # Polars may still be reading when a sink that has had enough returns.
        self._lock = threading.Lock()
        self._is_closed = False

    def batches(self, *_scan_options: Any) -> Iterator[pl.DataFrame]:
        for rank in range(1, self._context.size):
            self._ask(rank, BATCHES_IN_FLIGHT)
            while (batch := self._context.next_message(self._inboxes[rank])).height:
                yield batch
                self._ask(rank, 1)

    def _ask(self, rank: int, batches: int) -> None:
        with self._lock:
            for _ in range(0 if self._is_closed else batches):
                self._send(_MORE, [rank])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._send(_END, range(1, self._context.size))


class _NoMoreWanted(Exception):
    pass


class _Supplier:
    """The other ranks' side: computes ahead, and sends a batch for each request."""

    def __init__(
        self, context: ExecutionContext, exchange: Exchange, send: Send, requests: _Inbox
    ) -> None:
        self._context = context
        self._exchange = exchange
        self._send = send
        self._requests = requests
        self._ready: deque[tuple[pl.DataFrame, float]] = deque()
        self._ready_bytes = 0.0
        self._asked_for = 0
        self._room = context.workspace.reservation()
        self._room.grow_by_what_is_free(0, min(RUN_AHEAD_BYTES, context.workspace.limit // 8))

    def supply(self, partition: Partition) -> None:
        with contextlib.suppress(_NoMoreWanted):
            self._context.stream(partition, self._add)
            self._serve(until_bytes=0)
        self._send(_END, [ROOT])

    def _add(self, batch: pl.DataFrame) -> None:
        if batch.height:
            size = batch.estimated_size() + 1  # A column of nulls has no bytes.
            self._ready.append((batch, size))
            self._ready_bytes += size
        self._serve(until_bytes=self._room.bytes)

    def _serve(self, *, until_bytes: int) -> None:
        """Send what has been asked for, and wait for requests while too much is held."""
        while True:
            while self._asked_for and self._ready:
                batch, size = self._ready.popleft()
                self._send(batch, [ROOT])
                self._asked_for -= 1
                self._ready_bytes -= size
            if self._ready_bytes <= until_bytes and self._requests.empty():
                return
            with self._context.recorder.waiting(self._exchange):
                request = self._context.next_message(self._requests)
            if not request.height:
                raise _NoMoreWanted
            self._asked_for += 1
