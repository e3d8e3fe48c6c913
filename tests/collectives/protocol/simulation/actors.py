"""Simulated callers. Each checks that what reaches it was meant for it."""

from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.collectives.protocol.ids import IdPath
from polars_spmd.collectives.protocol.streams import Parcel
from tests.collectives.protocol.simulation.network import Network, Signal, require


def stamp(uid: int, index: int, source: int, target: int, serial: int, size: int) -> bytes:
    label = f"{uid}.{index}.{source}.{target}.{serial}|".encode()
    return (label * size)[:size] + label


def parcels(uid: int, index: int, source: int, target: int, sizes: list[int]) -> list[Parcel]:
    payloads = [stamp(uid, index, source, target, *each) for each in enumerate(sizes)]
    return [Parcel(0, [data[:7], data[7:]], len(data)) for data in payloads]


class Inbox:
    """A sink, and a `recv`, that expects exactly `parcels` from each of its sources."""

    def __init__(self, uid: int, index: int, rank: int, sources: list[int], sizes: list[int]):
        self._uid = uid
        self._expected = {
            source: [stamp(uid, index, source, rank, *each) for each in enumerate(sizes)]
            for source in sources
        }
        self.failure: Failure | None = None
        self.closed = Signal()
        if not sources:
            self.closed.set()

    def on_parcel(self, source: int, tag: int, payload: bytes) -> None:
        expected = self._expected.get(source)
        require(
            expected and expected.pop(0) == payload,
            f"data {payload[-16:]!r} reached the wrong operation, {self._uid}",
        )

    def on_stream_end(self, source: int) -> None:
        require(self._expected.pop(source, None) == [], f"operation {self._uid} lost data")
        if not self._expected:
            self.closed.set()

    def on_failure(self, failure: Failure) -> None:
        require(not self.closed.is_set, f"recv {self._uid} ended twice")
        self.failure = failure
        self.closed.set()


class Caller:
    """A participant in one operation."""

    def __init__(self, network: Network, channel: Channel, key: IdPath, uid: int) -> None:
        self._network = network
        self._channel = channel
        self._key = key
        self._uid = uid
        self.outcome: Failure | None = None
        self.started = Signal()
        self.ended = Signal()
        # Whatever must stop waiting when the operation fails.
        self.interruptible = [self.started]

    def payload_of(self, rank: int) -> bytes:
        return f"{self._uid} from {rank}".encode()

    def accept(self, payload: list[bytes | None]) -> None:
        expected = [self.payload_of(rank) for rank in range(self._channel.link.size)]
        require(payload == expected, f"payloads {payload} reached the wrong operation, {self._uid}")

    def on_start(self, payload: list[bytes | None], is_over: bool) -> None:
        self.accept(payload)
        self.started.set()
        if is_over:
            self.on_end(None)

    def on_describe(self) -> None:
        link = self._channel.link
        self._network.after(
            self._network.pause(),
            link.node.rank,
            lambda: self._channel.describe(self._key, f"the plan of rank {link.rank}"),
        )

    def on_end(self, failure: Failure | None) -> None:
        require(not self.ended.is_set, f"operation {self._uid} ended twice")
        self.outcome = failure
        for signal in (*self.interruptible, self.ended):
            signal.set()


class Collector(Caller):
    """A participant that does not know the others' payloads beforehand."""

    def accept(self, payload: list[bytes | None]) -> None:
        self.payload = payload
