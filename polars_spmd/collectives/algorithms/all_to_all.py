"""Streams values between all ranks of a running operation, and shuffles a frame that way."""

import hashlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import polars as pl

from polars_spmd.collectives.algorithms import termination
from polars_spmd.collectives.algorithms.arrival_queue import ArrivalQueue
from polars_spmd.collectives.algorithms.routes import Hosts
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.collectives.protocol.messages import Buffer, Weight
from polars_spmd.collectives.protocol.streams import Parcel
from polars_spmd.collectives.serialization import compression, partitioning, wire
from polars_spmd.collectives.serialization.frame_encoding import refuse_objects

# Below this a frame would be mostly its own header.
_LEAST_WINDOW = 32 << 10
# A shuffle partitions this much at a time, so that it never holds a second copy of its input.
_SHUFFLE_BATCH_BYTES = 8 << 20
_MOST_BATCH_BYTES = 128 << 20
# Among many ranks it takes more, or their parts would be tiny.
_SHUFFLE_PART_BYTES = 2 << 20


@dataclass(frozen=True)
class ExchangeOptions:
    """How an operation's exchanges travel. All ranks must have the same."""

    # The number of each rank's host, if that is known.
    hosts: Hosts = ()
    # Up to this many ranks, each ends a stream to every other.
    direct_ranks: int = 4
    # From this size a frame is decoded in place, or else on another than the progress thread.
    large_bytes: int = 128 << 10
    compression: Literal["on a slow link", "always", "never"] = "on a slow link"


DEFAULT_OPTIONS = ExchangeOptions()


