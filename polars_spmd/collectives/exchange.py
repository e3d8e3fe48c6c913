"""Streams values between all ranks of a running operation."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import polars as pl

from polars_spmd.collectives import wire
from polars_spmd.collectives.operation import Operation
from polars_spmd.collectives.protocol.streams import Parcel


class Exchange:
    """A streaming all-to-all. Every rank creates it under the same index, and finishes it.

    `deliver(source, frame)` is called once for each frame sent to this rank, in each source's
    order and never twice at once. It runs on the progress thread, or on the sending thread for the
    rank's own frames, so it must be quick. If it raises, the operation fails.
    """

    def __init__(
        self, operation: Operation, index: int, deliver: Callable[[int, Any], None]
    ) -> None:
        operation.check()
        self._operation = operation
        self._index = index
        self._deliver = deliver
        self._peers = [rank for rank in range(operation.size) if rank != operation.rank]
        self._decoders = {peer: wire.Decoder() for peer in self._peers}
        self._sending = threading.Lock()
        self._delivering = threading.Lock()
        # Encoded bytes that wait for credit. A sender may run this far ahead of its receivers.
        self._backlog = 0
        self._max_backlog = operation.channel.link.settings.max_frame_bytes
        self._eager_bytes = operation.channel.link.settings.eager_bytes
        self._has_sent_all = False
        if self._peers:
            operation.driver.post_soon(self._listen)

    def send(self, df: pl.DataFrame, destinations: Sequence[int]) -> None:
        """Encode `df` once and send it. Blocks only while the receivers give no credit."""
        operation = self._operation
        operation.check()
        if self._has_sent_all:
            raise RuntimeError("the exchange is already finished on this rank")
        peers = [rank for rank in destinations if rank != operation.rank]
        if peers:
            if min(peers) < 0 or max(peers) >= operation.size:
                raise ValueError(f"no such rank among {operation.size}: {peers}")
            self._send_parcels(wire.encode(df), peers, ends_streams=False)
        if len(peers) < len(destinations):
            with self._delivering:
                self._deliver(operation.rank, df)

    def pause_senders(self, is_paused: bool) -> None:
        """Make other ranks wait once their credit is spent, or let them go on. Never blocks."""
        if self._peers:
            self._operation.driver.queue(self._pause, is_paused)

    def finish(self) -> None:
        """Say that this rank has sent everything, and wait until all ranks' frames are here."""
        self.finish_with((), ())

    def finish_with(self, parcels: Iterable[Parcel], peers: Sequence[int]) -> None:
        """Like `finish`, after sending one last encoded value to other ranks."""
        self._has_sent_all = True
        if peers:
            self._send_parcels(parcels, peers, ends_streams=True)
        if others := sorted(set(self._peers).difference(peers)):
            self._operation.driver.post(self._push, None, others, True)
        self._operation.wait(lambda: not self._decoders)

    def on_parcel(self, source: int, tag: int, payload: bytes) -> None:
        if self._operation.is_aborted:
            return
        try:
            value = self._decoders[source].feed(tag, payload)
            if value is not None:
                with self._delivering:
                    self._deliver(source, value)
        except BaseException as error:
            self._operation.fail(error)

    def on_stream_end(self, source: int) -> None:
        with self._operation.changed:
            del self._decoders[source]
            if not self._decoders:
                self._operation.changed.notify_all()

    def _send_parcels(
        self, parcels: Iterable[Parcel], peers: Sequence[int], *, ends_streams: bool
    ) -> None:
        operation = self._operation
        # The pieces of two frames must not interleave.
        with self._sending:
            for parcel in parcels:
                operation.wait(lambda: self._backlog <= self._max_backlog)
                with operation.changed:
                    self._backlog += parcel.size * len(peers)
                is_last = ends_streams and parcel.tag != wire.Tag.LEADING_PIECE
                # A few rows usually have `finish` right behind them, so let one wake-up serve both.
                can_wait = not is_last and self._backlog <= self._eager_bytes
                post = operation.driver.post_soon if can_wait else operation.driver.post
                post(self._push, parcel, peers, is_last)

    def _listen(self) -> None:
        for peer in self._peers:
            self._operation.channel.streams.listen(self._operation.key, self._index, peer, self)

    def _pause(self, is_paused: bool) -> None:
        for peer in self._peers:
            self._operation.channel.streams.pause(self._operation.key, self._index, peer, is_paused)

    def _push(self, parcel: Parcel | None, peers: Sequence[int], ends_streams: bool) -> None:
        streams, key = self._operation.channel.streams, self._operation.key
        on_sent = None if parcel is None else partial(self._on_sent, parcel.size)
        for peer in peers:
            streams.push(key, self._index, peer, parcel, ends_streams, on_sent)

    def _on_sent(self, size: int) -> None:
        with self._operation.changed:
            was_full = self._backlog > self._max_backlog
            self._backlog -= size
            if was_full:
                self._operation.changed.notify_all()


def swap(
    operation: Operation, index: int, parcels: Iterable[Parcel], peers: Sequence[int]
) -> dict[int, Any]:
    """Send one encoded value to `peers`, and return those that other ranks sent here."""
    received: dict[int, pl.DataFrame | wire.Pickled] = {}
    Exchange(operation, index, received.__setitem__).finish_with(parcels, peers)
    return {source: wire.unwrap(value) for source, value in received.items()}