class AllToAll:
    """A streaming all-to-all. Every rank creates it under the same index, and finishes it.

    `deliver(source, frame)` is called once for each frame sent to this rank, in each source's
    order and never twice at once. It may run on any thread, the progress thread among them, so it
    must be quick. If it raises, the operation fails.

    Among a few ranks, each ends a stream to every other. Among many, streams go only where there is
    something to carry, and a `TerminationDetector` tells each rank how many parcels to wait for.
    """

    def __init__(
        self,
        operation: Operation,
        index: int,
        deliver: Callable[[int, Any], None],
        room: int | None = None,
        options: ExchangeOptions = DEFAULT_OPTIONS,
        delivering: "threading.Lock | None" = None,
    ) -> None:
        """`room` is for an exchange whose frames nobody reads before it is finished.

        Small frames may then wait for `finish`. And if none is larger than `frame_bytes`, a rank's
        buffers stay within `room` bytes, which must be the same on all ranks.

        `delivering` is the lock of another exchange that has the same `deliver`.
        """
        operation.check()
        channel, settings = operation.channel, operation.channel.link.settings
        self._operation = operation
        self._index = index
        self._deliver = deliver
        self._options = options
        self._decoders: defaultdict[int, wire.Decoder] = defaultdict(wire.Decoder)
        # Ends of streams, or among many ranks parcels: those that came, and all that will.
        self._arrived = 0
        self._expected: int | None = None
        self._sending = threading.Lock()
        self.delivering = delivering or threading.Lock()
        # Encoded bytes that wait for credit. A sender may run this far ahead of its receivers.
        self._backlog = 0
        self._max_backlog = settings.max_frame_bytes
        self._has_sent_all = False

        window = channel.streams.window
        if room is not None:
            # From each sender: its allowance, its credit, an overdraft, and a frame half arrived.
            window = min(window, max(_LEAST_WINDOW, room // 4 // operation.size))
            self._max_backlog = min(self._max_backlog, room // 8)
        self.frame_bytes = window // 2
        self._arrivals = ArrivalQueue(operation, self.frame_bytes)
        # Any thread changes the reasons, and the progress thread follows them.
        self._reasons_to_pause: set[str] = set()
        self._is_paused = False

        self._is_direct = channel.link.hierarchy.is_flat and operation.size <= options.direct_ranks
        self._may_wait = room is not None
        self._parcels_streamed = Counter[int]()
        # Small parcels that wait to travel with the end of the exchange.
        self._piggybacks: list[tuple[Parcel, Sequence[int]]] = []
        # Rank 0 holds the piggybacks of all ranks. Its own only go down, copied for each child.
        self._piggyback_room = min(settings.piggyback_bytes, window)
        if operation.rank == 0 and not channel.link.hierarchy.is_flat:
            copies = (settings.window_bytes if room is None else room) // 2
            self._piggyback_room = min(settings.max_frame_bytes, copies // settings.fan_out)
        if operation.size > 1:
            operation.progress.call(channel.streams.open, operation.key, index, self, window)

    def send(self, df: pl.DataFrame, destinations: Sequence[int]) -> None:
        """Encode `df` once and send it. Blocks only while the receivers give no credit.

        Its memory may be read until the operation ends.
        """
        operation = self._operation
        operation.check()
        self._refuse_if_finished()
        if peers := self._others(destinations):
            if min(peers) < 0 or max(peers) >= operation.size:
                raise ValueError(f"no such rank among {operation.size}: {peers}")
            self.send_parcels(wire.encode(df, self._options.large_bytes), self._route(peers))
        if len(peers) < len(destinations):
            with self.delivering:
                self._deliver(operation.rank, df)

    def send_parcels(
        self, parcels: Iterable[Parcel], peers: Sequence[int], *, ends_streams: bool = False
    ) -> None:
        # The pieces of two frames must not interleave.
        with self._sending:
            for parcel in parcels:
                # Piggybacks arrive last, so a rank that streams anything has to stream everything.
                may_piggyback = not self._parcels_streamed and (self._may_wait or ends_streams)
                if may_piggyback and parcel.size <= self._piggyback_room:
                    self._piggyback_room -= parcel.size
                    self._piggybacks.append((parcel, peers))
                    continue
                while self._piggybacks:
                    self._stream(*self._piggybacks.pop(0), is_last=False)
                is_last = ends_streams and parcel.tag != wire.Tag.LEADING_PIECE
                self._stream(parcel, peers, is_last=is_last and self._is_direct)

    def pause_senders(self, is_paused: bool) -> None:
        """Make other ranks wait once their credit is spent, or let them go on. Never blocks."""
        if self._operation.size > 1:
            self._pause("receiver", is_paused)

    def finish(self) -> None:
        """Say that this rank has sent everything, and wait until all ranks' frames are here."""
        self.finish_with((), ())

    def finish_with(self, parcels: Iterable[Parcel], peers: Sequence[int]) -> None:
        """Like `finish`, after sending one last encoded value to other ranks."""
        operation = self._operation
        self._refuse_if_finished()
        self._has_sent_all = True
        if operation.size == 1:
            operation.check()
            return
        if peers:
            peers = self._route(peers)
            self.send_parcels(parcels, peers, ends_streams=True)
        if self._is_direct:
            ended = self._parcels_streamed.keys() & peers
            if unended := set(self._others(range(operation.size))) - ended:
                operation.progress.call(self._end_with_piggybacks, unended)
        self._expected = operation.size - 1 if self._is_direct else self._detect_termination()
        operation.wait(lambda: self._arrived == self._expected and self._arrivals.is_idle)
        operation.progress.call(operation.channel.streams.close, operation.key, self._index)

    def on_parcel(self, source: int, tag: int, payload: Buffer) -> None:
        if self._operation.is_aborted:
            return
        try:
            if self._arrivals.is_idle and not self._is_slow(source, tag, payload):
                self._unpack(source, tag, payload)
            else:
                self._arrivals.put(
                    partial(self._unpack, source, tag, payload),
                    compression.original_size(tag, payload),
                    partial(self._pause, "inbox"),
                )
        except BaseException as error:
            self._operation.fail(error)
        # Now, or the packets that were polled with this one would all renew their credit first.
        if self._reasons_to_pause:
            self._apply_pause()
        if not self._is_direct:
            self._count_arrival()

    def on_stream_end(self, source: int) -> None:
        self._count_arrival()

    def _count_arrival(self) -> None:
        with self._operation.changed:
            self._arrived += 1
            if self._arrived == self._expected:
                self._operation.changed.notify_all()

    def _route(self, peers: Sequence[int]) -> Sequence[int]:
        """The ranks that are sent what is meant for `peers`."""
        return peers

    def _refuse_if_finished(self) -> None:
        if self._has_sent_all:
            raise RuntimeError("the exchange is already finished on this rank")

    def _is_slow(self, source: int, tag: int, payload: Buffer) -> bool:
        """Whether unpacking would hold up the progress thread."""
        is_large = len(payload) >= self._options.large_bytes
        return bool(tag & compression.COMPRESSED) or (is_large and wire.must_copy(tag, payload))

    def _unpack(self, source: int, tag: int, payload: Buffer) -> None:
        self._decode(source, *compression.decompress(tag, payload))

    def _decode(self, source: int, tag: int, payload: Buffer) -> None:
        value = self._decoders[source].feed(tag, payload)
        if value is not None:
            with self.delivering:
                self._deliver(source, value)

    def _pause(self, reason: str, is_paused: bool) -> None:
        reasons = self._reasons_to_pause
        (reasons.add if is_paused else reasons.discard)(reason)
        self._operation.progress.queue(self._apply_pause)

    def _apply_pause(self) -> None:
        operation, is_paused = self._operation, bool(self._reasons_to_pause)
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            operation.channel.streams.pause(operation.key, self._index, is_paused)

    def _others(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if rank != self._operation.rank]

    def _end_with_piggybacks(self, unended: set[int]) -> None:
        """The last parcel for a rank also ends its stream, which saves a message."""
        last = {peer: at for at, (_, peers) in enumerate(self._piggybacks) for peer in peers}
        streams, key = self._operation.channel.streams, self._operation.key
        for at, (parcel, peers) in enumerate(self._piggybacks):
            for peer in peers:
                streams.push(key, self._index, peer, parcel, last[peer] == at)
        self._push(None, sorted(unended.difference(last)), True)

    def _detect_termination(self) -> int:
        """Deliver the piggybacks for this rank, and return how many parcels were streamed to it."""
        operation = self._operation
        piggybacks = [
            termination.Piggyback(
                operation.rank,
                None if len(set(peers)) == operation.size - 1 else list(peers),
                parcel.tag,
                b"".join(parcel.parts),
            )
            for parcel, peers in self._piggybacks
        ]
        sent = termination.SendSummary(dict(self._parcels_streamed), piggybacks)
        arrived = termination.TerminationDetector(operation, self._index).run(sent)
        for piggyback in arrived.piggybacks:
            if piggyback.source != operation.rank:
                self._unpack(piggyback.source, piggyback.tag, piggyback.payload)
        return arrived.parcels.get(operation.rank, 0)

    def _stream(self, parcel: Parcel, peers: Sequence[int], *, is_last: bool) -> None:
        operation = self._operation
        self._parcels_streamed.update(peers)
        distant = self._worth_compressing_for(peers, parcel.size)
        near = [peer for peer in peers if peer not in distant]
        versions = [(compression.compress(parcel), sorted(distant))] if distant else []
        for version, ranks in [*versions, (parcel, near)] if near else versions:
            operation.wait(lambda: self._backlog <= self._max_backlog)
            with operation.changed:
                self._backlog += version.size * len(ranks)
            operation.progress.call(self._push, version, ranks, is_last)

    def _worth_compressing_for(self, peers: Sequence[int], size: int) -> set[int]:
        if self._options.compression != "on a slow link":
            return set(peers if self._options.compression == "always" else ())
        channel = self._operation.channel
        distant = {peer for peer in peers if not channel.link.shares_memory(peer)}
        return distant if distant and channel.streams.link_speed.should_compress(size) else set()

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


def shuffle_rows(
    operation: Operation, df: pl.DataFrame, by: str | pl.Expr | Sequence[str | pl.Expr]
) -> pl.DataFrame:
    if not isinstance(df, pl.DataFrame):
        raise TypeError(f"shuffle takes a DataFrame, not {type(df).__name__}")
    refuse_objects(df)
    by = list(by) if isinstance(by, Iterator) else by
    keys = df.select(by)
    if keys.width == 0 or keys.height != df.height:
        raise ValueError("`by` must give at least one key, with one value for each row")
    lines = [f"by {key}" for key in ([by] if isinstance(by, str | pl.Expr) else by)]
    lines += [f"key {name!r}: {dtype!r}" for name, dtype in keys.schema.items()]
    lines += [f"column {name!r}: {dtype!r}" for name, dtype in df.schema.items()]
    text = "\n".join(lines)
    digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    operation.start(Signature("shuffle", digest, lambda: text), Weight.STREAMING)
    if operation.size == 1:
        return df.clone()

    received: list[list[pl.DataFrame]] = [[] for _ in range(operation.size)]
    exchange = AllToAll(operation, 0, lambda source, part: received[source].append(part))
    columns = [pl.nth(position) for position in range(keys.width)]
    rank_of_row = partitioning.destination(columns, keys.dtypes, operation.size)
    batch_bytes = min(
        max(_SHUFFLE_BATCH_BYTES, _SHUFFLE_PART_BYTES * operation.size), _MOST_BATCH_BYTES
    )
    rows = max(1, df.height * batch_bytes // max(1, int(df.estimated_size())))
    for offset in range(0, df.height, rows):
        ranks = keys.slice(offset, rows).select(rank_of_row).to_series()
        for rank, part in partitioning.split(df.slice(offset, rows), ranks, operation.size):
            exchange.send(part, [rank])
    exchange.finish()
    return pl.concat(list(chain.from_iterable(received)) or [df.clear()], rechunk=False)
